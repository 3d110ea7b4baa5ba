"""Learn the dictionaries of `bow` and `vocabulary-tree` from a sample of the images.

Images as an input: from files to a row for each measure, and what the store keeps of them.

Compare image files with what a store knows of them, by their stamps and without reading them.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np

from lcmd_dask.clustering.dictionary import fit_visual_words
from lcmd_dask.errors import LcmdError, UnusableImageError
from lcmd_dask.images import decoder, visual_words
from lcmd_dask.images.catalogue import (
    TRANSIENT_SKIP_REASONS,
    ImageFiles,
    probe_readable,
    read_image_bytes,
    strict_skip_error,
)
from lcmd_dask.images.decoder import decode_rgba
from lcmd_dask.images.descriptors import (
    BOW_MEASURE,
    VOCABULARY_TREE_MEASURE,
    DescriberSet,
    describe_image_files,
    warn_skipped_images,
)
from lcmd_dask.images.in_memory import file_image_loaders
from lcmd_dask.images.visual_words import root_sift
from lcmd_dask.io.vectors import open_source
from lcmd_dask.kernels.kmeans import nearest_words
from lcmd_dask.measures.measure import Measure
from lcmd_dask.neighbours.items import IngestedMeasure, PendingItems
from lcmd_dask.pipeline.changes import InputChanges, values_digest
from lcmd_dask.pipeline.collection import Collection, ImageInput
from lcmd_dask.ranges import split_batches
from lcmd_dask.runtime.blocks import BuildContext
from lcmd_dask.runtime.executor import Runner
from lcmd_dask.spill import TextSpool
from lcmd_dask.store import Snapshot, StoreArray, schema

_Local = Callable[[np.ndarray], np.ndarray]
_IMAGES_A_TASK = 16
_IMAGES_FOR_BOW, _IMAGES_FOR_TREE = 256, 1024
_DESCRIPTORS_A_WORD = 64
_FEWEST_A_WORD = 8
_DESCRIPTORS_FOR_TRUNKS = 1 << 15
_NODES_A_SHARD = 4096

log = logging.getLogger(__name__)

# The columns of a table of files.
SKIPPED_ID_COLUMN, SKIPPED_PATH_COLUMN, SKIPPED_STAMP_COLUMN, SKIPPED_REASON_COLUMN = range(4)
_SKIPPED_IN_RECORD = 100

_COMPARED_AT_ONCE = 1 << 16


def _sample_block(
    local: _Local, quota: int, files: list[tuple[str, str, str]]
) -> list[np.ndarray | None]:
    found: list[np.ndarray | None] = []
    for _, path, stamp in files:
        found.append(None)
        with suppress(UnusableImageError):
            descriptors = local(decode_rgba(read_image_bytes(path, stamp), decoder.MAX_PHOTO_SIDE))
            kept = np.random.default_rng(len(descriptors)).permutation(len(descriptors))[:quota]
            found[-1] = descriptors[kept].astype(np.uint8)
    return found


def _sample(
    runner: Runner, files: ImageFiles, local: _Local, images: int, descriptors: int, seed: int
) -> list[np.ndarray]:
    """Up to so many SIFT descriptors from up to so many images, as an array for each image."""
    chosen = np.random.default_rng(seed).permutation(len(files))[:images]
    # In order, which files that hold many images are quickest to read in.
    tasks = split_batches(list(files[np.sort(chosen)].rows()), _IMAGES_A_TASK)
    sample = partial(_sample_block, local, descriptors // len(chosen))
    found = [image for task in runner.map("sift", sample, tasks) for image in task]
    return [own for place in chosen.argsort().argsort() if (own := found[place]) is not None]


def _words(runner: Runner, descriptors: np.ndarray, most: int, seed: int) -> np.ndarray:
    distinct = root_sift(np.unique(descriptors, axis=0))
    if (count := min(most, len(distinct) // _FEWEST_A_WORD)) < _FEWEST_A_WORD:
        return distinct[:most]
    return fit_visual_words(runner, open_source(distinct, "SIFT descriptors"), count, seed)


def _bow(runner: Runner, files: ImageFiles, seed: int) -> np.ndarray | None:
    wanted = _DESCRIPTORS_A_WORD * visual_words.BOW_WORDS
    images = _sample(
        runner, files, visual_words.dense_sift_descriptors, _IMAGES_FOR_BOW, wanted, seed
    )
    return _words(runner, np.vstack(images), visual_words.BOW_WORDS, seed) if images else None


def _grow(seed: int, descriptors: np.ndarray) -> list[tuple[np.ndarray, int]]:
    return visual_words.grow_subtree(root_sift(descriptors), seed)


def _tree(runner: Runner, files: ImageFiles, seed: int) -> np.ndarray | None:
    local, wanted = (
        visual_words.keypoint_sift_descriptors,
        _IMAGES_FOR_TREE * visual_words.MAX_WORDS_PER_IMAGE,
    )
    if not (images := _sample(runner, files, local, _IMAGES_FOR_TREE, wanted, seed)):
        return None
    descriptors = np.vstack(images)
    few = descriptors[:: len(descriptors) // _DESCRIPTORS_FOR_TRUNKS + 1]
    trunks = _words(runner, few, visual_words.TREE_ROOT_BRANCHES, seed)
    nearest = np.concatenate([nearest_words(root_sift(each), trunks)[0][:, 0] for each in images])
    shares = [descriptors[nearest == trunk] for trunk in range(len(trunks))]
    grown = runner.map("branches", partial(_grow, seed), shares, in_process=True)
    nodes = visual_words.assemble_vocabulary_tree(trunks, grown)
    visual_words.set_idf_weights(nodes, images)
    return nodes


_LEARNERS = {BOW_MEASURE: _bow, VOCABULARY_TREE_MEASURE: _tree}


def _learn(context: BuildContext, files: ImageFiles, name: str) -> StoreArray | None:
    def array(shape: Sequence[int]) -> StoreArray:
        table = schema.DICTIONARY.format(name)
        return context.draft.create_array(table, tuple(shape), "float32", _NODES_A_SHARD)

    journal = context.draft.open_journal(f"dictionary-{name}")
    if finished := journal.read_results():
        return array(finished[0])
    if (values := _LEARNERS[name](context.runner, files, context.settings.seed)) is None:
        return None
    (out := array(values.shape)).write(0, values)
    journal.write_results({0: values.shape})
    return out


def learn_dictionaries(
    context: BuildContext, files: ImageFiles, measures: Sequence[Measure]
) -> dict[str, StoreArray | None]:
    """For each measure that needs one, by name. None if the images show nothing to learn from."""
    return {m.name: _learn(context, files, m.name) for m in measures if m.name in _LEARNERS}


def write_skipped_files(context: BuildContext, snapshot: Snapshot, files: np.ndarray) -> Snapshot:
    tables = {
        name: context.write_array(name, files[:, n]) for n, name in enumerate(schema.SKIPPED_TABLES)
    }
    first = files[:_SKIPPED_IN_RECORD, [SKIPPED_ID_COLUMN, SKIPPED_REASON_COLUMN]].tolist()
    return snapshot.with_changes(tables, skipped={"count": len(files), "first": first})


def skipped_files_table(files: ImageFiles, reasons: np.ndarray) -> np.ndarray:
    """A table of those that have a reason."""
    places = np.flatnonzero(reasons != "")
    columns = (column.take(places) for column in (files.ids, files.paths, files.stamps))
    return np.stack([*columns, reasons[places]], axis=1)


def image_file_columns(files: ImageFiles, places: np.ndarray) -> dict[str, TextSpool]:
    """What the store keeps of each item's file, which has one of the `places`, or −1."""
    return {schema.IMAGE_PATHS: files.paths[places], schema.IMAGE_STAMPS: files.stamps[places]}


@dataclass(frozen=True)
class ImageReader:
    """The `Reader` of images. They are checked as they are described."""

    image_input: ImageInput

    def validate(self, runner: Runner, block: int) -> "ImageReader":
        return self

    @property
    def identity(self) -> Any:
        given, files = self.image_input, self.image_input.source
        digests = files.paths.digest, files.stamps.digest, values_digest(given.item_rows)
        return [*map(asdict, given.measures), *digests]

    def ingest(self, context: BuildContext, items: PendingItems) -> PendingItems:
        """Learn the dictionaries and describe the files. A measure that none has is left out."""
        given, files = self.image_input, self.image_input.source
        learnt = learn_dictionaries(context, files, given.measures)
        dictionaries = {name: words for name, words in learnt.items() if words is not None}
        measures = tuple(m for m in given.measures if learnt.get(m.name, m) is not None)
        if not measures:
            raise LcmdError(
                f"{files.origin}: no image that was tried can be read and has any detail"
            )
        described = describe_image_files(
            context, files, DescriberSet(measures, dictionaries), given.strict
        )
        if (described.skip_reasons != "").all():
            raise LcmdError(
                f"{files.origin}: none of its {len(files):,} images can be used "
                f"({files.ids[0]}: {described.skip_reasons[0]})"
            )
        warn_skipped_images(files, described.skip_reasons)
        prepared = [
            IngestedMeasure(measure, array, np.where(has[given.item_rows], given.item_rows, -1))
            for measure, array, has in zip(
                measures, described.arrays, described.has_measure, strict=True
            )
            if has.any()
        ]
        kept = [each.measure.name for each in prepared]
        for name in (measure.name for measure in given.measures if measure.name not in kept):
            log.warning(f"{files.origin}: {name} finds nothing in these images, so it is left out")
        usable = (given.item_rows >= 0) & (described.skip_reasons[given.item_rows] == "")
        tables = {schema.DICTIONARY.format(name): words for name, words in dictionaries.items()}
        snapshot = items.snapshot.with_changes(
            tables, image_folder=files.folder, images_since_build=0
        )
        snapshot = write_skipped_files(
            context, snapshot, skipped_files_table(files, described.skip_reasons)
        )
        columns = image_file_columns(files, np.where(usable, given.item_rows, -1))
        return replace(items, snapshot=snapshot).with_inputs(*prepared, **columns)

    def iter_query_blocks(self, snapshot: Snapshot, size: int) -> Iterator[dict[str, np.ndarray]]:
        files, item_rows = self.image_input.source, self.image_input.item_rows
        pictures = file_image_loaders(files.paths, files.stamps)
        describers = DescriberSet.from_snapshot(snapshot, self.image_input.measures)
        return describers.describe_queries(files, pictures, item_rows, size)


def _sorted(files: np.ndarray) -> np.ndarray:
    return files[np.argsort(files[:, SKIPPED_ID_COLUMN])]


def _skipped_in(snapshot: Snapshot) -> np.ndarray:
    return np.stack([snapshot[name].read() for name in schema.SKIPPED_TABLES], axis=1)


def _hashes(paths: Iterable[str], stamps: Iterable[str]) -> np.ndarray:
    """Two for each file: of its name and stamp, or 0 for no file; and of its path.

    A file that has moved with its folder is the same file; one of another name is not.
    """
    files = zip(paths, stamps, strict=True)
    both = ((hash((p.rpartition("/")[2], stamp)) * bool(stamp), hash(p)) for p, stamp in files)
    return np.fromiter(both, np.dtype((np.int64, 2)))


def _stored_hashes(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """The same for some rows of the store, or −1."""
    found, known = np.zeros((len(rows), 2), np.int64), np.flatnonzero(rows >= 0)
    for some in split_batches(known[np.argsort(rows[known])], _COMPARED_AT_ONCE):
        found[some] = _hashes(
            *(snapshot[n].take(rows[some]) for n in (schema.IMAGE_PATHS, schema.IMAGE_STAMPS))
        )
    return found


def _moved_paths(
    snapshot: Snapshot, paths: TextSpool, rows: np.ndarray, moved: np.ndarray
) -> TextSpool:
    """The store's table of paths, with new ones in the `rows` that have `moved`."""
    places = np.full(snapshot.n_rows, -1, np.int32)
    places[rows[moved]] = np.flatnonzero(moved)
    both = zip(paths[places], snapshot[schema.IMAGE_PATHS].iter_rows(), strict=True)
    return TextSpool(new or old for new, old in both)


def _places(files: ImageFiles, skipped: np.ndarray) -> np.ndarray:
    """Of each skipped file among the `files`, or −1."""
    return files.ids.build_index().find(skipped[:, SKIPPED_ID_COLUMN])


@dataclass(frozen=True)
class _StoredThenNew:
    """One measure's columns of the store's features, and below them its new rows."""

    base: Snapshot
    measure: Measure
    new: StoreArray | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.n_rows + len(self.new or ()), self.measure.width

    def take(self, rows: np.ndarray) -> np.ndarray:
        values, old = np.empty((len(rows), self.measure.width), np.float32), rows < self.base.n_rows
        values[old] = self.base.fused_metric.measure_features(
            self.measure, self.base[schema.FEATURES].take(rows[old])
        )
        if self.new:
            values[~old] = self.new.take(rows[~old] - self.base.n_rows)
        return values


@dataclass(frozen=True)
class ImageChanges(InputChanges):
    """Each offered item has an entry in `files`, which it `has` or not, and in `reasons` to skip.

    An item's image is `unread` if it has to be described, and `lost` if the store has an earlier
    one; `kept` is the row that has it as it is, or −1. `others` are the skipped files that were
    not offered and stay listed. `paths` is the store's table of them, if any file has moved.
    """

    image_input: ImageInput | None
    files: ImageFiles
    has_image: np.ndarray
    skip_reasons: np.ndarray
    needs_describing: np.ndarray
    kept_rows: np.ndarray
    loses_stored_image: np.ndarray
    other_skipped_files: np.ndarray
    updated_paths: TextSpool | None
    folder: str

    @property
    def usable_mask(self) -> np.ndarray:
        return self.has_image & (self.skip_reasons == "")

    @property
    def skipped_table(self) -> np.ndarray:
        return _sorted(
            np.vstack(
                [self.other_skipped_files, skipped_files_table(self.files, self.skip_reasons)]
            )
        )

    def _since_build(self, base: Snapshot) -> int:
        return base.record["images_since_build"] + int(
            (self.needs_describing & self.usable_mask).sum()
        )

    @property
    def identity(self) -> Any:
        columns = self.files.ids, self.files.paths, self.files.stamps
        return [*(column.digest for column in columns), values_digest(self.skip_reasons)]

    def ingest(
        self, context: BuildContext, items: PendingItems, wanted: np.ndarray
    ) -> tuple[Self, PendingItems]:
        """An item whose vectors have changed, but not its image, keeps the stored description."""
        assert self.image_input
        given, base = self.image_input, items.snapshot
        rows, reasons = self.kept_rows.copy(), self.skip_reasons.copy()
        arrays: Sequence[StoreArray | None] = [None] * len(given.measures)
        if len(unread := np.flatnonzero(self.needs_describing)):
            new = given.source[given.item_rows[unread]]
            found = describe_image_files(
                context, new, DescriberSet.from_snapshot(base, given.measures), given.strict
            )
            warn_skipped_images(new, found.skip_reasons)
            arrays, reasons[unread] = found.arrays, found.skip_reasons
            rows[unread] = np.where(
                found.skip_reasons == "", base.n_rows + np.arange(len(unread)), -1
            )
        prepared = [
            IngestedMeasure(measure, _StoredThenNew(base, measure, array), rows)
            for measure, array in zip(given.measures, arrays, strict=True)
        ]
        changes = replace(self, skip_reasons=reasons)
        places = np.where(changes.usable_mask, np.arange(len(rows)), -1)
        return changes, items.with_inputs(*prepared, **image_file_columns(self.files, places))

    def should_reread(self, base: Snapshot, items: int) -> bool:
        """Only to learn the dictionaries again, once most images are later than they are."""
        learnt = any(schema.DICTIONARY.format(measure.name) in base for measure in base.measures)
        return learnt and 2 * self._since_build(base) > items

    def has_metadata_changes(self, snapshot: Snapshot) -> bool:
        same = np.array_equal(self.skipped_table, _sorted(_skipped_in(snapshot)))
        return self.updated_paths is not None or not same

    def with_build_skips(self, built: Snapshot) -> Self:
        skipped, reasons = _skipped_in(built), np.full(len(self.files), "", object)
        places = _places(self.files, skipped)
        reasons[places[places >= 0]] = skipped[places >= 0, SKIPPED_REASON_COLUMN]
        return replace(self, skip_reasons=reasons)

    def check_mass_removal(self, snapshot: Snapshot) -> None:
        """Items that keep their vectors are not removed when a disk of images is unmounted."""
        if lost := int((self.loses_stored_image & ~self.usable_mask).sum()):
            had = sum(
                map(bool, compress(snapshot[schema.IMAGE_STAMPS].iter_rows(), snapshot.live_mask()))
            )
            if 2 * lost > had:
                raise LcmdError(
                    f"{snapshot.folder.url}: the update would remove {lost:,} of its {had:,} "
                    "images: if that is meant, use `force=True`"
                )

    def write_metadata(self, context: BuildContext, base: Snapshot) -> Snapshot:
        """With these skipped files, and with the present paths of its rows."""
        snapshot, since = (
            write_skipped_files(context, base, self.skipped_table),
            self._since_build(base),
        )
        moved = context.write_tables(
            "moved", {} if self.updated_paths is None else {schema.IMAGE_PATHS: self.updated_paths}
        )
        return snapshot.with_changes(moved, image_folder=self.folder, images_since_build=since)


def compare_images(
    snapshot: Snapshot,
    collection: Collection | None,
    old_rows: np.ndarray,
    whole: bool,
    remove: np.ndarray,
) -> ImageChanges:
    files, folder = ImageFiles.from_rows("", ()), snapshot.record["image_folder"]
    inputs = collection.inputs if collection else ()
    if images := next((each for each in inputs if isinstance(each, ImageInput)), None):
        files, folder = images.source[images.item_rows], images.source.folder if whole else folder

    now, before = _hashes(files.paths, files.stamps), _stored_hashes(snapshot, old_rows)
    has, had, same = now[:, 0] != 0, before[:, 0] != 0, now == before
    kept = had & same[:, 0]
    moved = kept & ~same[:, 1]
    paths = _moved_paths(snapshot, files.paths, old_rows, moved) if moved.any() else None

    skipped, reasons = _skipped_in(snapshot), np.full(len(files), "", object)
    offered = _places(files, skipped)
    again, items = skipped[offered >= 0], offered[offered >= 0]
    broken = (
        now[items, 0]
        == _hashes(again[:, SKIPPED_PATH_COLUMN], again[:, SKIPPED_STAMP_COLUMN])[:, 0]
    )
    passing = (
        broken
        & np.isin(again[:, SKIPPED_REASON_COLUMN], TRANSIENT_SKIP_REASONS)
        & (again[:, SKIPPED_STAMP_COLUMN] != again[:, SKIPPED_REASON_COLUMN])
    )
    broken[passing] = ~probe_readable(again[passing, SKIPPED_PATH_COLUMN])
    reasons[items[broken]] = again[broken, SKIPPED_REASON_COLUMN]
    for item in items[broken][:1] if images and images.strict else ():
        raise strict_skip_error(files.paths[item], reasons[item])
    unwanted = set(remove)
    stays = np.array(
        [not whole and item not in unwanted for item in skipped[:, SKIPPED_ID_COLUMN]], bool
    )
    unread, lost = has & ~kept & (reasons == ""), had & ~kept
    others, rows = skipped[stays & (offered < 0)], np.where(kept, old_rows, -1)
    found = images, files, has, reasons, unread, rows, lost, others, paths, folder
    return ImageChanges(unread | lost, *found)
