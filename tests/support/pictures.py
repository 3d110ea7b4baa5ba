"""Small made-up image collections. An id is `class/number.suffix`."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from lcmd_dask import Index
from tests.support.internals import snapshot_of

TINTS = {"red": (1, 0.3, 0.2), "green": (0.2, 1, 0.4), "blue": (0.3, 0.3, 1)}
# Each class has a grain too: how far its noise is smeared down and across.
GRAINS = {"red": (1, 6), "green": (6, 1), "blue": (2, 2)}
LOBES = {"three": 3, "four": 4, "seven": 7}


def photo(kind, seed, size=(96, 128)):
    tones = gaussian_filter(np.random.default_rng(seed).normal(size=size), GRAINS[kind])
    tones = (0.55 + 0.18 * tones / tones.std()).clip(0, 1)
    return Image.fromarray((255 * tones[..., None] * TINTS[kind]).astype(np.uint8))


def scene(seed, size=(192, 144)):
    """Soft patches of colour."""
    patches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


def scenes(folder, count=8):
    for number in range(count):
        save(scene(number), folder / f"p{number}.png")
    return folder


def silhouette(kind, seed):
    """White on black."""
    rng, angles = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 200)
    radii = rng.uniform(30, 42) * (1 + rng.uniform(0.3, 0.4) * np.cos(LOBES[kind] * angles))
    points = 64 + 64j + radii * np.exp(1j * (angles + rng.uniform(0, 6)))
    image = Image.new("L", (128, 128))
    ImageDraw.Draw(image).polygon([(p.real, p.imag) for p in points], 255)
    return image


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def photos(folder, each=5):
    for k, kind in enumerate(TINTS):
        for number in range(each):
            save(photo(kind, 1000 * k + number), folder / kind / f"{number}.png")
    return folder


def silhouettes(folder, each=5):
    for kind in LOBES:
        for number in range(each):
            save(silhouette(kind, number), folder / kind / f"{number}.png")
    return folder


def kind_of(item):
    return item.partition("/")[0]


def vectors(ids):
    """A vector near its class's centre for each id, whatever the other ids are."""
    noise = [np.random.default_rng(zlib.crc32(item.encode())).normal(size=5) for item in ids]
    return 10 * np.eye(3, 5)[[list(TINTS).index(kind_of(item)) for item in ids]] + noise


def vector_file(path, ids):
    pq.write_table(pa.table({"id": list(ids), "vector": list(vectors(ids))}), path)
    return path


def missing(index: Index):
    return {measure["name"]: measure["missing"] for measure in index.info()["measures"]}


def lists(index: Index):
    """Each id's list of ids."""
    return dict(zip(index.ids, index.ids[index.ranks()[0]].tolist(), strict=True))


def assert_classes_lead(index: Index, depth=4):
    for query, items in lists(index).items():
        assert {kind_of(item) for item in items[:depth]} == {kind_of(query)}, query


def column(index: Index, name):
    """A table's value for each id."""
    snapshot = snapshot_of(index)
    return dict(zip(index.ids, snapshot[name].take(snapshot.input_order()), strict=True))


def skipped(index: Index):
    return dict(index.info()["skipped"]["first"])
