"""Precision and recall of `lcmd duplicates` and `lcmd outliers` on planted cases.

python jobs/benchmarks/curation.py [--dinov2] [--seed N]
"""

import shutil
import sys
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
from datasets import DATA, SETS, WORK, labelled_set
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

import lcmd_dask

SEED = int(sys.argv[sys.argv.index("--seed") + 1]) if "--seed" in sys.argv else 1
PHOTOS = WORK / f"curation-{SEED}" / "photos"
COPIES = 100


def _copy(image: Image.Image, kind: int, rng: np.random.Generator) -> tuple[Image.Image, int]:
    """Resized, recompressed, cropped, mirrored, turned or all; and the JPEG quality to use."""
    resize, recompress, crop, mirror, turn = np.eye(5, dtype=bool)[kind] if kind < 5 else [True] * 5
    if mirror:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if turn:
        image = image.rotate(90 * int(rng.integers(1, 4)), expand=True)
    if crop:
        left, top, right, bottom = rng.uniform(0.01, 0.08, 4) * np.tile(image.size, 2)
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if resize:
        image = image.resize((np.array(image.size) * rng.uniform(0.4, 0.9)).astype(int).tolist())
    return image, int(rng.integers(15, 60)) if recompress else 90


def _captioned(image: Image.Image, words: str) -> Image.Image:
    font, image = ImageFont.load_default(16), image.copy()
    ImageDraw.Draw(image).text((20, 20), words, "white", font, stroke_width=1, stroke_fill="black")
    return image


def _form(rng: np.random.Generator, total: int) -> Image.Image:
    page, font = Image.new("RGB", (850, 1100), "white"), ImageFont.load_default(20)
    (pen := ImageDraw.Draw(page)).rectangle((0, 0, 850, 130), (20, 50, 120))
    for top in range(260, 860, 60):
        pen.rectangle((40, top, 810, top + 60), outline="black", width=2)
        pen.text((60, top + 18), f"Part {rng.integers(1000, 9999)}", "black", font)
    pen.text((600, 900), f"Total {total}", "black", font)
    return page


def _alike(image: Image.Image, other: Image.Image, kind: int, rng: np.random.Generator) -> list:
    """Pictures that are not copies of the image, nor of each other."""
    if kind == 0:
        hues = np.array(image.convert("HSV"))
        hues[..., 0] += np.uint8(rng.integers(25, 230))
        grey = ImageEnhance.Color(image).enhance(0)
        return [Image.fromarray(hues, "HSV").convert("RGB") if rng.random() < 0.8 else grey]
    if kind == 1:
        side = int(rng.integers(20, 70))
        left, top = (int(rng.integers(0, min(image.size) - side)) for _ in "xy")
        (changed := image.copy()).paste(other.crop((99, 99, 99 + side, 99 + side)), (left, top))
        return [changed]
    if kind == 2:
        return [_captioned(image, f"Sale ends on {day} May") for day in rng.permutation(28)[:2] + 1]
    lines = int(rng.integers(1 << 30))
    return [_form(np.random.default_rng(lines), n) for n in rng.permutation(900)[:2] + 100]


def _strangers(rng: np.random.Generator) -> dict[str, Image.Image]:
    """What strays into a folder of photographs."""
    page, chart = Image.new("RGB", (300, 400), "white"), Image.new("RGB", (400, 300), "white")
    for line in range(24):
        words = "".join(rng.choice(list("etaoin shrdlu "), 50))
        ImageDraw.Draw(page).text((12, 12 + 16 * line), words, fill="black")
    for bar, height in enumerate(rng.integers(30, 270, 9)):
        ImageDraw.Draw(chart).rectangle((20 + 40 * bar, height, 48 + 40 * bar, 280), "#1f77b4")
    rows, columns = np.indices((256, 256), np.uint8)
    return {
        "page": page,
        "chart": chart,
        "black": Image.new("RGB", (384, 256)),
        "noise": Image.fromarray(rng.integers(0, 256, (256, 384, 3), np.uint8)),
        "gradient": Image.fromarray(np.dstack([rows, columns // 4, 255 - rows])),
        "chequer": Image.fromarray((rows // 32 + columns // 32) % 2 * 255),
        "silhouette": Image.open(DATA / "mpeg7/images/Bone-1.png"),
        "logo": Image.effect_mandelbrot((300, 300), (-2, -1.5, 1, 1.5), 40),
    }


def photos() -> Path:
    """corel1k, with copy-N.jpg made from N.jpg, and some files called alike-* and stranger-*."""
    if not PHOTOS.exists():
        PHOTOS.mkdir(parents=True)
        rng, originals = np.random.default_rng(SEED), sorted((DATA / "corel1k/images").iterdir())
        for path in originals:
            shutil.copyfile(path, PHOTOS / path.name)
        for number, path in enumerate(rng.choice(originals, COPIES, replace=False)):
            copy, quality = _copy(Image.open(path), number % 6, rng)
            copy.save(PHOTOS / f"copy-{path.name}", quality=quality)
        for number in range(COPIES):
            pair = (Image.open(path).convert("RGB") for path in rng.choice(originals, 2, False))
            for place, image in enumerate(_alike(*pair, number % 4, rng)):
                image.save(
                    PHOTOS / f"alike-{number}-{place}.jpg", quality=int(rng.integers(75, 95))
                )
        for name, image in _strangers(rng).items():
            image.save(PHOTOS / f"stranger-{name}.png")
    return PHOTOS


def photo_store(measures: list[str]) -> lcmd_dask.Index:
    store = PHOTOS.with_name("-".join(measures))
    if store.exists():
        return lcmd_dask.Index(store)
    return lcmd_dask.index(photos(), store, measures=measures)


def _pairs(duplicates) -> set[frozenset[str]]:
    groups = duplicates.group_by("group").aggregate([("item", "list")])["item_list"].to_pylist()
    return {frozenset(pair) for group in groups for pair in combinations(group, 2)}


def _score(
    title: str, index: lcmd_dask.Index, true: set, strays: set, own: frozenset = frozenset()
):
    """`own` are the pairs that were found before anything was planted."""
    found = _pairs(index.duplicates())
    others = {pair for pair in found - true if not pair & set().union(*own)}
    flagged, highest = (set(index.outliers(top=top)["item"].to_pylist()) for top in (None, 20))
    right = len(found & true)
    print(
        f"{title}: precision {right / max(right + len(others), 1):.3f}, "
        f"recall {right / len(true):.3f}, other pairs {sorted(map(sorted, others))[:8]}; "
        f"of {len(strays)} strays {len(flagged & strays)} are outliers, with "
        f"{len(flagged - strays)} others, and {len(highest & strays)} among the 20 highest"
    )


def on_photos(measures: list[str]) -> None:
    index = photo_store(measures)
    true = {frozenset((i, i.removeprefix("copy-"))) for i in index.ids if i.startswith("copy-")}
    found = index.duplicates(details=True).to_pylist()
    pixels = {row["item"]: np.prod(Image.open(PHOTOS / row["item"]).size) for row in found}
    kept = {row["group"]: pixels[row["item"]] for row in found if row["keep"]}
    print(f"{sum(pixels[r['item']] > kept[r['group']] for r in found)} outdo the file that is kept")
    _score(" + ".join(measures), index, true, {i for i in index.ids if i.startswith("stranger-")})


def on_vectors(name: str, scratch: Path) -> None:
    """A set as it is; then with 50 copies under slight noise, and 8 rows of shuffled columns."""
    measures, metric, labels = labelled_set(name)
    index = lcmd_dask.index(measures, scratch / name, metric=metric)
    print(
        f"{name}: {len(index.duplicates())} near-duplicates, "
        f"{len(index.duplicates(threshold=0))} of them exact, and {len(index.outliers())} outliers "
        f"among {len(index):,}"
    )
    if metric == "precomputed":
        return
    rng, count = np.random.default_rng(0), len(labels)
    chosen = rng.choice(count, 58, replace=False)
    for key, rows in measures.items():
        copies = rows[chosen[:50]] + rng.normal(0, 0.01 * rows.std(axis=0), rows[:50].shape)
        measures[key] = np.vstack([rows, copies, rng.permuted(rows[chosen[50:]], axis=1)])
    true = {frozenset((str(row), str(count + n))) for n, row in enumerate(chosen[:50])}
    strays = {str(count + n) for n in range(50, 58)}
    planted = lcmd_dask.index(measures, scratch / f"{name}+")
    _score("  planted", planted, true, strays, frozenset(_pairs(index.duplicates())))


def main() -> None:
    on_photos(["colour", "bow"])
    if "--dinov2" in sys.argv:
        on_photos(["dinov2"])
    with tempfile.TemporaryDirectory() as scratch:
        for name in SETS:
            on_vectors(name, Path(scratch))


if __name__ == "__main__":
    main()
