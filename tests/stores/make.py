"""Write the fixture of the current format: stores of each kind, and what they answer.

Run it until the format is released. From then on its fixture never changes.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import lcmd_dask
from lcmd_dask.store.generations import FORMAT_VERSION


def draw(folder, count, random):
    folder.mkdir()
    for number in range(count):
        image = Image.new("L", (64, 64))
        angles = np.linspace(0, 2 * np.pi, 5 + number % 3, endpoint=False)
        corners = 32 + random.uniform(12, 28, len(angles)) * np.exp(1j * angles) + 32j
        ImageDraw.Draw(image).polygon([(c.real, c.imag) for c in corners], fill=255)
        image.save(folder / f"{number}.png")


def make(root):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(131, 4)) + 3 * (np.arange(131) % 3)[:, None]
    lcmd_dask.index(vectors[:126], root / "updated", mode="candidates", top=10)
    lcmd_dask.cluster(root / "updated", 3)
    lcmd_dask.update(root / "updated", add=vectors[126:130], remove=[7])
    lcmd_dask.prune(root / "updated", keep=1)
    np.save(root / "updated-query.npy", vectors[130:])

    shutil.copytree(root / "updated", root / "patched")
    lcmd_dask.update(root / "patched", add=vectors[:2] + 0.1, remove=[9], patch=True)
    lcmd_dask.prune(root / "patched", keep=1)
    np.save(root / "patched-query.npy", vectors[130:])

    distances = np.abs(vectors[:13, :1] - vectors[:12, 0])
    options = {"metric": "precomputed", "preset": "paper", "attributes": {"size": range(12)}}
    options["attributes"] |= {
        "version": ["1.1", "1.10", None] * 4,
        "tags": [["new", "sale"], ["new"], []] * 4,
        "added": np.datetime64("2026-01-01T00:00:00") + np.arange(12) * 86_400,
    }
    lcmd_dask.index(distances[:12], root / "paper", **options)
    np.save(root / "paper-query.npy", distances[12:])

    nearest = np.abs(vectors[:12, :1] - vectors[:12, 0]).argsort()[:, :6]
    lcmd_dask.index(nearest + 1, root / "lists", metric="neighbours")

    draw(root / "pictures", 6, random)
    draw(root / "images-query", 1, random)
    (root / "pictures" / "broken.png").touch()
    lcmd_dask.index(root / "pictures", root / "images", measures=["chords", "closed", "colour"])

    for name in ("updated", "patched", "paper", "images"):
        index = lcmd_dask.Index(root / name)
        matches, (items, scores) = index.query(next(root.glob(f"{name}-query*"))), index.ranks()
        answers = {"ids": index.ids.astype(str), "items": items, "scores": scores}
        np.savez(root / f"{name}.npz", **answers, found=matches.items.astype(str))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        shutil.make_archive(str(Path(__file__).parent / f"format-{FORMAT_VERSION}"), "zip", scratch)
