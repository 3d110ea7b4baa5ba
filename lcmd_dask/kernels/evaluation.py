"""Retrieval figures. As in the literature, a query counts as the first hit of its own list."""

import numpy as np

RANK_CUTOFFS = (1, 5, 10, 20, 100)
GALLERY_ITEMS_PER_CLASS = 25


def score_ranked_lists(hits: np.ndarray, class_sizes: np.ndarray) -> dict[str, np.ndarray]:
    """Each query's figures, in percent but for N-S.

    hits[i, r] says whether the item at rank r + 1 of list i has its query's class, which has
    class_sizes[i] items. Relevant items beyond the list count as never found.
    """
    top = hits.shape[1]
    with_query = np.column_stack([np.ones(len(hits), bool), hits])
    found = with_query.cumsum(axis=1)
    precisions = (with_query * found / np.arange(1, top + 2)).sum(axis=1)

    def found_within(lengths: np.ndarray) -> np.ndarray:
        return found[np.arange(len(found)), np.minimum(lengths - 1, top)]

    figures = {
        f"mAP@{top}": 100 * precisions / class_sizes,
        f"bull's eye@{top}": 100 * found_within(2 * class_sizes) / class_sizes,
        f"top-c rate@{top}": 100 * found_within(class_sizes) / class_sizes,
    }
    if top >= 3:
        figures["N-S"] = found[:, 3]
    cuts = [k for k in RANK_CUTOFFS if k <= top]
    figures.update({f"P@{k}": 100 * (found[:, k] - 1) / k for k in cuts})
    figures.update({f"Recall@{k}": 100 * (found[:, k] > 1) for k in cuts})
    return figures


def score_query_lists(
    hits: np.ndarray, ignored: np.ndarray, relevant: np.ndarray, first_hit: str = "Recall"
) -> dict[str, np.ndarray]:
    """The same for queries that are not their own hits, each with so many `relevant` items.

    `ignored` entries are taken out of a list first. Re-identification calls Recall@k the CMC.
    """
    top, hits = hits.shape[1], hits & ~ignored
    lists, places = hits.nonzero()
    ranks = (~ignored).cumsum(axis=1, dtype=np.int32)[lists, places]
    found = hits.cumsum(axis=1, dtype=np.int32)[lists, places]
    just_before = np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1)

    def summed(values: np.ndarray) -> np.ndarray:
        return 100 * np.bincount(lists, values, len(hits))

    cuts = [k for k in RANK_CUTOFFS if k <= top]
    # The mP@k of revisited Oxford and Paris cuts k at the rank of the last relevant item.
    last = np.bincount(lists, ranks * (found == relevant[lists]), len(hits))
    last = np.where(last > 0, last, np.inf)
    oxford_cuts = cuts if first_hit == "Recall" else []
    return {
        f"mAP@{top}": summed(found / ranks) / relevant,
        f"trapezoid mAP@{top}": summed(found / ranks + just_before) / 2 / relevant,
        f"MRR@{top}": summed((found == 1) / ranks),
        **{f"P@{k}": summed(ranks <= k) / k for k in cuts},
        **{f"mP@{k}": summed(ranks <= k) / np.minimum(last, k) for k in oxford_cuts},
        **{f"{first_hit}@{k}": summed((found == 1) & (ranks <= k)) for k in cuts},
    }


def count_occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How often each of the values occurs."""
    among = np.sort(among)
    return np.searchsorted(among, values, side="right") - np.searchsorted(among, values)


def select_gallery_items(classes: np.ndarray, input_rows: np.ndarray) -> np.ndarray:
    """Marks the first items of each class, in input order. Class −1 is unlabelled."""
    order = np.lexsort([input_rows, classes])
    places = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    chosen = np.empty(len(order), bool)
    chosen[order] = places < GALLERY_ITEMS_PER_CLASS
    return chosen & (classes >= 0)


def nearest_gallery_hits(hits: np.ndarray, in_gallery: np.ndarray) -> np.ndarray:
    """100 where a list's best gallery item is a hit; 0 where it is not, or there is none."""
    return 100 * (hits & in_gallery)[np.arange(len(hits)), in_gallery.argmax(axis=1)]


def score_lists_with_gallery(
    hits: np.ndarray, class_sizes: np.ndarray, own: np.ndarray, listed: np.ndarray
) -> dict[str, np.ndarray]:
    """`score_ranked_lists`, and for the queries outside the gallery whether their best in it is a hit.

    `own` and `listed` mark the queries and the entries that are in the gallery.
    """
    nearest = nearest_gallery_hits(hits, listed)
    return score_ranked_lists(hits, class_sizes) | {f"1-NN@{hits.shape[1]}": nearest[~own]}
