"""Python's errors name Python arguments, and the command's name flags."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import lcmd_dask
from lcmd_dask.cli.messages import arguments_to_flags

FLAGS = ["--top", "--force", "--metric", "--measure", "--id-column", "--alpha"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`top=0`: too small", "--top 0: too small"),
        ("use `force=True`", "use --force"),
        ("name one with `id_column`", "name one with --id-column"),
        ("use `metric={'a': 'similarity'}`", "use --metric a=similarity"),
        ("by `measures=['sc', 'air']`", "by --measure sc --measure air"),
        ("`alpha=nan`: no", "--alpha nan: no"),
        ("`id_column=''`: no", "--id-column '': no"),
        ("run `lcmd compact` on `store`", "run `lcmd compact` on `store`"),
    ],
)
def test_arguments_become_flags(message, expected):
    assert arguments_to_flags(message, FLAGS) == expected


def test_one_mistake_is_named_in_each_callers_terms(tmp_path, lcmd):
    vectors = tmp_path / "vectors.npy"
    np.save(vectors, np.eye(5, 3))
    with pytest.raises(lcmd_dask.LcmdError, match="`rank_threshold=0`: give"):
        lcmd_dask.index(vectors, tmp_path / "store", rank_threshold=0)
    errors = lcmd("index", vectors, "--out", tmp_path / "store", "--rank-threshold", 0)[2]
    assert "--rank-threshold 0: give" in errors


def test_only_the_command_knows_flags():
    package = Path(lcmd_dask.__file__).parent
    # These two modules run, or tell the user to run, other programs.
    exempt = {package / "runtime/slurm.py", package / "images/network.py"}
    found = [
        (path.name, node.value)
        for path in set(package.rglob("*.py")) - set(package.glob("cli/*.py")) - exempt
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and re.search(r"(?<!\w)--[a-z]{2}", str(node.value))
    ]
    assert not found
