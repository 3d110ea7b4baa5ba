"""The architecture page's new metric and new file format work when they are added as it says."""

import os
import re
import shutil
import sys

import pytest

from tests.support.services import ROOT, succeed

pytestmark = pytest.mark.slow

PRELUDE = """
import numpy as np, lcmd_dask
from scipy.spatial.distance import cdist

assert "extended" in lcmd_dask.__file__
# Far from the origin and from unit scale, so that centring the rows would show. The 40 columns
# fill one SIMD vector and leave a remainder.
rng = np.random.default_rng(0)
vectors = 100 + 30 * rng.normal(size=(6, 40))[np.arange(660) % 6] + 10 * rng.normal(size=(660, 40))
vectors[:, 0] = 0
"""

USE_METRIC = """
items, queries = vectors[:650], vectors[650:]
expected = cdist(queries, items, "canberra")

def check(index, count):
    # The second answer can come from the kernel that serves queries from cached rows.
    for _ in range(2):
        matches = index.query(queries, top=10)
        rows = matches.items.astype(int)
        np.testing.assert_allclose(
            matches.distances, np.take_along_axis(expected, rows, axis=1), rtol=1e-4
        )
        assert (rows == expected[:, :count].argmin(axis=1)[:, None]).any(axis=1).all()

exact = lcmd_dask.index(items[:200], "exact", metric="canberra", mode="exact")
matrix, truth = exact.matrix("distance").compute(), cdist(items[:200], items[:200], "canberra")
np.testing.assert_allclose(matrix / matrix.max(), truth / truth.max(), atol=1e-5)
check(exact, 200)

cells = lcmd_dask.index(items[:630], "cells", metric="canberra", mode="candidates", candidates=256)
assert cells.info()["search"]["recall"] > 0.97
check(cells, 630)

lcmd_dask.update("cells", items)
updated = lcmd_dask.Index("cells")
check(updated, 650)
matches = updated.lookup([str(row) for row in range(630, 650)], top=10)
truth = np.take_along_axis(cdist(items[630:], items, "canberra"), matches.items.astype(int), axis=1)
np.testing.assert_allclose(matches.distances, truth, rtol=1e-3)
"""

USE_FORMAT = """
from scipy.io import mmwrite
from scipy.sparse import coo_matrix

mmwrite("items.mtx", vectors[:200])
mmwrite("queries.mtx", coo_matrix(vectors[650:]))
matches = lcmd_dask.index("items.mtx", "store").query("queries.mtx", top=10)
expected = np.take_along_axis(cdist(vectors[650:], vectors), matches.items.astype(int), axis=1)
np.testing.assert_allclose(matches.distances, expected, rtol=1e-4)
"""


def example(heading):
    """Return the Python blocks in one section of the architecture page."""
    page = (ROOT / "docs/architecture.md").read_text()
    section = re.split(r"^##+ ", page.split(f"\n### {heading}\n")[1], flags=re.M)[0]
    return re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)


def add_entry(file, table, entry, definitions):
    """Make `entry` the first of a module's dictionary, and put `definitions` above that."""
    source, count = re.subn(
        rf"^{table}\b.*= {{\n",
        lambda match: f"{definitions}\n\n{match[0]}    {entry}",
        file.read_text(),
        flags=re.M,
    )
    assert count == 1
    file.write_text(source)


@pytest.fixture
def package(tmp_path):
    """A copy of the package with its compiled kernels, so that only changed ones compile again."""
    return shutil.copytree(ROOT / "lcmd_dask", tmp_path / "extended/lcmd_dask")


def run(package, script):
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    succeed([sys.executable, "-c", PRELUDE + script], cwd=package.parent, env=environment)


@pytest.mark.slow
def test_a_new_metric_is_one_function_and_one_entry(package):
    function, entry = example("A new metric")
    add_entry(package / "kernels/vector_metrics.py", "VECTOR_METRICS", entry, function)
    run(package, USE_METRIC)


@pytest.mark.slow
def test_a_new_format_is_one_module_and_one_entry(package):
    module, entry = example("A new file format")
    (package / "io/mtx.py").write_text(module)
    add_entry(package / "io/formats.py", "FORMATS", entry, "from lcmd_dask.io import mtx")
    run(package, USE_FORMAT)
