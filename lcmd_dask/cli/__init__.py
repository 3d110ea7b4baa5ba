"""The `lcmd` command. Its modules import the numerics only when a command runs."""

import atexit
import gc
import platform
import sys
from typing import Annotated, Any

import typer

from lcmd_dask.cli import (
    cluster_commands,
    curation_commands,
    index_commands,
    job_commands,
    search_commands,
)
from lcmd_dask.cli.display import configure_cli_process, show_progress
from lcmd_dask.cli.messages import name_flags, reword_for_job
from lcmd_dask.errors import LcmdError

app = typer.Typer(
    help="Better rankings and clusters for large image collections, with no labels or tuning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (index_commands, search_commands, cluster_commands, curation_commands, job_commands):
    for command in module.COMMANDS:
        app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"lcmd-dask {version('lcmd-dask')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    if platform.system() == "Windows":
        raise LcmdError("Windows is not supported: install and run lcmd-dask in WSL")


def _reword(message: str) -> str:
    """Name flags where a message names Python arguments."""
    if "`" not in message:
        return message
    if sys.argv[1:2] == ["run"]:
        return reword_for_job(message)
    group: Any = typer.main.get_command(app)
    parameters = [parameter for command in group.commands.values() for parameter in command.params]
    return name_flags(message, {flag for parameter in parameters for flag in parameter.opts})


def main() -> None:
    # Imports make many objects and no garbage: looking for it takes a fifth of a small job.
    gc.set_threshold(400_000)
    atexit.register(gc.freeze)
    # Once glibc has freed so large a block, it reuses smaller ones and spares their faults.
    bytes(31 << 20)
    try:
        with configure_cli_process(), show_progress(_reword):
            app(prog_name="lcmd")
    except LcmdError as error:
        print(f"lcmd: error: {_reword(str(error))}", file=sys.stderr)
        sys.exit(1)
