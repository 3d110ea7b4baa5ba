"""Every table of a generation and every key of its record. These names are the saved format.

So are the fields of `Settings`, `Measure`, `Plan`, `StageCost` and `ClusterSummary`.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from lcmd_dask.store.array import TEXT_DTYPE


class TableSpec(NamedTuple):
    """`holds_rows` says that the values are row numbers, which a reordering must change.

    A table `lasts` until the next update, the next rebuild, or until all inputs are read again.
    Its values keep so many `bits` of fraction, where more would be noise that does not compress.
    """

    dtype: str
    holds_rows: bool = False
    valid_until: Literal["update", "rebuild", "ingest"] = "rebuild"
    mantissa_bits: int | None = None


class ListTableNames(NamedTuple):
    """Two tables of one shape: the rows that each item lists, and a value for each."""

    rows: str
    values: str


_MEANINGS: dict[str, TableSpec] = {}


def _table(name: str, *meaning: Any, **more: Any) -> str:
    _MEANINGS[name] = TableSpec(*meaning, **more)
    return name


def _lists(rows: str, values: str, bits: int | None = None) -> ListTableNames:
    return ListTableNames(
        _table(rows, "int32", holds_rows=True), _table(values, "float32", mantissa_bits=bits)
    )


def table_spec(name: str) -> TableSpec:
    return next(each for key, each in _MEANINGS.items() if fnmatchcase(name, key.format("*")))


# A row for each item, in store order.
IDS = _table("ids", TEXT_DTYPE)
INPUT_ROWS = _table("input_rows", "int32")
FEATURES = _table("features", "float32")
NEIGHBOURS = _lists("neighbour_rows", "neighbour_distances", bits=16)
GRAPH = _lists("graph_rows", "graph_weights")
RANKS = _lists("rank_rows", "rank_scores", bits=16)
# Under the `auto` preset.
WALKS = _lists("walk_rows", "walk_weights", bits=10)
SAN_SIZES = _table("sizes", "int32")
SCALES = _table("scales", "float32")
DEGREES = _table("degrees", "float32")
# The affine map of a measure, by its number: a row for each column, then the offset.
WHITENING = _table("whitening-{}", "float32")
# Under the `paper` preset, until it has been diffused.
LISTED_AFFINITY = _lists("affinity_rows", "affinity_weights")
# Where all pairs were compared: the nearest under one measure, by its number.
MEASURE_NEIGHBOURS = _table("measure-{}_rows", "int32", holds_rows=True, valid_until="update")
# n × n, in exact mode.
MATRIX_TABLES = DISTANCE, AFFINITY, DIFFUSED = tuple(
    _table(name, "float32", valid_until="update") for name in ("distance", "affinity", "diffused")
)
# A row for each cell; the means of runs of centres, level by level; the cell of each row that an
# update has added; the rows that were removed.
CELL_CENTROIDS = _table("cell_centres", "float32")
CELL_SIZES = _table("cell_sizes", "int32")
CENTROID_LEVELS = _table("centres_level-{}", "float32")
ADDED_CELLS = _table("added_cells", "int32")
REMOVED_ROWS = _table("removed", "int32", holds_rows=True)
# Each item's image, or "" for none; a row for each skipped file; a measure's words, by its name.
IMAGE_PATHS = _table("image_paths", TEXT_DTYPE)
IMAGE_STAMPS = _table("image_stamps", TEXT_DTYPE)
SKIPPED_TABLES = SKIPPED_IDS, _, _, SKIPPED_REASONS = tuple(
    _table(f"skipped_{name}", TEXT_DTYPE, valid_until="ingest")
    for name in ("ids", "paths", "stamps", "reasons")
)
DICTIONARY = _table("dictionary_{}", "float32", valid_until="ingest")
# Values that filters can test, as the text of their recorded type; "" where an item has none.
ATTRIBUTE = _table("attribute-{}", TEXT_DTYPE)
# Each row's cluster, and each cluster's representative.
CLUSTERS = _table("clusters", "int32")
EXEMPLARS = _table("exemplars", "int32", holds_rows=True)


def attribute_table_names(names: Iterable[str]) -> dict[str, str]:
    """By a digest, as a name may hold any character."""
    return {name: ATTRIBUTE.format(sha256(name.encode()).hexdigest()[:12]) for name in names}


# The distance of the entries that pad a list from which items were removed.
PADDING_DISTANCE = float(np.finfo(np.float32).max)


class PatchSpec(NamedTuple):
    """The tables of the `entries` that wait to go into some lists, and of their `runs`.

    Along such a list, `sign` · value rises, and it is padded with values of `filler`.
    """

    entries: str
    runs: str
    sign: float
    fill_value: float


PATCH_SPECS = {
    NEIGHBOURS: PatchSpec(
        _table("neighbour_patch", "int32"),
        _table("neighbour_patch_runs", "int32"),
        1,
        PADDING_DISTANCE,
    ),
    RANKS: PatchSpec(_table("rank_patch", "int32"), _table("rank_patch_runs", "int32"), -1, 0),
}
PATCHED_TABLES = (*NEIGHBOURS, *RANKS)
# What the record calls each of those while patches are pending.
UNPATCHED_NAME = "unpatched_{}"


class GenerationRecord(TypedDict, total=False):
    """A generation's attributes, which docs/store.md explains.

    `migrations.upgrade` adds the keys that an older store lacks. A key is then absent only where it
    does not apply, such as `leak` under the `paper` preset, or `change` before the first update.
    """

    tables: dict[str, list[dict[str, Any]]]
    completed: str
    written_by: str
    restored: int | None
    spared: list[str]
    items: int
    top: int
    settings: dict[str, Any]
    plan: dict[str, Any]
    measures: list[dict[str, Any]]
    neighbourhoods: dict[str, dict[str, Any]]
    leak: float
    query_factor: int
    anchor: Literal["first_page", "nudge"] | None
    whitened: dict[str, dict[str, Any]]
    quantised: bool
    search: dict[str, Any]
    stages: dict[str, dict[str, Any]]
    digests: list[str]
    read: list[str]
    readings: dict[str, dict[str, Any]]
    frame_index: str | None
    lists: dict[str, dict[str, Any]]
    shards: list[str]
    drift: int
    patches: int
    compacted: int
    next_id: int | None
    change: dict[str, Any]
    skipped: dict[str, Any]
    image_folder: str
    images_since_build: int
    attributes: dict[str, str]
    attribute_types: dict[str, Any]
    clustering: dict[str, Any]
    clusters_asked: int | None
