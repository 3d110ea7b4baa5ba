"""Check the measures for photographs, and fail if a required figure is missed."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import commands
import numpy as np
from datasets import DATA
from PIL import Image, ImageEnhance
from quality import Check, report

import lcmd_dask
from lcmd_dask.filesystem import Folder
from lcmd_dask.images.descriptors import PHOTO_MEASURES_WITHOUT_NETWORK
from lcmd_dask.store import Snapshot

COREL = DATA / "corel1k" / "images"


def _check(index: lcmd_dask.Index, labels: object, figure: str, must: float | None) -> Check:
    """The figure after diffusion, beside the one before."""
    found, names = index.evaluate(labels), [m["name"] for m in index.info()["measures"]]
    title = f"{' + '.join(names)}: {figure}"
    return Check(title, found["reranked"][figure], found["input"][figure], must)


def corel() -> Iterator[Check]:
    labels = COREL.with_name("labels.csv")
    with tempfile.TemporaryDirectory() as store:
        default = lcmd_dask.index(COREL, store, top=999)
        yield (alone := _check(default, labels, "mAP@999", 98.5))
        # The stored embeddings stand in for a second pass of the network.
        stored = Snapshot.open(Folder.at(store))
        inputs = {"dinov2": stored["features"].read(), "photos": COREL}
        options = {"measures": PHOTO_MEASURES_WITHOUT_NETWORK, "top": 999}
        mixed = lcmd_dask.index(inputs, store, metric="cosine", ids=stored["ids"].read(), **options)
        yield _check(mixed, labels, "mAP@999", alone.value - 0.5)
        yield _check(lcmd_dask.index(COREL, store, **options), labels, "mAP@999", 70)
        for measure in PHOTO_MEASURES_WITHOUT_NETWORK:
            alone_index = lcmd_dask.index(COREL, store, measures=measure, top=999)
            yield _check(alone_index, labels, "mAP@999", None)


def _view(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    turned = image.rotate(rng.uniform(-40, 40), Image.Resampling.BICUBIC)
    size = np.array(image.size) * rng.uniform(0.45, 0.75)
    corner = (image.size - size) * rng.uniform(0.15, 0.85, 2)
    return ImageEnhance.Brightness(turned.crop((*corner, *(corner + size)))).enhance(
        rng.uniform(0.6, 1.3)
    )


def views() -> Iterator[Check]:
    """Four turned, cropped and relit views of 100 photographs. N-S is 4 if all are found."""
    rng, labels = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as store:
        for scene in range(0, 1000, 10):
            with Image.open(COREL / f"{scene}.jpg") as image:
                for number in range(4):
                    _view(image, rng).save(Path(folder, f"{scene}-{number}.jpg"))
                    labels[f"{scene}-{number}.jpg"] = scene
        for measure in ("vocabulary-tree", "bow", "colour"):
            yield _check(lcmd_dask.index(folder, store, measures=measure), labels, "N-S", None)


def memory() -> Iterator[Check]:
    """The peak of a fresh process while it describes 6-megapixel photographs."""
    peaks = []
    with tempfile.TemporaryDirectory() as folder, Image.open(COREL / "700.jpg") as image:
        image.resize((3000, 2000)).save(Path(folder, "large.jpg"))
        for count in (200, 2000):
            manifest = Path(folder, "manifest.csv")
            manifest.write_text("id,path\n" + "".join(f"{n},large.jpg\n" for n in range(count)))
            commands.index(manifest, "--measure", "colour")
            stages = lcmd_dask.Index(commands.STORE).info()["stages"]
            peaks.append(stages["describe"]["peak_bytes"] / 2**20)
    yield Check("MiB for 2,000 photographs, beside 200", peaks[1], peaks[0], 0, most=1.1 * peaks[0])


if __name__ == "__main__":
    report(__doc__, corel, views, memory)
