"""Turn items that arrive at a store into its features, and find the ones that it has already."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lcmd_dask.compute.runner import Runner
from lcmd_dask.inputs.collection import Collection, Input
from lcmd_dask.inputs.stamps import unchanged
from lcmd_dask.measures.joint import Joint
from lcmd_dask.measures.measure import Measure, check_values
from lcmd_dask.spans import spans
from lcmd_dask.stages.intake import (
    Aligned,
    Takeable,
    align,
    block_digest,
    copy_in,
    input_digest,
    survey,
)
from lcmd_dask.stages.living.image_changes import PATH, STAMP, ImageChanges
from lcmd_dask.stages.reading import map_blocks
from lcmd_dask.stages.work import Work
from lcmd_dask.store.arrays import Table
from lcmd_dask.store.contents import Contents
from lcmd_dask.store.images import PATHS, STAMPS


@dataclass(frozen=True)
class Queries:
    """A row of `features` for each query, and of `distances` under each matrix; NaN if lacking."""

    ids: np.ndarray
    features: np.ndarray
    distances: dict[str, np.ndarray]


def _prepared(measure: Measure, origin: str, first_row: int, values: np.ndarray) -> np.ndarray:
    check_values(measure.metric, values, origin, first_row)
    return measure.prepare(values)


def _all_rows(each: Input) -> np.ndarray:
    source = each.source
    with unchanged(source.stamps):
        rows = _prepared(each.measure, source.origin, 0, source.read(range(source.shape[0])))
    if each.item_rows is None:
        return rows
    return np.where(each.item_rows[:, None] >= 0, rows[each.item_rows], np.float32("nan"))


def read_queries(contents: Contents, collection: Collection) -> Queries:
    """Read and describe the queries, in this process. Unusable images are left out."""
    count, ids = collection.count, collection.ids
    ids = np.arange(count).astype(str).astype(object) if ids is None else ids
    rows = {each.measure.name: _all_rows(each) for each in collection.inputs}
    if collection.images:
        # Imported here, so that a collection of vectors never loads OpenCV.
        from lcmd_dask.stages.living.image_intake import describe_queries

        rows |= describe_queries(contents, collection.images)
        usable = ~np.isnan([values[:, 0] for values in rows.values()]).all(axis=0)
        ids, rows = ids[usable], {name: values[usable] for name, values in rows.items()}
    for measure in contents.measures:
        if measure.name not in rows:
            width = contents.record["items"] if measure.is_matrix else measure.width
            rows[measure.name] = np.full((len(ids), width), np.nan, np.float32)
    described = [rows[measure.name] for measure in contents.measures if measure.is_described]
    return Queries(
        ids,
        np.hstack([np.empty((len(ids), 0), np.float32), *described]),
        {measure.name: rows[measure.name] for measure in contents.measures if measure.is_matrix},
    )


def _row_hashes(rows: np.ndarray) -> np.ndarray:
    """Two rows that differ get the same hash with a chance of at most 2⁻³²."""
    factors = np.random.default_rng(0).integers(0, 2**64, rows.shape[1], np.uint64)
    return np.einsum("ij,j->i", rows.view(np.uint32), factors)


def _offered_hashes(
    measure: Measure, origin: str, rows: range, values: np.ndarray
) -> tuple[np.ndarray, bytes]:
    return _row_hashes(_prepared(measure, origin, rows.start, values)), block_digest(values)


def _stored_hashes(joint: Joint, measure: Measure, features: Table, rows: range) -> np.ndarray:
    return _row_hashes(joint.part(measure, features.read(rows)))


def find_fresh(
    runner: Runner, contents: Contents, collection: Collection, old_rows: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Marks the items whose vectors are new or differ from their `old_rows`; and inputs' digests.

    Where the store keeps no features to compare, all items are marked or none.
    """
    fresh, block = np.zeros(len(old_rows), bool), contents.record["plan"]["block"]
    if not contents.searchable:
        digests = [survey(runner, e.measure, e.source, block)[1] for e in collection.inputs]
        same = digests == contents.record["digests"]
        same = same and np.array_equal(old_rows, contents.input_order())
        return np.full(len(fresh), not same), digests
    digests, known = [], np.flatnonzero(old_rows >= 0)
    blocks, within = np.divmod(old_rows[known], block)
    wanted, places = np.unique(blocks, return_inverse=True)
    stored_spans = [spans(contents.rows, block)[number] for number in wanted]
    for each in collection.inputs:
        hash_block = partial(_offered_hashes, each.measure, each.source.origin)
        parts = map_blocks(runner, "check", hash_block, each.source, block)
        hashes = np.concatenate([np.empty(0, np.uint64), *(own for own, _ in parts)])
        digests.append(input_digest(digest for _, digest in parts))
        if each.item_rows is None:
            fresh |= old_rows < 0
        else:
            fresh |= (old_rows < 0) & (each.item_rows >= 0)
            lacking = _row_hashes(np.full((1, each.measure.width), np.nan, np.float32))
            hashes = np.concatenate([hashes, lacking])[each.item_rows]
        if len(known):
            hash_stored = partial(
                _stored_hashes, Joint(contents.measures), each.measure, contents["features"]
            )
            stored = np.concatenate(runner.map("compare", hash_stored, stored_spans))
            fresh[known] |= hashes[known] != stored[places * block + within]
    return fresh, digests


@dataclass(frozen=True)
class Intake:
    """The usable `items` of a collection, and their features in that order.

    `columns` has a text for each of them, to go in the table of that name. `images` now says
    which of the files that were read had to be skipped.
    """

    items: np.ndarray
    features: Aligned
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    images: ImageChanges | None = None


def take_in(
    work: Work,
    contents: Contents,
    collection: Collection,
    items: np.ndarray,
    old_rows: np.ndarray,
    images: ImageChanges | None,
    digests: list[str],
) -> Intake:
    """Copy or describe some of the collection's items into the draft."""
    inputs, columns = collection.inputs, {}
    arrays: list[Takeable] = [
        copy_in(work, n, e.measure, e.source, digests[n]) for n, e in enumerate(inputs)
    ]
    rows = [items if each.item_rows is None else each.item_rows[items] for each in inputs]
    if (given := collection.images) and images:
        from lcmd_dask.stages.living.image_intake import describe_arrivals

        described, places, images = describe_arrivals(work, contents, given, images, old_rows)
        arrays = given.among(arrays, described)
        rows = given.among(rows, [places[items]] * len(described))
        usable = np.max(rows, axis=0) >= 0
        items, rows = items[usable], [each[usable] for each in rows]
        files = np.where(images.usable[items, None], images.files[items], "")
        columns = {PATHS: files[:, PATH], STAMPS: files[:, STAMP]}
    return Intake(items, align(replace(work, count=len(items)), arrays, rows), columns, images)


def _count_lacking(joint: Joint, features: Takeable | Aligned, rows: np.ndarray) -> list[int]:
    values = features.take(rows)
    return [
        int(np.isnan(joint.part(measure, values)[:, 0]).sum()) if measure.is_described else 0
        for measure in joint.measures
    ]


def recount_missing(
    work: Work, base: Contents, dropped: np.ndarray, intake: Intake | None
) -> Contents:
    """The contents with each measure's `missing` as it will be. Only images lead to gaps."""
    if PATHS not in base:
        return base
    joint, missing = Joint(base.measures), np.array([m.missing for m in base.measures])
    changes: list[tuple[Takeable | Aligned, np.ndarray, int]] = []
    if missing.any():
        changes.append((base["features"], np.sort(dropped), -1))
    if intake:
        changes.append((intake.features, np.arange(len(intake.items)), 1))
    for features, rows, sign in changes:
        blocks = [rows[span.start : span.stop] for span in spans(len(rows), work.block)]
        for counts in work.map("compare", partial(_count_lacking, joint, features), blocks, sign):
            missing += sign * np.array(counts)
    measures = zip(base.record["measures"], missing.tolist(), strict=True)
    return base.replacing({}, measures=[{**each, "missing": count} for each, count in measures])
