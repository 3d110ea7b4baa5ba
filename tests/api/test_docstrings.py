"""Every public docstring describes all its parameters, and its examples run."""

import doctest
import inspect
import re
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

import lcmd_dask

SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)


def public_members(cls):
    """Yield the names of the methods and properties that a class does not get from a library."""
    for base in cls.__mro__:
        if base.__module__.startswith("lcmd_dask"):
            for name, member in vars(base).items():
                if not name.startswith("_") and hasattr(member, "__get__"):
                    yield name


def public_objects():
    """Return each public function, class, method and property, by its dotted name."""
    objects = {}
    for name in lcmd_dask.__all__:
        value = objects[name] = getattr(lcmd_dask, name)
        if inspect.isclass(value):
            objects |= {
                f"{name}.{member}": getattr(value, member) for member in public_members(value)
            }
    return objects


OBJECTS = public_objects()
WITH_EXAMPLES = [name for name, value in OBJECTS.items() if ">>>" in (value.__doc__ or "")]


def sections_of(value):
    """Return the text of each section of a NumPy-style docstring, by its heading."""
    _summary, *parts = SECTION.split(inspect.getdoc(value))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def described_names(section):
    """Return the names of a section's entries: "a, b : type" above an indented description."""
    entries = re.findall(r"^(\S[^:\n]*).*\n +\S", section, re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


def parameter_names(value):
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error or isinstance(value, property | cached_property):
        return set()
    parameters = inspect.signature(value).parameters
    return {name for name in parameters if name != "self" and not name.startswith("_")}


@pytest.mark.parametrize("name", OBJECTS)
def test_every_parameter_is_described(name):
    value = OBJECTS[name]
    assert value.__doc__
    sections = sections_of(value)
    parameters = described_names(sections.get("Parameters", ""))
    # The fields of a result class are described as its attributes.
    attributes = described_names(sections.get("Attributes", ""))
    assert parameter_names(value) - attributes == parameters - attributes


@pytest.mark.parametrize("name", lcmd_dask.__all__)
def test_every_function_has_a_result_and_an_example(name):
    if inspect.isfunction(OBJECTS[name]):
        assert {"Returns", "Examples"} <= sections_of(OBJECTS[name]).keys()


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The package's docstring says that the examples assume these two imports.
    names = {"np": np, "lcmd_dask": lcmd_dask}
    examples = doctest.DocTestParser().get_doctest(OBJECTS[name].__doc__, names, name, None, None)
    report = []
    results = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert results.attempted and not results.failed, "".join(report)


def test_an_index_has_only_the_members_that_the_manual_lists(build):
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    table = manual.partition("\n## `Index`")[2].partition("\n## ")[0]
    members = [name for name in dir(build(np.eye(8, 10))) if not name.startswith("_")]
    assert [name for name in members if not re.search(rf"`{name}[(`]", table)] == []
