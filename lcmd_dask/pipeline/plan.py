"""Choose the mode and the sizes, and predict memory and disk, before anything is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lcmd_dask.errors import LcmdError
from lcmd_dask.lcmd.presets import get_preset
from lcmd_dask.limits import MIB, format_size
from lcmd_dask.measures.measure import LIST_METRIC, Measure
from lcmd_dask.neighbours.order import reordering_task_bytes
from lcmd_dask.ranges import floor_power_of_two
from lcmd_dask.runtime.executor import Capacity
from lcmd_dask.settings import (
    MAX_CANDIDATES,
    MAX_TOP,
    MIN_CANDIDATES,
    Plan,
    Settings,
    stored_list_width,
)
from lcmd_dask.tuning import TUNING

_EXACT_UP_TO = 5000
_COSTLY_EXACT_UP_TO = 2000
_SHORTEST_LISTS = 100
_CANDIDATES = 2048
_TILE = 256
# Blocks grow beyond their usual size only while the collection still has this many.
_FEWEST_LARGE_BLOCKS = 256
_LARGE_BLOCKS_FIT = 1024 * MIB
_WALK_BYTES = 1024
_CENTRES = 48 * MIB

# A worker at rest: Python, Dask, NumPy and the compiled kernels; and what it keeps once freed.
_RESIDENT = 330 * MIB
# PyTorch and a small model. A large model takes more.
_NETWORK = 300 * MIB
_DECODING = 160 * MIB
# Dask restarts a worker at this share of its limit.
_USABLE = 0.95
_SMALLEST_HALO = 32 * MIB


@dataclass(frozen=True)
class _Job:
    count: int
    measures: Sequence[Measure]
    settings: Settings
    mode: str

    @property
    def dense(self) -> bool:
        return self.mode == "exact" or any(measure.is_matrix for measure in self.measures)

    @property
    def n_neighbours(self) -> int:
        settings = self.settings
        asked = (settings.top, settings.neighbours or 0, settings.initial_neighbours or 0)
        return min(max(_SHORTEST_LISTS, *asked), self.count - 1)

    @property
    def width(self) -> int:
        return stored_list_width(self.n_neighbours, self.count - 1)

    @property
    def candidates(self) -> int:
        wanted = self.settings.candidates or max(_CANDIDATES, 2 * self.width)
        return self.count if self.mode == "exact" else min(wanted, self.count)

    @property
    def feature_bytes(self) -> int:
        return 4 * sum(measure.width for measure in self.measures if measure.has_features)

    @property
    def terms(self) -> int:
        return get_preset(self.settings).count_mixture_terms(self.settings, len(self.measures))

    @property
    def block(self) -> int:
        """Depends on the data alone, so that the workers cannot change the result."""
        if self.dense:
            return _TILE
        row_bytes = max(self.feature_bytes, 16 * self.width * max(self.terms, 1))
        block = floor_power_of_two(
            min(self.count / 16, 16 * MIB / row_bytes), _TILE, TUNING.usual_block_rows
        )
        while (
            2 * block <= min(self.count / _FEWEST_LARGE_BLOCKS, TUNING.max_block_rows)
            and self.at_rest + self.task_bytes(2 * block, _SMALLEST_HALO)
            <= _USABLE * _LARGE_BLOCKS_FIT
        ):
            block *= 2
        return block

    def task_bytes(self, block: int, halo_bytes: int) -> int:
        """The largest working set of any stage."""
        block, count, terms = min(block, self.count), self.count, self.terms
        lists = block * self.width * 8
        graph_row = max(terms * self.width * 8, 256)
        sample = min(count, 2048)
        stages = [
            4 * sample**2 * (len(self.measures) + 4)
            + min(sample * self.feature_bytes, 64 * MIB) * 3,
            block * self.feature_bytes * 9,
            # Search: the queries, their probes, their shortlists and the centres near them.
            block * (4 * self.feature_bytes + 6000) + 6 * lists + _CENTRES,
            # Diffusion: the halo, panels and submatrices.
            halo_bytes
            + block * _WALK_BYTES * 8
            + lists * (4 + 7 * terms)
            + self.candidates * (1536 + 4 * graph_row),
        ]
        if self.candidates == count and not terms:
            stages[-1] += count * _WALK_BYTES * 3
        if any(measure.of_images for measure in self.measures):
            stages.append(_DECODING + 2 * block * self.feature_bytes)
        if not all(measure.has_features for measure in self.measures):
            stages.append(reordering_task_bytes(count) + 6 * lists)
        if self.dense:
            band = 4 * block * count
            local = 4 * block * ((self.settings.initial_neighbours or 100) + 1) ** 2 if terms else 0
            stages[-1] += 2 * band
            stages.append(band * max(8, terms + 4) + max(local, 48 * MIB) + 6 * lists)
        return max(stages)

    @property
    def at_rest(self) -> int:
        networks = _NETWORK * sum(bool(measure.model) for measure in self.measures)
        return _RESIDENT + TUNING.chunk_cache_bytes + networks

    def memory(self, capacity: Capacity, halo_bytes: int) -> int:
        return self.at_rest + capacity.threads * self.task_bytes(self.block, halo_bytes)

    def fits(self, capacity: Capacity) -> bool:
        return self.memory(capacity, _SMALLEST_HALO) <= _USABLE * capacity.memory

    @property
    def disk(self) -> int:
        lists = 8 * self.width * (3 + (3 * self.terms or 1))
        row = 3 * self.feature_bytes + lists + (0 if self.terms else _WALK_BYTES + 512) + 64
        squares = max(len(self.measures), self.terms) + (4 if self.mode == "exact" else 1)
        padded = -(-self.count // self.block) * self.block
        return padded * (row + self.dense * (row + 4 * padded * squares))


def _choose_mode(count: int, measures: Sequence[Measure], settings: Settings) -> tuple[str, str]:
    if measures[0].metric == LIST_METRIC:
        if settings.mode == "exact" or not get_preset(settings).accepts_neighbour_lists(settings):
            raise LcmdError(
                "neighbour lists do not hold all distances, so they cannot take `mode='exact'`, "
                "and `preset='paper'` needs a fixed number of `neighbours`"
            )
        return "candidates", "because the input is neighbour lists"
    if settings.mode != "auto":
        return settings.mode, "as asked"
    if settings.candidates:
        return "candidates", "because `candidates` is given"
    costly = any(
        measure.has_features and measure.implementation.is_expensive for measure in measures
    )
    limit = _COSTLY_EXACT_UP_TO if costly else _EXACT_UP_TO
    if count <= limit:
        return "exact", f"because comparing all pairs is cheap up to {limit:,} items"
    return "candidates", f"because comparing all pairs is slow above {limit:,} items"


def _check_limits(job: _Job) -> None:
    if job.n_neighbours > MAX_TOP:
        raise LcmdError(f"`top={job.settings.top}`: the limit is {MAX_TOP:,}")
    if (
        job.mode != "exact"
        and not min(MIN_CANDIDATES, job.count) <= job.candidates <= MAX_CANDIDATES
    ):
        allowed = f"from {MIN_CANDIDATES} to {MAX_CANDIDATES:,}"
        raise LcmdError(f"`candidates={job.settings.candidates}`: give a number {allowed}")


def _refusal(job: _Job, capacity: Capacity) -> LcmdError:
    needed = job.memory(capacity, _SMALLEST_HALO)
    remedies = [f"`memory_limit='{-(-int(needed / _USABLE) // (64 * MIB)) * 64}MiB'`"]
    if job.mode == "exact" and replace(job, mode="candidates").fits(capacity):
        remedies.append("`mode='candidates'`")
    if replace(job, settings=replace(job.settings, top=_SHORTEST_LISTS)).fits(capacity):
        remedies.append(f"`top={_SHORTEST_LISTS}`")
    if capacity.threads > 1 and job.fits(replace(capacity, threads=1)):
        remedies.append("one thread a worker")
    return LcmdError(
        f"the job needs {format_size(needed)} a worker and has {format_size(capacity.memory)}: "
        f"use {' or '.join(remedies)}"
    )


def make_plan(
    count: int, measures: Sequence[Measure], settings: Settings, capacity: Capacity
) -> Plan:
    """Choose the mode and the sizes, or refuse with the setting that would fit."""
    mode, reason = _choose_mode(count, measures, settings)
    job = _Job(count, measures, settings, mode)
    _check_limits(job)
    if not job.fits(capacity):
        raise _refusal(job, capacity)
    halo_bytes = TUNING.max_halo_bytes
    while job.memory(capacity, halo_bytes) > _USABLE * capacity.memory:
        halo_bytes -= _SMALLEST_HALO
    return Plan(
        mode=mode,
        reason=reason,
        count=count,
        dense=job.dense,
        block=job.block,
        top=min(settings.top, count - 1),
        n_neighbours=job.n_neighbours,
        width=job.width,
        candidates=job.candidates,
        halo_bytes=halo_bytes,
        memory=job.memory(capacity, halo_bytes),
        disk=job.disk,
    )
