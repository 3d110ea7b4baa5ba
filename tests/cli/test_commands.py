import html
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

from lcmd_dask import Index
from lcmd_dask.cli import app
from tests.support.samples import blobs

X, LABELS = blobs(200)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", X)
    np.save("b.npy", np.abs(X))
    lines = [f"{row},{label}\n" for row, label in enumerate(LABELS)]
    (tmp_path / "labels.csv").write_text("item,label\n" + "".join(lines))


def test_the_main_job(lcmd, tmp_path):
    flags = ["--metric", "cosine", "--metric", "b=Chi-Square", "--weight", "b=3", "--top", "50"]
    code, out, log = lcmd("index", "a.npy", "b.npy", "--out", "store", *flags, "--verbose")
    assert (code, out) == (0, "store: indexed 200 items\n")
    assert "exact mode, because" in log and re.search(r"\nwalks +\d+\.\d\d ", log)
    assert "\x1b" not in log

    assert re.search(r"\na +cosine +8 +0\.250.*\nb +chi2 +8 +0\.750", lcmd("info", "store")[1])
    assert json.loads(lcmd("info", "store", "--json")[1])["settings"]["top"] == 50

    figures = json.loads(lcmd("evaluate", "store", "--labels", "labels.csv", "--json")[1])
    before, after = figures["input"]["mAP@50"], figures["reranked"]["mAP@50"]
    assert after > before > 50
    table = lcmd("evaluate", "store", "--labels", "labels.csv")[1]
    assert re.search(rf"mAP@50 +{before:.2f} +{after:.2f}", table)

    assert lcmd("export", "store", "ranks.csv")[0] == 0
    assert len((tmp_path / "ranks.csv").read_text().splitlines()) == 1 + 200 * 50


def test_a_dry_run_prints_the_plan_and_writes_nothing(lcmd, tmp_path):
    code, _, log = lcmd("index", "a.npy", "--out", "store", "--dry-run", "--workers", "2")
    assert code == 0 and re.search(r"200 items in 1 block.* MiB a worker and .* of disk", log)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("index nothing.npy --out store", "nothing.npy: no such file"),
        ("index a.npy --out store --weight a=much", "'much' is not a number"),
        ("index a.npy --out store --weight 2", "give NAME=WEIGHT"),
        ("index a.npy --out labels.csv", "labels.csv: exists and is not a store"),
        ("index a.npy --out store --workers 2 --scheduler tcp://127.0.0.1:1", "--workers and"),
        ("info nowhere", "nowhere: not a store"),
        ("export . ranks.csv", "not a store"),
    ],
)
def test_an_error_is_one_line(lcmd, arguments, message):
    code, out, log = lcmd(*arguments.split())
    assert (code, out) == (1, "")
    *read, error = log.splitlines()
    assert error.startswith("lcmd: error: ") and message in error
    assert all(" items; " in line for line in read)


def test_the_demo_shows_a_gain(lcmd):
    before, after = re.search(r"mAP@1796 +(\S+) +(\S+)", lcmd("demo")[1]).groups()
    assert float(before) == pytest.approx(66.8, abs=0.1) and float(after) > 90


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lcmd_dask", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.slow
def test_help_and_small_jobs_import_little():
    modules = imported_by("--help")
    assert "typer" in modules
    assert not modules & {"numpy", "dask", "distributed", "zarr", "numba", "faiss", "pyarrow"}
    # Older releases of Typer import Rich themselves.
    probe = "import sys, typer; print('rich' in sys.modules)"
    typer_imports_rich = subprocess.check_output([sys.executable, "-c", probe]).strip() == b"True"
    assert typer_imports_rich or "rich" not in modules
    modules = imported_by("index", "a.npy", "--out", "store")
    assert "numba" in modules
    assert not modules & {"sklearn", "torch", "cv2", "dask.array"}
    modules = imported_by("info", "store")
    assert not modules & {"dask", "lcmd_dask.api.query_engine", "lcmd_dask.pipeline.build"}


def test_help_lists_the_everyday_options_first(lcmd):
    def headings(command):
        return re.findall(r"^(\w[\w ]*):$", lcmd(command, "--help")[1], re.MULTILINE)

    assert headings("index")[:4] == ["Arguments", "Options", "Input", "Method"]
    assert headings("index")[-1] == "Workers"
    assert headings("compact") == ["Arguments", "Options"]
    everyday = lcmd("index", "--help")[1].partition("\nInput:")[0]
    assert "--metric [NAME=]METRIC" in everyday and "--top" in everyday
    assert "--alpha" not in everyday


def test_help_shows_every_option(lcmd):
    for name, command in typer.main.get_command(app).commands.items():
        options = [option for option in command.params if option.param_type_name == "option"]
        listed = re.findall(r"^  (--[\w-]+)", lcmd(name, "--help")[1], re.MULTILINE)
        assert sorted(listed) == sorted(["--help", *(option.opts[0] for option in options)])


def test_allowed_is_a_file_whatever_its_name(lcmd, tmp_path):
    lcmd("index", "a.npy", "--out", "store")
    np.save("query.npy", X[:1])
    (tmp_path / "7").write_text("3\n4\n")
    printed = lcmd("query", "store", "--id", 0, "--allowed", "7")[1]
    assert {line.split()[2] for line in printed.splitlines()[1:]} == {"3", "4"}
    assert lcmd("query", "store", "query.npy", "--allowed", "7", "--out", "out.csv")[0] == 0
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + 2
    assert "absent: no such file" in lcmd("query", "store", "--id", 0, "--allowed", "absent")[2]


def test_a_recommendation_has_20_items_by_default(lcmd):
    lcmd("index", "a.npy", "--out", "store")
    assert len(lcmd("query", "store", "--like", 0)[1].splitlines()) == 1 + 20
    assert Index("store").recommend("0", top=None).items.shape == (1, 20)


def test_a_terminal_gets_bars():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "lcmd_dask", "index", "a.npy", "--out", "store"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as job:
        shown = b""
        while b"indexed" not in shown and b"rror" not in shown:
            shown += os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert job.returncode == 0
    assert "━" in shown.decode(errors="ignore") and b"walks: 1 of 1" not in shown


def test_a_notebook_shows_ids_as_text(build):
    page = build({"<i>": X[:3]}, ids=["<script>", "b", "c"])._repr_html_()
    assert "3 items" in page and "<td>&lt;i&gt;</td>" in page
    assert page.count("<td>&lt;script&gt;</td>") == 3 and "<script>" not in page


def test_the_reference_has_every_command_and_option():
    reference = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    sections = dict(re.findall(r"## `lcmd (\w+)`(.*?)(?=\n## |\Z)", reference, re.DOTALL))
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            assert html.unescape(sections[name]).count(option.help or ""), (
                f"{name}: run `make docs`"
            )
