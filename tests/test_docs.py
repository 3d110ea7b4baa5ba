"""The commands that the README and the tutorial show run as they are written."""

import pkgutil
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lcmd_dask.inputs import choosing
from tests.support.samples import blobs

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the pages speak of, for someone who has installed no extra."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choosing, "is_installed", lambda: False)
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


def test_the_architecture_names_functions_and_files_that_exist():
    text, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "lcmd_dask"
    names = re.findall(r"`([a-z_]+(?:\.\w+)+)`", text)
    dotted = [name for name in names if not name.endswith((".py", ".toml"))]
    assert len(dotted) > 20
    for name in dotted:
        assert callable(pkgutil.resolve_name(f"lcmd_dask.{name}"))
    for file in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / file).is_file() or any(package.rglob(file)), file
