"""The `auto` preset: many small partitions, merged by cutting a sample's neighbour graph."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from lcmd_dask.clustering.params import ClusterParams
from lcmd_dask.compute.runner import Runner
from lcmd_dask.elsc.medoids import fit_ensemble
from lcmd_dask.elsc.model import Fit, GraphRule, Layout, Model
from lcmd_dask.elsc.vectors import Vectors
from lcmd_dask.errors import LcmdError
from lcmd_dask.kernels.clustering.counting import suggest
from lcmd_dask.kernels.clustering.graphs import list_graph, neighbour_graph
from lcmd_dask.kernels.clustering.hashing import (
    Buckets,
    Ensemble,
    Projector,
    orthogonal_directions,
    pieces,
    principal_axes,
)
from lcmd_dask.kernels.clustering.nearest import Anchors, neighbours
from lcmd_dask.kernels.clustering.paris import Hierarchy, by_size
from lcmd_dask.kernels.clustering.refining import refine
from lcmd_dask.kernels.clustering.sampling import Sample
from lcmd_dask.kernels.clustering.scores import matching_numbers
from lcmd_dask.kernels.kmeans import group_sums
from lcmd_dask.spans import spans

log = logging.getLogger(__name__)

MOST_CLUSTERS = 10_000
_PROJECTIONS = 256
_BUCKETS = 64
_GROUPS = 4
# Enough to place a medoid well within one bucket.
_ROWS_COUNTED = 16_384
_DIMENSIONS = 64
_NEIGHBOURS = 10
_QUERIES_A_TASK = 512
# A grown model keeps its clusters unless a new cut is this much lower than theirs.
_MUCH_BETTER = 0.5


def _sample_size(rows: int, clusters: int) -> int:
    return max(min(max(rows // 16, 4096), 16_384), min(32 * clusters, 65_536))


def _lists(runner: Runner, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    search = partial(neighbours, points, min(_NEIGHBOURS, len(points) - 1))
    parts = runner.map("link", search, spans(len(points), _QUERIES_A_TASK), here=True)
    targets, distances = map(np.concatenate, zip(*parts, strict=True))
    return targets, distances


def _bridge(runner: Runner, points: np.ndarray, components: np.ndarray) -> csr_array:
    """Link the graph's components so that those with the nearest centres merge first."""
    sizes = np.bincount(components)
    centres = group_sums(points, components, len(sizes)) / sizes[:, None]
    targets, distances = _lists(runner, centres.astype(np.float32))
    weights = sizes[:, None] * sizes[targets] / (distances + 1e-30)
    links = list_graph(targets, weights)
    return links.maximum(links.T)


def fit_projector(rows: np.ndarray, widths: tuple[int, ...], rng: np.random.Generator) -> Projector:
    return Projector.fit(rows, widths, orthogonal_directions(sum(widths), _PROJECTIONS, rng))


def sample_ensemble(projected: np.ndarray, rng: np.random.Generator) -> Ensemble:
    return Ensemble.fit(Buckets.fit(projected, _BUCKETS, rng), projected, _GROUPS)


def embed(ensemble: Ensemble, projected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The principal axes of a sample's places in the partitions, and the sample on them."""
    places = ensemble.places(projected)
    axes = principal_axes(places, _DIMENSIONS)
    return axes, places @ axes


def _consensus(
    runner: Runner, ensemble: Ensemble, projected: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Hierarchy]:
    """The embedding's axes, the sample in that embedding, and the hierarchy of its graph."""
    axes, points = embed(ensemble, projected)
    graph = neighbour_graph(*_lists(runner, points))
    return axes, points, Hierarchy.of(graph, partial(_bridge, runner, points))


def check(vectors: Vectors, params: ClusterParams) -> None:
    if (clusters := params.clusters) and clusters > MOST_CLUSTERS:
        raise LcmdError(f"--clusters {clusters}: ELSC makes at most {MOST_CLUSTERS:,} clusters")


def fit(runner: Runner, vectors: Vectors, params: ClusterParams) -> Fit:
    """Steps 2 and 3 with 256 projections of 4 groups, then 4 and 1 on a sample's graph.

    Holds a sample of shape (m, 256), with m at most 65,536, and returns labels of shape (n,).
    """
    clusters, seed = params.clusters, params.seed
    size = _sample_size(len(vectors), clusters or 1)
    sample = vectors.distinct_sample(runner, size, seed, clusters or 1)
    rng = np.random.default_rng(seed)
    projector = fit_projector(sample.rows, vectors.widths, rng)
    sample = replace(sample, rows=projector.project(sample.rows))
    buckets = Buckets.fit(sample.rows, _BUCKETS, rng)
    ensemble = fit_ensemble(
        runner, vectors, projector, buckets, _GROUPS, _ROWS_COUNTED / len(vectors)
    )
    axes, points, hierarchy = _consensus(runner, ensemble, sample.rows)
    choices = None
    if clusters is None:
        vote = suggest(hierarchy, seed, partial(np.take, sample.rows, axis=0))
        clusters, choices = vote.count, vote.choices
    rule = GraphRule(axes, Anchors.of(points, by_size(hierarchy.cut(clusters)[0])))
    model = Model(
        Layout.of(vectors), seed, len(vectors), clusters, projector, ensemble, rule, sample
    )
    return Fit(model, model.assign(runner, vectors), choices)


def _renumbered(model: Model, ensemble: Ensemble, rule: GraphRule) -> GraphRule:
    """Give each cluster the number that most of the model's earlier items keep by it."""
    before = model.rule.assign(model.ensemble, pieces(model.sample.rows))
    after = rule.assign(ensemble, pieces(model.sample.rows))
    numbers = matching_numbers(after, before, model.clusters)
    log.warning(
        "the new batch changed the clusters' shapes: %.0f%% of the earlier items keep their number",
        100 * (numbers[after] == before).mean(),
    )
    labels = numbers[rule.anchors.labels].astype(np.int32)
    return replace(rule, anchors=replace(rule.anchors, labels=labels))


def grow(runner: Runner, model: Model, vectors: Vectors) -> Model:
    """The model refitted on a sample of all it has seen and of a new batch."""
    rows = model.rows + len(vectors)
    size = _sample_size(rows, model.clusters)
    batch = vectors.sample(runner, size, model.seed)
    batch = replace(batch, rows=model.projector.project(batch.rows))
    sample = Sample.merged([model.sample, batch], size)
    earlier = model.rule.assign(model.ensemble, pieces(sample.rows))
    # The first batch may have covered a corner of the data, so the buckets are laid anew.
    ensemble = sample_ensemble(sample.rows, np.random.default_rng(model.seed))
    axes, points, hierarchy = _consensus(runner, ensemble, sample.rows)
    labels, cut = hierarchy.cut(model.clusters)
    kept, kept_cut = earlier, np.inf
    if len(np.unique(earlier)) == model.clusters:
        kept, kept_cut = refine(hierarchy.graph, earlier)
    if cut < _MUCH_BETTER * kept_cut - 1e-6:
        rule = _renumbered(model, ensemble, GraphRule(axes, Anchors.of(points, labels)))
    else:
        rule = GraphRule(axes, Anchors.of(points, kept))
    return replace(model, rows=rows, ensemble=ensemble, rule=rule, sample=sample)
