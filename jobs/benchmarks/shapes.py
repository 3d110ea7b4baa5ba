"""Check the shape measures through `lcmd index`, and fail if a required figure is missed."""

import csv
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import commands
import cv2
import numpy as np
from datasets import DATA, WORK
from quality import Check, report

import lcmd_dask
from lcmd_dask.analysis.evaluation import nearest_gallery_hits, select_gallery_items
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.images.shapes import DEFAULT_SHAPE_MEASURES, SHAPE_MEASURES
from lcmd_dask.images.silhouette import foreground_mask

# Bull's eye needs lists twice as long as a class.
TOP = {"mpeg7": 100, "swedish_leaf": 150}
SECOND_FIGURE = {"mpeg7": "top-c rate", "swedish_leaf": "1-NN"}
# The required bull's eye of the defaults; the paper's best bull's eye and second figure.
BARS = {"mpeg7": (95.0, 99.67, 99.89), "swedish_leaf": (95.5, 96.37, 97.87)}
LEAST_BEFORE_DIFFUSION = {("mpeg7", "sc"): 85.0, ("mpeg7", "idsc"): 84.4}
MIXES = (("sc", "idsc"), ("sc", "air"), ("sc", "idsc", "air"), DEFAULT_SHAPE_MEASURES)
MOST_SLOWDOWN = 15
EYE = "bull's eye"


def indexed(name: str, *options: str) -> lcmd_dask.Index:
    commands.index(DATA / name / "images", "--top", TOP[name], *options)
    return lcmd_dask.Index(commands.STORE)


def figures(name: str, index: lcmd_dask.Index) -> dict[str, tuple[float, float]]:
    """Bull's eye and the set's second figure, each after and before diffusion."""
    found = index.evaluate(DATA / name / "labels.csv")
    return {
        figure: tuple(found[lists][f"{figure}@{TOP[name]}"] for lists in ("reranked", "input"))
        for figure in (EYE, SECOND_FIGURE[name])
    }


def mean_nearest(name: str, index: lcmd_dask.Index) -> float:
    """1-NN over 100 random galleries; `evaluate` takes the first items of each class."""
    with (DATA / name / "labels.csv").open() as file:
        labels = {row["item"]: row["label"] for row in csv.DictReader(file)}
    classes = np.unique([labels[item] for item in index.ids], return_inverse=True)[1]
    lists, rng = index.ranks()[0], np.random.default_rng(0)
    hits = classes[lists] == classes[:, None]
    galleries = (select_gallery_items(classes, rng.permutation(len(classes))) for _ in range(100))
    return np.mean([nearest_gallery_hits(hits, chosen[lists])[~chosen] for chosen in galleries])


def defaults() -> Iterator[Check]:
    for name, (least, *aims) in BARS.items():
        for mode in ("exact", "candidates"):
            index = indexed(name, "--mode", mode)
            found = figures(name, index)
            for (figure, values), must, aim in zip(found.items(), (least, None), aims, strict=True):
                yield Check(f"{name}, {mode}: {figure}", *values, must, aim)
            if "1-NN" in found:
                mean = mean_nearest(name, index)
                yield Check(f"{name}, {mode}: 1-NN, random galleries", mean, aim=aims[1])


def measures() -> Iterator[Check]:
    """Each measure from the images; then mixes of their matrices, under both presets."""
    for name in TOP:
        matrices = {}
        for measure in SHAPE_MEASURES:
            index = indexed(name, "--measure", measure)
            matrices[measure], ids = index.matrix("distance").compute(), index.ids
            for figure, (after, before) in figures(name, index).items():
                least = LEAST_BEFORE_DIFFUSION.get((name, measure)) if figure == EYE else None
                yield Check(f"{name}, {measure}, no diffusion: {figure}", before, None, least)
                yield Check(f"{name}, {measure}: {figure}", after, before)
        for mix in MIXES:
            for preset in ("auto", "paper"):
                options = {"metric": "precomputed", "ids": ids, "preset": preset, "top": TOP[name]}
                with tempfile.TemporaryDirectory() as store:
                    index = lcmd_dask.index({m: matrices[m] for m in mix}, store, **options)
                    for figure, values in figures(name, index).items():
                        yield Check(f"{name}, {' + '.join(mix)}, {preset}: {figure}", *values)


def warped(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The mask turned, scaled, perhaps mirrored, and seen in a slight perspective."""
    height, width = mask.shape
    corners = np.array([0, width, width + 1j * height, 1j * height])
    moved = corners + rng.uniform(-0.08, 0.08, (4, 2)) @ [width, 1j * height]
    moved *= rng.uniform(0.7, 1) * np.exp(2j * np.pi * rng.random())
    moved = moved.conj() if rng.random() < 0.5 else moved
    source, target = (np.float32([z.real, z.imag]).T.copy() for z in (corners, moved))
    target -= target.min(axis=0) - 4
    size = (target.max(axis=0) + 4).astype(int).tolist()
    return cv2.warpPerspective(mask, cv2.getPerspectiveTransform(source, target), size)


def warped_mpeg7() -> Path:
    """Ten folders, each with one warp of every MPEG-7 silhouette."""
    folder, draft = WORK / "warped-mpeg7", WORK / "warped-mpeg7.part"
    if folder.exists():
        return folder
    shutil.rmtree(draft, ignore_errors=True)
    copies, rng = [draft / str(number) for number in range(10)], np.random.default_rng(0)
    for copy in copies:
        copy.mkdir(parents=True)
    for file in sorted((DATA / "mpeg7" / "images").iterdir()):
        mask = foreground_mask(decode_rgba(file.read_bytes())) * np.uint8(255)
        for copy in copies:
            image = warped(mask, rng) >> 7
            cv2.imwrite(str(copy / file.name), image, [cv2.IMWRITE_PNG_BILEVEL, 1])
    return draft.rename(folder)


def scale() -> Iterator[Check]:
    seconds = []
    for folder in (warped_mpeg7() / "0", warped_mpeg7()):
        done, info = commands.index(folder)
        seconds.append(done.seconds)
        index, name = lcmd_dask.Index(commands.STORE), f"{info['items']:,} warped"
        found = index.evaluate([Path(item).name.rsplit("-")[0] for item in index.ids])
        yield Check(f"{name}: seconds", done.seconds)
        yield Check(f"{name}: MiB of the largest process", max(done.client, done.worker))
        figure = "P@10" if len(index) < 2000 else "P@100"
        yield Check(f"{name}: {figure}", found["reranked"][figure], found["input"][figure])
        if info["search"]:
            yield Check(f"{name}: recall of the shortlists", 100 * info["search"]["recall"])
    yield Check("time of 14,000 over 1,400", seconds[1] / seconds[0], must=0, most=MOST_SLOWDOWN)


if __name__ == "__main__":
    report(__doc__, defaults, measures, scale)
