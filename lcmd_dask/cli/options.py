"""Arguments that several commands share."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from lcmd_dask.cli.display import prestart_forkserver, set_verbose
from lcmd_dask.errors import LcmdError
from lcmd_dask.settings import SETTING_FIELDS

StoreArgument = Annotated[str, Argument(metavar="STORE", help="A store made by `lcmd index`.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
IdsOption = Annotated[
    str | None,
    Option(metavar="FILE", help="Ids for the rows: one a line, or a table with an id column."),
]
IdColumnOption = Annotated[
    str | None, Option(metavar="NAME", help="The column of the inputs, or of --ids, with the ids.")
]
VerboseOption = Annotated[
    bool,
    Option(
        "--verbose", callback=set_verbose, help="Print every stage, and a table of their costs."
    ),
]
LabelsOption = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="A table with item and label, UDLF's classes, or a folder of images in subfolders.",
    ),
]
MeasuresOption = Annotated[
    list[str] | None,
    Option(
        "--measure",
        metavar="NAME",
        help="How images are compared. Silhouettes: chords, closed, sc, idsc, air. Photographs: "
        "dinov2, colour, bow, vocabulary-tree, or NAME=MODEL for another network. "
        "Default: chosen from the images.",
    ),
]
StrictOption = Annotated[
    bool, Option("--strict", help="Fail on an image that cannot be used, instead of skipping it.")
]
PerformanceReportOption = Annotated[
    str | None,
    Option(metavar="FILE.html", help="Save Dask's performance report. Not with threads."),
]
WorkersOption = Annotated[
    int | None,
    Option(
        callback=prestart_forkserver,
        help="Start this many local worker processes. Default: use threads.",
    ),
]
SchedulerOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the Dask scheduler at this address.")
]
MemoryLimitOption = Annotated[
    str | None, Option(metavar="SIZE", help="Memory of each local worker, such as 4GiB.")
]


def _setting(name: str) -> Any:
    kind, about = SETTING_FIELDS[name].type, SETTING_FIELDS[name].metadata
    metavar = "|".join(about["allowed"]) if kind is str else None
    flag = f"--{name.replace('_', '-')}"
    return Annotated[kind, Option(flag, metavar=metavar, help=about["help"])]


PresetOption: Any = _setting("preset")
SeedOption: Any = _setting("seed")


def add_settings_options(command: Any) -> Any:
    """Give a command that takes `**settings` a flag for each, before its --workers."""
    *own, _ = inspect.signature(command).parameters.values()
    at = [each.name for each in own].index("workers")
    own[at:at] = [
        own[at].replace(name=name, default=each.default, annotation=_setting(name))
        for name, each in SETTING_FIELDS.items()
    ]
    command.__signature__ = inspect.Signature(own)
    return command


def parse_named_values(
    flag: str, values: list[str] | None, convert: Callable[[str], Any]
) -> dict[str, Any]:
    """Parse repeated NAME=VALUE options. A value without a name is filed under "*"."""
    parsed = {}
    for text in values or []:
        name, _, value = text.rpartition("=")
        try:
            parsed[name.strip() or "*"] = convert(value.strip())
        except ValueError:
            raise LcmdError(f"{flag} {text}: {value!r} is not a number") from None
    return parsed


def check_no_overwrite(read: list[str | None], written: list[str | None]) -> None:
    """Refuse to write over an input, or two results to one file."""
    from lcmd_dask.filesystem import absolute_url
    from lcmd_dask.io.formats import split_file_and_name

    taken = {
        os.path.realpath(absolute_url(split_file_and_name(file)[0])) for file in filter(None, read)
    }
    for file in filter(None, written):
        if (name := os.path.realpath(absolute_url(file))) in taken:
            raise LcmdError(f"{file}: is named twice, and would be overwritten")
        taken.add(name)
