"""`lcmd query` and `lcmd embed`."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.commands.display import format_table
from lcmd_dask.commands.options import IdColumnOption, IdsOption, StoreArgument, check_no_overwrite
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
    print(format_table(list(results), zip(*results.values(), strict=True)))


def _several(flag: str, metavar: str, text: str) -> Any:
    return Annotated[list[str] | None, Option(flag, metavar=metavar, help=text)]


LookupIdsOption: Any = _several("--id", "ID", "Look up an indexed item instead.")
TextOption: Any = _several("--text", "TEXT", "Search images by words, if their network reads text.")
LikeOption: Any = _several("--like", "ID", "Make one list of items that are like any of these.")
UnlikeOption: Any = _several("--unlike", "ID", "With --like: and unlike these.")
WhereOption: Any = _several(
    "--where",
    "COLUMN=VALUE",
    "List only items with this attribute; also != < <= > >=, or conditions as JSON.",
)


def query(
    store: StoreArgument,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT]...",
            help="The queries: vectors or rows of distances for each measure, images, or a table "
            "of another engine's hits.",
        ),
    ] = None,
    item: LookupIdsOption = None,
    text: TextOption = None,
    like: LikeOption = None,
    unlike: UnlikeOption = None,
    where: WhereOption = None,
    allowed: Annotated[
        str | None, Option(metavar="IDS", help="List only these: one id a line, or a table.")
    ] = None,
    skip_unknown: Annotated[
        bool, Option("--skip-unknown", help="Pass over an --id that the store lacks.")
    ] = False,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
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
    from lcmd_dask.api.matches import export_matches
    from lcmd_dask.ingest.collection import combine_id_arguments
    from lcmd_dask.io.columns import read_id_set
    from lcmd_dask.io.matching import KeyTargets
    from lcmd_dask.io.writers import check_output_table_name

    if sum(map(bool, (inputs, item, text, like))) != 1 or (unlike and not like):
        raise LcmdError("give either the queries, or --id, --text, or --like and perhaps --unlike")
    if out:
        check_output_table_name(out)
        check_no_overwrite([*(inputs or []), ids, allowed], [out])
    only: Any = {"where": _conditions(where or []), "allowed": None}
    index, named = lcmd_dask.Index(store), combine_id_arguments(ids, id_column)
    if allowed:
        items = KeyTargets.from_lookup(index._snapshot.ids_to_rows, len(index))
        only["allowed"] = read_id_set(allowed, allowed, items)
    if item:
        matches = index.lookup(item, top=top, skip_unknown=skip_unknown, **only)
    elif like:
        matches = index.recommend(like, unlike or (), 20 if top is None else top, **only)
    elif out:
        answers = index._opened.engine
        queries, passing = (
            answers.read_queries(inputs or None, named, text or None),
            answers.filters.evaluate(**only),
        )
        return export_matches(answers.query_blocks(queries, top, passing), out, details)
    else:
        matches = index.query(inputs or None, text=text or None, ids=named, top=top, **only)
    return matches.export(out, details=details) if out else _print(matches, details)


def embed(
    store: StoreArgument,
    out: Annotated[str, Option(metavar="FILE", help="A .parquet name.")],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="As for `lcmd query`. Default: the store's items."),
    ] = None,
    ids: IdsOption = None,
    id_column: IdColumnOption = None,
) -> None:
    """Write diffused vectors, for another search engine.

    The columns are item and vector.
    """
    from lcmd_dask.api.embedding import export_embeddings
    from lcmd_dask.ingest.collection import combine_id_arguments

    if ids and not inputs:
        raise LcmdError("--ids names the rows of an INPUT, and none is given")
    check_no_overwrite([*(inputs or []), ids], [out])
    count = export_embeddings(store, inputs or None, combine_id_arguments(ids, id_column), out)
    print(f"{out}: wrote the vectors of {count:,} items")


COMMANDS = (query, embed)
