"""Cached machine code is discarded when, and only when, its source may have changed."""

import ast
import shutil
from functools import cache
from importlib import import_module
from inspect import ismodule

import pytest

from lcmd_dask.kernels import jit

PACKAGE = jit._PACKAGE


@cache
def top_level_names(file):
    """Return a module's definitions and its imports from the package, both by name."""
    definitions, imports = {}, {}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                definitions |= dict.fromkeys(names_in(target), node)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("lcmd_dask"):
            for alias in node.names:
                imports[alias.asname or alias.name] = (node.module, alias.name)
    return definitions, imports


def names_in(node):
    """Yield the names in a piece of code, except those in its type annotations."""
    if isinstance(node, ast.Name):
        yield node.id
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from names_in(child)


def definitions_used(file, name):
    """Return the (file, name) of every top-level definition that one depends on, at any depth."""
    used, pending = set(), [(file, name)]
    while pending:
        file, name = pending.pop()
        definitions, imports = top_level_names(file)
        if (file, name) in used or name not in definitions | imports:
            continue
        used.add((file, name))
        if name in definitions:
            pending += [(file, inner) for inner in names_in(definitions[name])]
            continue
        module, original = import_module(imports[name][0]), imports[name][1]
        value = getattr(module, original)
        if ismodule(value):
            used.add((PACKAGE / value.__file__, "the module"))
        else:
            pending.append((PACKAGE / module.__file__, original))
    return used


def uncovered_definitions(file):
    """Return what the kernels of a file compile in from files that its digest leaves out."""
    covered = jit.kernel_dependencies(file)
    return {
        (name, used_file.name, used_name)
        for name, node in top_level_names(file)[0].items()
        if {"kernel", "intrinsic", "enable_disk_cache"} & set(names_in(node))
        for used_file, used_name in definitions_used(file, name)
        if used_file not in covered
    }


def test_kernels_compile_in_nothing_that_their_digest_leaves_out():
    files = [file for file in PACKAGE.rglob("*.py") if jit._kernel_source(file)]
    assert len(files) > 20
    assert not set().union(*map(uncovered_definitions, files))


def test_a_constant_from_a_file_without_kernels_would_be_noticed(tmp_path):
    file = tmp_path / "careless.py"
    file.write_text(
        "from lcmd_dask.kernels.jit import kernel\n"
        "from lcmd_dask.measures.fusion import MAX_UNSKETCHED_WIDTH\n"
        "HALF = MAX_UNSKETCHED_WIDTH // 2\n"
        "@kernel\n"
        "def half(): return HALF\n"
    )
    assert uncovered_definitions(file) == {("half", "fusion.py", "MAX_UNSKETCHED_WIDTH")}


@pytest.mark.parametrize(
    ("edited", "recompiles"),
    [
        ("neighbours/ivf.py", True),
        ("kernels/distances.py", True),
        # Imported only through distances.py.
        ("kernels/vector_metrics.py", True),
        # A kernel file that is not imported.
        ("kernels/sparse.py", False),
        # Files without kernels, one of them imported.
        ("pipeline/plan.py", False),
        ("ranges.py", False),
    ],
)
def test_only_imported_kernel_files_change_a_digest(tmp_path, monkeypatch, edited, recompiles):
    before = jit._dependency_digest(PACKAGE / "neighbours/ivf.py")
    copy = shutil.copytree(PACKAGE, tmp_path / "lcmd_dask", ignore=lambda *_: ["__pycache__"])
    (copy / edited).write_text((copy / edited).read_text() + "# edited\n")
    monkeypatch.setattr(jit, "_PACKAGE", copy)
    assert (jit._dependency_digest(copy / "neighbours/ivf.py") != before) == recompiles
