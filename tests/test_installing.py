"""What is installed is what runs."""

import os
import shutil
import signal
import sys
import tomllib

import pytest

from tests.support.services import ROOT, finish, succeed

LARGEST = """
import logging, numpy, lcmd_dask
from lcmd_dask.kernels.sparse_rows import blend_lists
logging.basicConfig(level="INFO")
assert "installed" in lcmd_dask.__file__
items, ones = numpy.array([[0, 1]], "int32"), numpy.ones((1, 2), "float32")
print(blend_lists(items[:, :1], ones[:, :1], items, ones, False, 1)[0].item())
"""


@pytest.mark.slow
def test_a_wheel_with_a_changed_kernel_gives_the_new_result(tmp_path):
    source, prefix = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "lcmd_dask", source / "lcmd_dask", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip"]
    environment = os.environ | {
        "PYTHONPATH": str(prefix),
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
    }

    def install():
        offline = ["--no-deps", "--no-index"]
        succeed([*pip, "wheel", *offline, "--no-build-isolation", "-w", tmp_path, source])
        wheel = next(tmp_path.glob("*.whl"))
        succeed([*pip, "install", *offline, "--no-compile", "--upgrade", "--target", prefix, wheel])
        # Older numba goes by a file's time, which an image's layers and some installers keep.
        os.utime(prefix / "lcmd_dask/kernels/sparse_rows.py", (0, 0))

    def run():
        done = finish([sys.executable, "-c", LARGEST], cwd=tmp_path, env=environment)
        return done.stdout.strip() or done.stderr, done.stderr.count("compiling")

    install()
    first, again = run(), run()
    # Change a kernel whose caller is in another file, so that ties go to item 1.
    topk = source / "lcmd_dask/kernels/topk.py"
    old = "ascending_key(np.uint32(bits ^ _MAGNITUDE_MASK), index)"
    assert old in topk.read_text()
    topk.write_text(topk.read_text().replace(old, old.replace("index", "7 - 6 * index")))
    install()
    changed = run()
    assert [first[0], again[0], changed[0]] == ["0", "0", "1"]
    assert [first[1], again[1], changed[1]] == [1, 0, 1]


def test_workers_on_an_empty_cache_are_announced(tmp_path):
    script = (
        "import logging; from lcmd_dask.runtime.workers import Resources\n"
        "logging.getLogger('lcmd_dask').setLevel('INFO'); logging.basicConfig()\n"
        "with Resources(workers=1).connect() as available: available.start()"
    )
    done = finish(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    )
    assert done.returncode == 0 and "compiling" in done.stderr


def test_the_command_names_its_version(lcmd):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert lcmd("--version") == (0, f"lcmd-dask {project['version']}\n", "")


def test_on_windows_the_command_points_to_wsl(lcmd, monkeypatch):
    assert "WSL" in (ROOT / "README.md").read_text()
    monkeypatch.delattr(signal, "SIGHUP")
    monkeypatch.setattr("platform.system", lambda: "Windows")
    assert lcmd("--help")[0] == lcmd("--version")[0] == 0
    code, _, error = lcmd("demo")
    assert code == 1 and "WSL" in error
