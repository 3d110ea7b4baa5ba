"""Small pictures, each within a number of bytes.

Gather what the report shows, fit it in its size, and write the page.
"""

import base64
import hashlib
import io
import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import compress
from string import Template
from typing import Any

import numpy as np
from PIL import Image

from lcmd_dask.analysis import report_sections
from lcmd_dask.analysis.label_propagation import read_row_classes
from lcmd_dask.analysis.report_sections import (
    REPORT_LIST_LENGTH,
    CollectionSurvey,
    ReportGallery,
    ReportLists,
    has_measure_neighbours,
    read_report_lists,
    sample_report_lists,
    select_report_measures,
    select_survey_ranges,
    survey_collection,
)
from lcmd_dask.errors import LcmdError, TransientError
from lcmd_dask.filesystem import Location
from lcmd_dask.images.catalogue import read_image_bytes
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.io.labels import UNLABELLED
from lcmd_dask.io.writers import atomic_output_path, check_output_name
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.runtime.workers import ClientLike, Resources
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.tuning import TUNING

# Sides and WebP qualities, the best first, with the bytes that a photograph then takes as text.
_GRADES = (
    (192, 70, 10_000),
    (144, 60, 5500),
    (112, 55, 3300),
    (88, 45, 0),
    (56, 35, 0),
    (24, 30, 0),
)
# The page enlarges an image this small, and with it any flaw of compression.
_TINY = 64
_FILES_A_TASK = 64

log = logging.getLogger(__name__)

MAX_REPORT_IMAGES = 5000
_LONGEST_TEXT = 4000
_USEFUL_TEXT = 400
_SEEDS, _OUTLYING_SEEDS = 20, 8
_SKIPPED = 500


def _thumbnail(path: str, most_bytes: int) -> str | None:
    """WebP in base 64, or None if the file has gone since it was indexed."""
    grades = [grade for grade in _GRADES if grade[2] <= most_bytes]
    try:
        image = Image.fromarray(decode_rgba(read_image_bytes(path), side=grades[0][0]))
    except TransientError:
        raise
    except LcmdError:
        return None
    if max(image.size) <= _TINY:
        grades.insert(0, (_TINY, 95, 0))
    for side, quality, _ in grades:
        image.thumbnail((side, side))
        image.save(file := io.BytesIO(), "WEBP", quality=quality, method=2)
        if len(text := base64.b64encode(file.getvalue()).decode()) <= most_bytes:
            return text
    return ""


def _thumbnails(most_bytes: int, paths: np.ndarray) -> list[str | None]:
    return [path and _thumbnail(path, most_bytes) for path in paths]


def make_thumbnails(runner: Runner, paths: np.ndarray, total_bytes: int) -> list[str | None]:
    each = partial(_thumbnails, total_bytes // len(paths))
    # In order, which files that hold many images are quickest to read in.
    distinct, places = np.unique(paths, return_inverse=True)
    made = runner.map("thumbnails", each, split_batches(distinct, _FILES_A_TASK))
    return np.array([text for part in made for text in part], object)[places].tolist()


def _json(value: Any) -> str:
    """Nothing in it can end the script element that holds it."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.replace("<", "\\u003c")


def _clipped(texts: Any, longest: int) -> list[str]:
    half = longest // 2
    return [t if len(t) <= longest else f"{t[:half]}…{t[-half:]}" for t in texts]


def _apart(texts: list[str]) -> list[str]:
    """Ids that clipping has made equal are numbered."""
    counts = Counter(texts)
    return [f"{text} ({n})" if counts[text] > 1 else text for n, text in enumerate(texts)]


@dataclass(frozen=True)
class _Findings:
    """All that does not depend on how many items fit. `classes` and `clusters` are by row."""

    survey: CollectionSurvey
    galleries: dict[str, ReportGallery]
    classes: np.ndarray | None
    class_names: list[str]
    clusters: np.ndarray | None

    @property
    def pinned(self) -> np.ndarray:
        return np.concatenate([own["pinned"] for own in self.galleries.values() if "pinned" in own])

    @property
    def seeds(self) -> np.ndarray:
        """Items from all over the collection, and those that a gallery invites a click on."""
        rows = self.survey.rows
        spread = rows[np.linspace(0, len(rows) - 1, _SEEDS + 2).astype(int)[1:-1]]
        outlying = self.galleries["outliers"].get("items", rows[:0])[:_OUTLYING_SEEDS]
        seeds = np.concatenate([self.galleries["changed"]["items"], spread, outlying])
        return seeds[np.sort(np.unique(seeds, return_index=True)[1])]


def _find(runner: Runner, snapshot: Snapshot, classes: Any, names: list[str]) -> _Findings:
    runs = select_survey_ranges(snapshot)
    surveyed = survey_collection(runner, snapshot, runs, classes)
    cluster_gallery, clusters = report_sections.build_cluster_gallery(
        runner, snapshot, surveyed, classes
    )
    found = {
        "changed": report_sections.build_changed_gallery(surveyed),
        "clusters": cluster_gallery,
        "duplicates": report_sections.build_duplicate_gallery(runner, snapshot, runs),
        "outliers": report_sections.build_outlier_gallery(runner, snapshot, runs),
    }
    if classes is not None:
        found["doubts"] = report_sections.build_doubtful_label_gallery(runner, snapshot, classes)
    return _Findings(surveyed, found, classes, names, clusters)


def _facts(snapshot: Snapshot, surveyed: CollectionSurvey, longest: int) -> dict[str, Any]:
    record, skipped = snapshot.record, []
    if schema.SKIPPED_IDS in snapshot:
        first = range(min(len(snapshot[schema.SKIPPED_IDS]), _SKIPPED))
        columns = (snapshot[n].read(first) for n in (schema.SKIPPED_IDS, schema.SKIPPED_REASONS))
        skipped = list(zip(*(_clipped(column, longest) for column in columns), strict=True))
    shown = ("name", "metric", "width", "weight", "missing")
    return {
        "name": snapshot.folder.url.rpartition("/")[2],
        "generation": snapshot.number,
        "count": record["items"],
        "surveyed": len(surveyed.rows),
        "top": snapshot.top,
        "length": min(REPORT_LIST_LENGTH, snapshot.top),
        "preset": snapshot.settings.preset,
        "mode": record["plan"]["mode"],
        "measures": [{key: measure[key] for key in shown} for measure in record["measures"]],
        "ownLists": [
            {"measure": number, "exact": has_measure_neighbours(snapshot, number)}
            for number in select_report_measures(snapshot)
        ],
        "neighbourhoods": record["neighbourhoods"],
        "sizes": np.bincount(surveyed.neighbourhood_sizes).tolist(),
        "stages": [[name, cost["seconds"]] for name, cost in record["stages"].items()],
        "skipped": {"count": record.get("skipped", {}).get("count", 0), "files": skipped},
        "quality": surveyed.quality,
    }


class _Numbers(dict[int, int]):
    """Gives each class that is asked for the next number."""

    def __missing__(self, key: int) -> int:
        return self.setdefault(key, len(self))


def _renumbered(value: Any, places: np.ndarray, labels: _Numbers) -> Any:
    """A gallery of the items that the page holds, under its places and its label numbers."""
    if isinstance(value, list):
        return [_renumbered(each, places, labels) for each in value]
    if not isinstance(value, dict):
        return value
    value = {key: each for key, each in value.items() if key != "pinned"}
    if "groups" in value:
        value["groups"] = [own for own in value["groups"] if places[own["items"][0]] >= 0]
    if "items" in value:
        held = (own := places[value["items"]]) >= 0
        value |= {
            "items": own[held].tolist(),
            "about": list(compress(value.get("about", ()), held)),
        }
    return {
        key: labels[each] if key == "label" else _renumbered(each, places, labels)
        for key, each in value.items()
    }


def _data(
    snapshot: Snapshot, findings: _Findings, lists: ReportLists, longest: int
) -> tuple[dict[str, Any], np.ndarray]:
    """What the page's script reads, and the rows of its items. The queries come first."""
    others = np.setdiff1d(np.r_[lists.lists.ravel(), findings.pinned], lists.rows)
    rows = np.r_[lists.rows, others]
    # The spare last place is that of row −1.
    places = np.full(snapshot.n_rows + 1, -1, np.int32)
    places[rows] = np.arange(len(rows))
    data = _facts(snapshot, findings.survey, longest) | {
        "ids": _apart(_clipped(snapshot.rows_to_ids(rows), longest)),
        "lists": places[lists.lists].tolist(),
        "scores": [[float(f"{score:.3g}") for score in row] for row in lists.scores.tolist()],
        "was": lists.input_ranks.tolist(),
        "neighbourhood": [row[row >= 0].tolist() for row in places[lists.neighbourhoods]],
        "neighbourhoodSizes": (lists.neighbourhoods >= 0).sum(axis=1).tolist(),
        "clusterOf": None,
        "labelOf": None,
    }
    if (clusters := findings.clusters) is not None:
        sizes, held = np.bincount(clusters[clusters >= 0]), np.unique(clusters[rows])
        data["clusterOf"] = clusters[rows].tolist()
        data["clusterSizes"] = {int(number): int(sizes[number]) for number in held[held >= 0]}
    data |= _renumbered(findings.galleries, places, labels := _Numbers())
    if findings.classes is not None:
        classes = findings.classes[rows].tolist()
        data["labelOf"] = [own if own == UNLABELLED else labels[own] for own in classes]
        data["labels"] = _clipped((findings.class_names[n] for n in labels), longest // 4)
    return data, rows


def _html(data: dict[str, Any], pictures: Sequence[str | None] | None) -> bytes:
    page, style, script = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("report.html", "report.css", "report.js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    filled = Template(page).substitute(
        style=style,
        script=script,
        script_hash=script_hash,
        data=_json(data | {"pictures": pictures}),
    )
    return filled.encode()


def _fitted(runner: Runner, snapshot: Snapshot, findings: _Findings) -> tuple[dict, np.ndarray]:
    """The data, with as many items as leave room for their pictures."""
    most = MAX_REPORT_IMAGES if schema.IMAGE_PATHS in snapshot else TUNING.max_report_items
    longest = _LONGEST_TEXT
    room = (
        TUNING.max_report_bytes // 3 if schema.IMAGE_PATHS in snapshot else TUNING.max_report_bytes
    )
    while True:
        if snapshot.n_items <= most:
            lists = read_report_lists(runner, snapshot, snapshot.input_order())
        else:
            lists = sample_report_lists(runner, snapshot, findings.seeds, findings.pinned, most)
        data, rows = _data(snapshot, findings, lists, longest)
        if len(_html(data, None)) <= room:
            return data, rows
        # Ids are cut before items go, as long as they stay of some use.
        most, longest = most if longest > _USEFUL_TEXT else most * 2 // 3, longest * 2 // 3


def write_report(
    snapshot: Snapshot, file: Location, labels: Any = None, client: ClientLike = None
) -> None:
    """Write one HTML file that shows the lists, clusters, duplicates and outliers offline.

    It stays under 20 MB by showing a sample of a large collection. `labels`, as for `evaluate`,
    add marks on the hits, precision curves and the doubtful labels.
    """
    check_output_name(file, ".html", ".htm")
    classes, names = (None, []) if labels is None else read_row_classes(snapshot, labels)
    with Resources(client).open_runner([snapshot.folder.url]) as runner:
        data, rows = _fitted(runner, snapshot, _find(runner, snapshot, classes, names))
        pictures = None
        if schema.IMAGE_PATHS in snapshot:
            paths = snapshot[schema.IMAGE_PATHS].take(rows)
            # Each picture also takes two quotes and a comma, or is null.
            room = TUNING.max_report_bytes - len(_html(data, None)) - 5 * len(rows)
            pictures = make_thumbnails(runner, paths, room)
            if lost := [path for path, made in zip(paths, pictures, strict=True) if made is None]:
                log.warning(f"{len(lost):,} images can no longer be read, such as {lost[0]}")
    with atomic_output_path(file) as path:
        path.write_bytes(_html(data, pictures))
