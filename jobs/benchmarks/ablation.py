"""Index the real sets with one part of the `auto` preset switched off at a time."""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
from datasets import SETS
from quality_sets import (
    Figures,
    Labelled,
    figures,
    other_sets,
    pair,
    print_header,
    print_row,
    real,
    whole_fashion,
)

from lcmd_dask.kernels.spmm import Sparse, multiply, unit_panel

# Some parts matter only on kinds of data that the real sets lack.
HARD_SETS = ("200-d blobs with hubs", "digits with near copies")


@dataclass(frozen=True)
class Variant:
    """Options of `index`, and names in the package with what stands in for them."""

    options: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)

    def figures(self, data: Labelled, **options: Any) -> Figures:
        # Without a Dask client the tasks run in this process, so they see the patches.
        with ExitStack() as stack:
            for name, stand_in in self.patches.items():
                stack.enter_context(patch(f"lcmd_dask.{name}", stand_in))
            return figures(data, **self.options, **options)


def plain_walks(square: Sparse, places: np.ndarray, steps: int) -> np.ndarray:
    total = start = unit_panel(len(square.starts) - 1, places)
    for _ in range(steps):
        total = multiply(square, total)
        total += start
    return total


def unit_length(masses: np.ndarray) -> np.ndarray:
    return masses / np.linalg.norm(masses, axis=1, keepdims=True)


def patched(name: str, stand_in: Any) -> Variant:
    return Variant(patches={name: stand_in})


VARIANTS = {
    "nothing": Variant(),
    "learnt weights": patched(
        "neighbours.fusion.learn_weights", lambda each, _: np.ones(len(each))
    ),
    "SAN (20 neighbours for all)": Variant({"neighbours": 20}),
    "the margin on SAN's sizes": patched("lcmd.walk_graph._SIZE_MARGIN", 0),
    "the rule for near copies": patched("kernels.walks._COPY_RATIO", 0),
    "weaker one-way edges": patched("kernels.walks._ONE_WAY_SHARE", 1),
    "momentum": patched("kernels.walks.summed_walks", plain_walks),
    "division by √degree": patched("kernels.walks._DEGREE_FLOOR", np.float32(1e6)),
    "the short cut (512 entries)": patched("lcmd.auto.WALK_ENTRIES", 512),
    "the square root": patched("kernels.walks.unit_roots", unit_length),
    "the boost": patched("lcmd.walks.closeness_boosts", np.ones_like),
    "nothing, and with --reverse": Variant({"reverse": True}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--fashion", action="store_true", help="add P@1 on all of Fashion")
    arguments = parser.parse_args()
    large = {"Fashion P@1": whole_fashion()} if arguments.fashion else {}
    hard = {name: data for name, data in other_sets() if name in HARD_SETS}
    print_header("Without", *arguments.sets, "mean", "mean P@1", *hard, *large)
    for name in arguments.only:
        found = [VARIANTS[name].figures(real(each)) for each in arguments.sets]
        mean = {key: np.mean([each[key] for each in found]) for key in ("mAP", "P@5", "P@1")}
        print_row(
            name,
            *(f"{each['mAP']:.1f}" for each in found),
            pair(mean),
            f"{mean['P@1']:.1f}",
            *(f"{VARIANTS[name].figures(data)['mAP']:.1f}" for data in hard.values()),
            *(f"{VARIANTS[name].figures(data, top=100)['P@1']:.2f}" for data in large.values()),
        )


if __name__ == "__main__":
    main()
