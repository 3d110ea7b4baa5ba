"""`lcmd query` and `lcmd embed`."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.commands.display import table
from lcmd_dask.commands.options import IdColumn, Ids, Store, check_distinct
from lcmd_dask.errors import LcmdError

_CONDITION = re.compile(r"(.+?)(!=|<=|>=|==|=|<|>)(.*)", re.S)


def _conditions(texts: list[str]) -> dict[str, Any]:
    """Values for one column are alternatives, and all else must hold together."""
    where: dict[str, Any] = {}
    for text in texts:
        if text.lstrip().startswith("{"):
            try:
                where.setdefault("$and", []).append(json.loads(text))
            except (ValueError, RecursionError) as error:
                raise LcmdError(f"--where {text}: is not JSON: {error}") from error
            continue
        if not (parts := _CONDITION.fullmatch(text)):
            raise LcmdError(f"--where {text}: give COLUMN=VALUE, or use one of != < <= > >=")
        name, sign, value = parts[1].strip(), parts[2].replace("==", "="), parts[3].strip()
        own = where.setdefault(name, {})
        if sign in ("=", "!="):
            own.setdefault(sign, []).append(value)
        elif own.setdefault(sign, value) != value:
            raise LcmdError(f"--where {text}: {name} has two bounds of that kind")
    return where


def _print(matches: "lcmd_dask.Matches", details: bool) -> None:
    results = matches.table(details=details).to_pydict()
    for name in results.keys() & {"score", "distance", "ratio"}:
        results[name] = ["" if value is None else f"{value:.6g}" for value in results[name]]
    print(table(list(results), zip(*results.values(), strict=True)))


def _several(flag: str, metavar: str, text: str) -> Any:
    return Annotated[list[str] | None, Option(flag, metavar=metavar, help=text)]


Items: Any = _several("--id", "ID", "Look up an indexed item instead.")
Texts: Any = _several("--text", "TEXT", "Search images by words, if their network reads text.")
Like: Any = _several("--like", "ID", "Make one list of items that are like any of these.")
Unlike: Any = _several("--unlike", "ID", "With --like: and unlike these.")
Where: Any = _several(
    "--where",
    "COLUMN=VALUE",
    "List only items with this attribute; also != < <= > >=, or conditions as JSON.",
)


def query(
    store: Store,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT]...",
            help="The queries: vectors or rows of distances for each measure, images, or a table "
            "of another engine's hits.",
        ),
    ] = None,
    item: Items = None,
    text: Texts = None,
    like: Like = None,
    unlike: Unlike = None,
    where: Where = None,
    allowed: Annotated[
        str | None, Option(metavar="IDS", help="List only these: one id a line, or a table.")
    ] = None,
    skip_unknown: Annotated[
        bool, Option("--skip-unknown", help="Pass over an --id that the store lacks.")
    ] = False,
    ids: Ids = None,
    id_column: IdColumn = None,
    top: Annotated[
        int | None, Option(help="Length of each list. Default: the store's, or 20 for --like.")
    ] = None,
    details: Annotated[
        bool, Option("--details", help="Add the input's distance, and its ratio to the usual.")
    ] = False,
    out: Annotated[
        str | None, Option(metavar="FILE", help="A .parquet or .csv name. Default: print.")
    ] = None,
) -> None:
    """Search a store.

    Ranks the collection for items that are not in it, or looks up items by id.
    """
    from lcmd_dask.api.matches import export_all
    from lcmd_dask.ingest.collection import with_id_column
    from lcmd_dask.io.columns import read_id_set
    from lcmd_dask.io.matching import Items
    from lcmd_dask.io.writers import check_table_name

    if sum(map(bool, (inputs, item, text, like))) != 1 or (unlike and not like):
        raise LcmdError("give either the queries, or --id, --text, or --like and perhaps --unlike")
    if out:
        check_table_name(out)
        check_distinct([*(inputs or []), ids, allowed], [out])
    only: Any = {"where": _conditions(where or []), "allowed": None}
    index, named = lcmd_dask.Index(store), with_id_column(ids, id_column)
    if allowed:
        items = Items.found_by(index._snapshot.rows_of, len(index))
        only["allowed"] = read_id_set(allowed, allowed, items)
    if item:
        matches = index.lookup(item, top=top, skip_unknown=skip_unknown, **only)
    elif like:
        matches = index.recommend(like, unlike or (), 20 if top is None else top, **only)
    elif out:
        answers = index._opened.answers
        queries, passing = (
            answers.read(inputs or None, named, text or None),
            answers.filters.passing(**only),
        )
        return export_all(answers.blocks(queries, top, passing), out, details)
    else:
        matches = index.query(inputs or None, text=text or None, ids=named, top=top, **only)
    return matches.export(out, details=details) if out else _print(matches, details)


def embed(
    store: Store,
    out: Annotated[str, Option(metavar="FILE", help="A .parquet name.")],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="As for `lcmd query`. Default: the store's items."),
    ] = None,
    ids: Ids = None,
    id_column: IdColumn = None,
) -> None:
    """Write diffused vectors, for another search engine.

    The columns are item and vector.
    """
    from lcmd_dask.api.embedding import write_vectors
    from lcmd_dask.ingest.collection import with_id_column

    if ids and not inputs:
        raise LcmdError("--ids names the rows of an INPUT, and none is given")
    check_distinct([*(inputs or []), ids], [out])
    count = write_vectors(store, inputs or None, with_id_column(ids, id_column), out)
    print(f"{out}: wrote the vectors of {count:,} items")


COMMANDS = (query, embed)
