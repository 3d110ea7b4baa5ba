"""Check that `auto` is never much worse than the cosine on awkward forms of the embedding sets.

    python jobs/benchmarks/awkward.py [--cases CASE...] [--sets NAME...] [--max-items N]

A set is a folder in $LCMD_DATA/embeddings, with vectors.npy and labels.csv. The script exits with 1
if, in any case, the mean P@1 or Recall@10 over the sets is more than 2.5 points below the cosine's.
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import labelled_set
from embedding_sets import LABELLED, Embeddings, store_of
from embeddings import DRAWS
from quality import Check
from quality_sets import Figures, print_header, print_row
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from lcmd_dask import LcmdError

FIGURES = ("P@1", "Recall@10")
MAX_LOSS = 2.5


@dataclass(frozen=True)
class Trial:
    """The inputs of one store, and the unit vectors whose cosine it is compared with.

    If there are `queries`, they are the first rows of `data`, and the store holds the other rows.
    A `metric` of None is the package's default.
    """

    data: Embeddings
    inputs: Any
    metric: str | dict[str, str] | None
    queries: np.ndarray | None = None

    def figures(self) -> Figures | None:
        """Return the figures of the store's lists, or None if it refuses the queries."""
        with store_of(self.inputs, metric=self.metric) as index:
            if self.queries is None:
                return self.data.figures(index.ranks()[0])
            try:
                matches = index.query(self.queries)
            except LcmdError:
                return None
        return self.data.figures(matches.items.astype(int) + len(self.queries))


# A case makes trials from a set's raw rows and labels.
Case = Callable[[np.ndarray, np.ndarray, np.random.Generator], Iterator[Trial]]


def clumps(raw: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Trial]:
    """A second measure puts the items in 30 tight clumps, which are unrelated to their classes."""
    data = Embeddings.labelled(normalize(raw), labels)
    centres = rng.normal(0, 5, (30, 3))
    places = rng.choice(centres, len(raw)) + rng.normal(0, 0.3, (len(raw), 3))
    yield Trial(data, {"vectors": data.vectors, "places": places}, {"vectors": "cosine"})


def unit_queries(raw: np.ndarray, labels: np.ndarray, _: np.random.Generator) -> Iterator[Trial]:
    """The store holds the raw rows, and the queries have unit length."""
    data = Embeddings.labelled(normalize(raw), labels).first_tenth()
    count = len(data.relevant)
    yield Trial(data, raw[count:], None, data.vectors[:count])


def lengths(raw: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Trial]:
    """The rows' lengths are log-normal, with σ = 0.5."""
    data = Embeddings.labelled(normalize(raw), labels)
    yield Trial(data, data.vectors * rng.lognormal(0, 0.5, (len(raw), 1)), None)


def shifted(raw: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Trial]:
    """One offset of length 1.5 moves all the queries, as if they came from another domain."""
    data = Embeddings.labelled(normalize(raw), labels).first_tenth()
    queries, gallery = np.split(data.vectors, [len(data.relevant)])
    offset = 1.5 * normalize(rng.standard_normal((1, raw.shape[1]), np.float32))
    queries = normalize(queries + offset)
    yield Trial(replace(data, vectors=np.vstack([queries, gallery])), gallery, "cosine", queries)


def noise(raw: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Trial]:
    """There are only 150 items, and the first of two measures is noise."""
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    # 15 classes of 10, or larger classes if the set has too few.
    class_size = max(10, -(-150 // len(classes)))
    for _ in range(DRAWS):
        chosen = [rng.permutation(classes[c])[:class_size] for c in rng.permutation(len(classes))]
        rows = rng.permutation(np.concatenate(chosen)[:150])
        data = Embeddings.labelled(normalize(raw[rows]), labels[rows])
        inputs = {"noise": rng.normal(size=(len(rows), 8)), "vectors": data.vectors}
        yield Trial(data, inputs, {"vectors": "cosine"})


def imputed(raw: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Trial]:
    """A fifth of the stored rows are replaced by the mean, and are hits for no query."""
    data = Embeddings.labelled(normalize(raw), labels).first_tenth()
    count = len(data.relevant)
    rows = count + rng.choice(len(raw) - count, (len(raw) - count) // 5, replace=False)
    vectors = data.vectors.copy()
    vectors[rows] = vectors[count:].mean(axis=0)
    relevant = data.relevant.copy()
    relevant[:, rows] = False
    data = replace(data, vectors=normalize(vectors), relevant=relevant)
    yield Trial(data, vectors[count:], None, vectors[:count])


def quantised(raw: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Trial]:
    """The rows are rotated, product-quantised to 8 bytes, decoded and rotated back."""
    rotation, _ = np.linalg.qr(rng.standard_normal((raw.shape[1],) * 2, np.float32))
    means = KMeans(min(256, len(raw)), init="random", n_init=1, max_iter=25, random_state=0)
    decoded = []
    for columns in np.array_split(normalize(raw) @ rotation, 8, axis=1):
        means.fit(columns)
        decoded.append(means.cluster_centers_[means.labels_])
    data = Embeddings.labelled(normalize(np.hstack(decoded) @ rotation.T), labels)
    yield Trial(data, data.vectors, "cosine")


CASES: dict[str, Case] = {
    case.__name__: case
    for case in (clumps, unit_queries, lengths, shifted, noise, imputed, quantised)
}
# A store cannot always tell how such queries should be scaled, so a refusal is a right answer.
MAY_REFUSE = (unit_queries,)


def load(name: str, max_items: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a set's raw rows and labels. They are shuffled, as the first become the queries."""
    measures, _, labels = labelled_set(f"embeddings/{name}")
    rows = np.random.default_rng(0).permutation(len(labels))[:max_items]
    return measures["vectors"][rows].astype(np.float32), labels[rows]


def mean_figures(results: list[Figures]) -> Figures:
    return {figure: float(np.mean([each[figure] for each in results])) for figure in FIGURES}


def cells(cosine: Figures, ours: Figures | None) -> Iterator[str]:
    for figure in FIGURES:
        yield f"{cosine[figure]:.1f}"
        yield "refused" if ours is None else f"{ours[figure]:.1f}"


def check_case(case: Case, sets: list[str], max_items: int | None) -> bool:
    """Print a case's rows, and return whether it holds. Refused sets are left out of the means."""
    cosines, answers = [], []
    for name in sets:
        trials = list(case(*load(name, max_items), np.random.default_rng(1)))
        cosine = mean_figures([trial.data.figures() for trial in trials])
        results = [trial.figures() for trial in trials]
        if None in results:
            print_row(
                case.__name__, name, *cells(cosine, None), "" if case in MAY_REFUSE else "FAILS"
            )
            continue
        cosines.append(cosine)
        answers.append(mean_figures(results))
        print_row(case.__name__, name, *cells(cosine, answers[-1]), "")

    holds = len(answers) == len(sets) or case in MAY_REFUSE
    if answers:
        cosine, ours = mean_figures(cosines), mean_figures(answers)
        checks = [Check(key, ours[key], must=cosine[key] - MAX_LOSS) for key in FIGURES]
        holds = holds and all(check.verdict == "holds" for check in checks)
        label = f"mean of {len(answers)}"
        print_row(case.__name__, label, *cells(cosine, ours), "holds" if holds else "FAILS")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sets", nargs="+", metavar="NAME", default=LABELLED)
    parser.add_argument("--max-items", type=int, help="use a random sample of each larger set")
    arguments = parser.parse_args()
    # The cases are meant to draw warnings, which would break up the table.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", ConvergenceWarning)

    columns = [f"{figure}, {side}" for figure in FIGURES for side in ("cosine", "auto")]
    print_header("Case", "Set", *columns, "Verdict")
    failed = [
        name
        for name in arguments.cases
        if not check_case(CASES[name], arguments.sets, arguments.max_items)
    ]
    if failed:
        raise SystemExit(f"these cases fail: {', '.join(failed)}")


if __name__ == "__main__":
    main()
