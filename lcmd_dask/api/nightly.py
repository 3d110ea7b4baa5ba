"""`run`: bring a store up to date as a job file says, and write what it asks for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import dask

from lcmd_dask.api.arguments import validate_arguments
from lcmd_dask.api.index import Index
from lcmd_dask.api.indexing import check_weights, make_checked_plan
from lcmd_dask.api.maintenance import prune
from lcmd_dask.clustering.incremental import ClusterUpdater
from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder, Location
from lcmd_dask.io.column_mapping import ColumnMismatchError, ReadOptions
from lcmd_dask.io.files import outdated_stamps
from lcmd_dask.pipeline.build import build_generation, publish_snapshot
from lcmd_dask.pipeline.collection import (
    Collection,
    ReadHistory,
    combine_id_arguments,
    open_collection,
)
from lcmd_dask.pipeline.diff import check_update_size, respell_ids_as_stored
from lcmd_dask.pipeline.item_attributes import attach_attributes, stored_attribute_types
from lcmd_dask.pipeline.job import (
    JobSummary,
    find_rebuild_reason,
    record_job_run,
    save_summary_on_exit,
)
from lcmd_dask.pipeline.job_file import ClusteringSection, Job, JobFile
from lcmd_dask.pipeline.store_inputs import apply_stored_measures, load_read_history
from lcmd_dask.pipeline.update import StoreUpdater
from lcmd_dask.runtime.cluster_checks import WORKER_WAIT_CONFIG_KEY
from lcmd_dask.runtime.slurm import start_slurm_cluster
from lcmd_dask.runtime.workers import ClientLike, Resources, WorkerPool
from lcmd_dask.settings import ClusterParams, Settings
from lcmd_dask.store import Snapshot
from lcmd_dask.store.clusters import without_clusters
from lcmd_dask.store.generations import newest_generation_number, require_writable_store
from lcmd_dask.store.transaction import detect_concurrent_prune

log = logging.getLogger(__name__)


@contextmanager
def _job_workers(job: Job) -> Iterator[WorkerPool]:
    """One cluster for all the steps of the job."""
    cluster, report = job.cluster, job.outputs.performance_report
    with ExitStack() as stack:
        if cluster.wait:
            stack.enter_context(dask.config.set({WORKER_WAIT_CONFIG_KEY: cluster.wait}))
        client: ClientLike = cluster.scheduler
        if cluster.slurm:
            client = stack.enter_context(
                start_slurm_cluster(**cluster.slurm.model_dump(), dashboard=cluster.dashboard)
            )
        where = Resources(client, cluster.workers, cluster.memory_limit, report, cluster.dashboard)
        yield stack.enter_context(where.connect())


@dataclass(frozen=True)
class _Start:
    """The store and the inputs as a run finds them. With a `reason`, an update will not do."""

    folder: Folder
    last: Snapshot | None
    collection: Collection
    settings: Settings
    reason: str | None

    @classmethod
    def of(cls, job: Job, force: bool) -> "_Start":
        require_writable_store(folder := Folder.at(job.store))
        last = Snapshot.open(folder) if newest_generation_number(folder) else None
        measures, ids, reason = job.measures, combine_id_arguments(job.ids, job.id_column), None
        options = ReadOptions(attributes=job.attributes, first_row=measures.first_row)
        opening = partial(
            open_collection,
            job.inputs,
            measures.metric,
            ids,
            measures.images or None,
            measures.strict,
            options,
        )
        earlier = load_read_history(last) if last else ReadHistory()
        try:
            collection = opening(earlier)
        except ColumnMismatchError:
            collection = opening(replace(earlier, mappings={}))
            reason = "the columns differ from the store's"
        # Weights may name image measures that the store has and this host would not choose.
        settings = Settings(
            weights=measures.weights or {}, **job.settings.model_dump(exclude_none=True)
        )
        reason = reason or (find_rebuild_reason(job, collection, settings, last) if last else None)
        types = stored_attribute_types(last, whole_collection=True) if last and not reason else {}
        collection = attach_attributes(collection, dict.fromkeys(job.attributes), ids, types)
        if reason or not last:
            check_weights(collection, settings.weights)
        if last and reason and not force and 2 * collection.count < last.n_items:
            raise LcmdError(
                f"{collection.origin}: has {collection.count:,} items and the store has "
                f"{last.record['items']:,}; to drop more than half, use `force=True`"
            )
        return cls(folder, last, collection, settings, reason)

    @property
    def generation(self) -> int:
        return self.last.number if self.last else 0

    def still_holds(self) -> bool:
        stamps = [stamp for each in self.collection.array_inputs for stamp in each.source.stamps]
        return newest_generation_number(self.folder) == self.generation and not outdated_stamps(
            stamps
        )


def _clustering(job: Job) -> ClusterParams | None:
    if not (job.clustering or job.outputs.clusters):
        return None
    asked = job.clustering or ClusteringSection()
    return ClusterParams(**asked.model_dump(), seed=job.settings.seed or 0)


def _publish(
    start: _Start, keeper: ClusterUpdater, force: bool, patch: bool, summary: JobSummary
) -> Index:
    """The run's one generation, which has the index and its clusters; or else the last one."""
    runner, last, folder = keeper.runner, start.last, start.folder
    if last and not start.reason:
        collection = respell_ids_as_stored(apply_stored_measures(start.collection, last), last)
        check_update_size(last, collection, runner.capacity)
        number = StoreUpdater(runner, last, collection, force, keeper, patch).run(
            whole_collection=True
        )
    else:
        if start.reason:
            log.info(f"rebuilding, because {start.reason}")
        make_checked_plan(start.collection, folder, start.settings, runner.capacity)
        with build_generation(
            runner, start.collection, folder, start.settings, start.generation
        ) as built:
            number = publish_snapshot(runner, built[0], keeper.attach_clusters(*built))
    current = Index(folder.url, generation=number)
    if not last or start.reason:
        summary.action, summary.reason = "rebuilt" if last else "built", start.reason
    elif without_clusters(current._snapshot).tables == without_clusters(last).tables:
        summary.action, summary.added, summary.changed, summary.removed = "unchanged", 0, 0, 0
    else:
        summary.record_change(current.info()["change"])
    summary.record_index(current.info())
    return current


def _make_outputs(job: Job, current: Index, keeper: ClusterUpdater, summary: JobSummary) -> None:
    writers: dict[str, Callable[[str], None]] = {}
    if keeper.requested_params and not keeper.error and (found := current.clusters()):
        writers["clusters"], summary.clusters = found.export, found.count
    if job.labels:
        summary.evaluation = current.evaluate(job.labels)
    writers["export"] = current.export
    client = keeper.runner.client
    writers["report"] = lambda file: current.report(file, labels=job.labels, client=client)
    for key, write in writers.items():
        if file := getattr(job.outputs, key):
            write(file)
            summary.outputs[key] = file


def _carry_out(job: Job, force: bool, summary: JobSummary) -> None:
    summary.store = Folder.at(job.store).url
    # All that can be refused is, before a cluster is asked for.
    start = _Start.of(job, force)
    with _job_workers(job) as available:
        runner = available.start(reads=start.collection.read_locations, writes=start.folder)
        # The wait for a cluster can take hours.
        start = start if start.still_holds() else _Start.of(job, force)
        keeper = ClusterUpdater(runner, start.last, _clustering(job))
        current = _publish(start, keeper, force, job.patch, summary)
        with detect_concurrent_prune(current._snapshot):
            _make_outputs(job, current, keeper, summary)
    if keeper.error:
        raise keeper.error
    if job.retention:
        summary.pruned = prune(job.store, **job.retention.model_dump())["removed"]


def run_job(summary: JobSummary, job: Location, force: bool) -> None:
    """`run`, for a caller that wants the summary however the job ends."""
    with ExitStack() as at_the_end, record_job_run(summary):
        file = JobFile.read(job)
        at_the_end.enter_context(save_summary_on_exit(summary, file.summary_path()))
        checked = file.validate()
        # A run that is killed outright leaves this.
        summary.save(checked.outputs.summary)
        _carry_out(checked, force, summary)


@validate_arguments
def run(job: Location, *, force: bool = False) -> dict[str, Any]:
    """Carry out a job file, as `lcmd run` does, and return the summary.

    The store is built, updated or rebuilt as needed. A failure raises `LcmdError`, after the
    summary has been written to the job's `outputs.summary`. `force` allows more than half of the
    store's items to go.
    """
    summary = JobSummary(str(job))
    run_job(summary, job, force)
    return asdict(summary)
