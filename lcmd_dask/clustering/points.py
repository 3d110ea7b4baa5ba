"""A uniform sample of the distinct rows: those whose contents have the lowest hashes.

Such samples of different blocks or batches merge into a sample of their union.

One or several vector inputs that describe the same items, read side by side.

A store's distinct items, which are what is clustered, and stages over them.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.tokenize import tokenize
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lcmd_dask.errors import LcmdError
from lcmd_dask.io.files import ensure_unchanged
from lcmd_dask.io.sources import ArrayInput, ArraySource, Source
from lcmd_dask.kernels.jit import kernel
from lcmd_dask.limits import check_memory
from lcmd_dask.measures.measure import check_metric_domain, normalise_for_metric
from lcmd_dask.ranges import floor_power_of_two, split_range
from lcmd_dask.runtime.blocks import map_source_blocks
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.store import Draft, Snapshot, StoreArray, schema
from lcmd_dask.store.clusters import REMOVED_MARKER
from lcmd_dask.tuning import TUNING

HASHABLE_METRICS = ("euclidean", "cosine", "correlation")
_BLOCK_CELLS = 1 << 23
# In the client: its cluster and misfit, as the tasks return them, joined, renumbered and counted.
_BYTES_AN_ITEM = 24

# The vectors of some of the store's rows.
VectorReader = Callable[[np.ndarray], np.ndarray]


@kernel
def _row_keys(values: np.ndarray, salts: np.ndarray) -> np.ndarray:
    keys = np.empty(len(values), np.uint64)
    zero, one, half = np.uint64(0), np.uint64(1), np.uint64(32)
    for i in range(len(values)):
        key = zero
        for j in range(len(salts)):
            bits = np.float64(values[i, j]).view(np.uint64)
            bits = bits if bits << one else zero  # −0 is 0
            mixed = (bits ^ (bits >> half) ^ salts[j]) * np.uint64(0x9E3779B97F4A7C15)
            key += (mixed ^ (mixed >> half)) * np.uint64(0xBF58476D1CE4E5B9)
        keys[i] = key
    return keys


@dataclass(frozen=True)
class MinHashSample:
    """Distinct rows by ascending key, so the first few are a random sample too."""

    keys: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def from_rows(cls, values: np.ndarray, size: int, seed: int) -> "MinHashSample":
        salts = np.random.default_rng(seed).integers(2**64, size=values.shape[1], dtype=np.uint64)
        return cls._lowest(_row_keys(values, salts), values, size)

    @classmethod
    def merge(cls, samples: Sequence["MinHashSample"], size: int) -> "MinHashSample":
        keys = np.concatenate([sample.keys for sample in samples])
        return cls._lowest(keys, np.concatenate([sample.rows for sample in samples]), size)

    @classmethod
    def _lowest(cls, keys: np.ndarray, rows: np.ndarray, size: int) -> "MinHashSample":
        keys, first = np.unique(keys, return_index=True)
        return cls(keys[:size], rows[first[:size]])


@dataclass(frozen=True)
class _SideBySide(ArraySource):
    """Its `array` is the sources to join."""

    @property
    def in_memory(self) -> bool:
        return any(source.in_memory for source in self.array)

    @property
    def stride(self) -> int:
        return max(source.stride for source in self.array)

    def read(self, rows: range) -> np.ndarray:
        return next(self.blocks(rows, len(rows)))

    def blocks(self, rows: range, size: int) -> Iterator[np.ndarray]:
        return map(np.hstack, zip(*(s.blocks(rows, size) for s in self.array), strict=True))


def _side_by_side(sources: Sequence[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    origin = ", ".join(source.origin for source in sources)
    shape = (sources[0].shape[0], sum(source.shape[1] for source in sources))
    arrays = [source.array for source in sources if isinstance(source, ArraySource) and source.lazy]
    if len(arrays) == len(sources):
        return ArraySource(origin, shape, np.concatenate(arrays, axis=1))
    stamps = tuple(stamp for source in sources for stamp in source.stamps)
    return _SideBySide(origin, shape, tuple(sources), stamps=stamps)


def _in_order(given: ArrayInput, metric: str) -> Source:
    """The input's rows in the items' order: if it has another, a copy in a temporary file."""
    source = given.source
    if given.item_rows is None:
        return source
    with tempfile.TemporaryFile() as file:
        copy = np.memmap(file, source.read(range(1)).dtype, "w+", shape=source.shape)
    rows, size = range(source.shape[0]), max(_BLOCK_CELLS // source.shape[1], 1)
    places = np.argsort(given.item_rows)
    with ensure_unchanged(source.stamps):
        for part, values in zip(split_range(rows, size), source.blocks(rows, size), strict=True):
            check_metric_domain(metric, values, source.origin, part.start)
            copy[places[part.start : part.stop]] = values
    return ArraySource(source.origin, source.shape, copy)


@dataclass(frozen=True)
class VectorView:
    origin: str
    width: int
    metric: str = "euclidean"
    name: str = ""


def _prepared(
    function: Callable[[np.ndarray], Any],
    views: Sequence[VectorView],
    rows: range,
    values: np.ndarray,
) -> Any:
    parts = np.split(values, np.cumsum([view.width for view in views])[:-1], axis=1)
    for view, part in zip(views, parts, strict=True):
        check_metric_domain(view.metric, part, view.origin, rows.start)
    if any(view.metric != "euclidean" for view in views):
        # Rounded, so that multiples of one vector are copies.
        values = np.hstack(
            [
                part
                if view.metric == "euclidean"
                else normalise_for_metric(view.metric, part).astype("f4")
                for view, part in zip(views, parts, strict=True)
            ]
        )
    exact_type = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    # Read-only like a file's rows, so that each kernel is compiled for one kind of array.
    values = np.ascontiguousarray(values, exact_type).view()
    values.flags.writeable = False
    return function(values)


@dataclass(frozen=True)
class MultiViewVectors:
    """The items' vectors, whose columns are those of each view in turn."""

    source: Source
    views: tuple[VectorView, ...]

    def __post_init__(self) -> None:
        if not len(self):
            raise LcmdError(f"{self.origin}: has no rows")
        check_memory(self.origin, len(self), _BYTES_AN_ITEM, "use a part of them")

    @classmethod
    def from_source(cls, source: Source) -> "MultiViewVectors":
        return cls(source, (VectorView(source.origin, source.shape[1]),))

    @classmethod
    def from_inputs(
        cls, inputs: Sequence[ArrayInput], metrics: Sequence[str]
    ) -> "MultiViewVectors":
        views = [
            VectorView(each.source.origin, each.measure.width, metric, each.measure.name)
            for each, metric in zip(inputs, metrics, strict=True)
        ]
        return cls(_side_by_side(list(map(_in_order, inputs, metrics))), tuple(views))

    def __len__(self) -> int:
        return self.source.shape[0]

    @property
    def origin(self) -> str:
        return self.source.origin

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(view.width for view in self.views)

    @property
    def block_rows(self) -> int:
        """Rows a task. It depends on the input alone, so that results do too."""
        most = floor_power_of_two(_BLOCK_CELLS / sum(self.widths), 1, 1 << 16)
        return floor_power_of_two(len(self) / 8, 1024, most)

    def map(self, runner: Runner, stage: str, function: Callable[[np.ndarray], Any]) -> list[Any]:
        """`function(values)` for each block, checked, as C-ordered floats."""
        prepared = partial(_prepared, function, self.views)
        return map_source_blocks(runner, stage, prepared, self.source, self.block_rows)

    def sample(self, runner: Runner, size: int, seed: int, at_least: int = 0) -> MinHashSample:
        """Up to `size` distinct rows; fewer than `at_least` only if there are no more."""
        quota = size if size >= len(self) else int(1.1 * size * self.block_rows / len(self)) + 64
        while True:
            parts = self.map(
                runner, "sample", partial(MinHashSample.from_rows, size=quota, seed=seed)
            )
            sample = MinHashSample.merge(parts, size)
            # Where rows repeat from block to block, every block offers the same few.
            if len(sample) >= max(at_least, size // 2) or max(map(len, parts)) < quota:
                return sample
            quota *= 4

    def sample_for_clusters(
        self, runner: Runner, size: int, seed: int, clusters: int
    ) -> MinHashSample:
        """A sample that can be split into that many clusters."""
        sample = self.sample(runner, max(size, clusters), seed, clusters)
        if len(self) == 1:
            raise LcmdError(f"{self.origin}: has only 1 sample, so there is nothing to cluster")
        if len(sample) == 1:
            raise LcmdError(f"{self.origin}: all its rows are equal, so it has no clusters")
        if len(sample) < clusters:
            raise LcmdError(
                f"{self.origin}: has only {len(sample)} distinct points, "
                f"too few for {clusters} clusters"
            )
        return sample


def _store(read: VectorReader, out: StoreArray, rows: range) -> None:
    out.write(rows.start, read(np.asarray(rows)))


@dataclass(frozen=True)
class ResumableRunner:
    """With a `draft`, its journal lets a rerun skip the finished tasks."""

    runner: Runner
    draft: Draft | None

    def map(
        self, stage: str, function: Callable[[Any], Any], items: Sequence[Any], *given: Any
    ) -> list[Any]:
        """One task for each item. Noted results count only for the same items and all else `given`.

        The client works those out anew, and on another machine may round them differently.
        """
        name = f"{stage}-{tokenize(items, *given)}"
        journal = self.draft.open_journal(name) if self.draft else None
        return self.runner.map(stage, function, items, journal=journal)

    def materialise(
        self, stage: str, read: VectorReader, count: int, width: int, *given: Any
    ) -> VectorReader:
        """For vectors that are costly to work out, and are read several times."""
        if not self.draft:
            return read
        name = f"{stage}-{tokenize(*given)}"
        out = self.draft.create_array(name, (count, width), "float32", TUNING.clustering_block_rows)
        blocks = split_range(count, TUNING.clustering_block_rows)
        self.map(stage, partial(_store, read, out), blocks, *given)
        return out.take


def _copies(snapshot: Snapshot, span: range) -> np.ndarray:
    """Pairs of rows, one above the other."""
    lists = snapshot.lists(schema.NEIGHBOURS)
    rows = span.start + np.flatnonzero(lists.values.read(span)[:, 0] == 0)
    return np.vstack([rows, lists.take(rows)[0][:, 0] if len(rows) else rows]).astype(np.int32)


def find_distinct_items(
    stages: ResumableRunner, snapshot: Snapshot
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's *node*, which its copies share, or `REMOVED_MARKER`; and each node's first row."""
    count, live = snapshot.n_rows, np.flatnonzero(snapshot.live_mask())
    blocks = split_range(count, TUNING.clustering_block_rows)
    pairs = np.hstack(stages.map("copies", partial(_copies, snapshot), blocks))
    same = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (count, count)))[1]
    firsts = np.full(count, count, np.int32)
    np.minimum.at(firsts, same[live], live.astype(np.int32))
    rows, nodes = np.sort(firsts[firsts < count]), np.full(count, REMOVED_MARKER, np.int32)
    nodes[live] = np.searchsorted(rows, firsts[same[live]])
    return nodes, rows
