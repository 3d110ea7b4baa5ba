"""Refuse options of the wrong type as they enter the public functions.

An option has the same name and the same types in every function. Data, such as inputs, ids and
labels, are checked by their readers in `io`, and numbers where their limits are known.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from numbers import Real
from os import PathLike
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lcmd_dask.errors import LcmdError

P = ParamSpec("P")
T = TypeVar("T")


def _of(*types: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


def _is_metric(value: Any) -> bool:
    names = value.values() if isinstance(value, Mapping) else [value]
    return all(isinstance(name, str | None) for name in names)


def _is_names(value: Any) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return value is False or all(isinstance(name, str) for name in names)


def _is_weights(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    weights = value.values() if isinstance(value, Mapping) else value if is_sequence else [None]
    return all(isinstance(weight, Real) for weight in weights)


def _is_client(value: Any) -> bool:
    return isinstance(value, str) or hasattr(type(value), "scheduler_info")


_PATHS = "store out file folder job model performance_report"
_FLAGS = "strict force patch reverse details skip_unknown unfinished"
_WORDS = "preset mode method consensus id_column name"
_NUMBERS = "to nearest words threshold alpha keep_days"
# What to give, and the test of it, by the option's name. None always passes.
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_PATHS.split(), ("a path or a URL", _of(str, PathLike))),
    **dict.fromkeys(_FLAGS.split(), ("True or False", _of(int, np.bool_))),
    **dict.fromkeys(_WORDS.split(), ("a name", _of(str))),
    **dict.fromkeys(_NUMBERS.split(), ("a number", _of(Real))),
    "metric": ("the name of a metric; a matrix of your own is an input, not a metric", _is_metric),
    "measures": ("the names of measures, such as colour", _is_names),
    "weights": ("a list of numbers, or a mapping from names to numbers", _is_weights),
    "client": ("a Dask client or a scheduler's address", _is_client),
    "memory_limit": ("a size such as 4GiB", _of(str, int, float, np.integer)),
}


def check_argument(name: str, value: Any) -> None:
    if value is not None and name in _RULES:
        expected, is_valid = _RULES[name]
        if not is_valid(value):
            raise LcmdError(f"{name}: was given a {type(value).__name__}: give {expected}")


def validate_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public function refuse arguments of the wrong type with an `LcmdError`."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            check_argument(name, value)
        return function(*args, **kwargs)

    return call
