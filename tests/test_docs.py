"""The commands that the README and the tutorial show run as they are written."""

import json
import pkgutil
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from lcmd_dask.images import default_measures
from tests.support.samples import blobs

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the pages speak of, for someone who has installed no extra."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(default_measures, "is_installed", lambda: False)
    rng = np.random.default_rng(0)
    for number in range(25):
        pixels = rng.integers(0, 180, (6, 8, 3), np.uint8)
        pixels[..., number % 3] += 70
        path = Path(f"photos/kind {number % 3}/{number}.jpg" if number else "query.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((96, 72)).save(path)
    points, labels = blobs(120)
    np.save("a.npy", points[:, :4])
    np.save("new.npy", points[:3, :4] + 0.1)
    np.save("b.npy", points[:, 4:])
    rows = [f"{item},{label}" for item, label in enumerate(labels)]
    Path("labels.csv").write_text("\n".join(["item,label", *rows]))


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/embedding.md"])
def test_the_commands_shown_run(users_folder, lcmd, page):
    lines = [line for block in blocks(page, "console") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[2:] for line in lines if line.startswith("$ lcmd")]
    assert len(commands) >= 3
    for command in commands:
        code, _, errors = lcmd(*command)
        assert code == 0, f"{command}: {errors}"
        if "--out" in command:
            assert Path(command[command.index("--out") + 1]).exists()
    for block in blocks(page, "python"):
        exec(block, {})


def test_the_experiment_gains():
    exec(blocks("docs/reranking.md", "python")[0], names := {})
    assert names["after"] > names["before"] + 10


def test_the_service_answers_and_follows_the_nightly_job(users_folder, lcmd):
    def save(in_stock):
        about = {"category": np.array(["shoes", "boots"] * 60), "price": np.arange(120.0)}
        columns = {"id": [f"sku-{n}" for n in range(120)], "vector": list(blobs(120)[0])}
        pq.write_table(pa.table({**columns, **about, "in_stock": in_stock}), "items.parquet")

    def similar(query):
        with urlopen(f"http://127.0.0.1:{server.server_port}/?{query}") as answer:
            return np.array([int(item[4:]) for item in json.load(answer)])

    save(np.arange(120) < 60)
    lines = blocks("docs/search.md", "console")[0].splitlines()
    commands = [shlex.split(line)[2:] for line in lines]
    assert [lcmd(*command)[0] for command in commands] == [0] * 4
    service, *snippets = (b for b in blocks("docs/search.md", "python") if "album" not in b)
    exec(service, names := {"__name__": "service"})
    server, stop = names["ThreadingHTTPServer"](("127.0.0.1", 0), names["Similar"]), Event()
    names["REFRESH_SECONDS"] = 0.05
    with server, ThreadPoolExecutor(6) as pool:
        pool.submit(server.serve_forever), pool.submit(names["keep_current"], stop)
        try:
            for found in pool.map(similar, ["id=sku-7&id=gone&category=boots"] * 8):
                assert len(found) == 10 and found.max() < 60 and (found[:8] % 6 == 1).all()
            with pytest.raises(HTTPError, match="404"):
                similar("id=gone")
            save(np.arange(120) >= 60)
            lcmd(*commands[-1])
            assert any(stop.wait(0.05) or similar("id=sku-7").min() >= 60 for _ in range(600))
        finally:
            stop.set(), server.shutdown()
    for snippet in snippets:
        exec(snippet, names | {"vector": blobs(120)[0][0]})


def test_the_architecture_names_functions_and_files_that_exist():
    text, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "lcmd_dask"
    names = re.findall(r"`([a-z_]+(?:\.\w+)+)`", text)
    dotted = [name for name in names if not name.endswith((".py", ".toml"))]
    assert len(dotted) > 20
    for name in dotted:
        assert callable(pkgutil.resolve_name(f"lcmd_dask.{name}"))
    for file in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / file).is_file() or any(package.rglob(file)), file
