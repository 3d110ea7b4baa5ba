"""`lcmd query` and `lcmd embed`.

`lcmd evaluate`, `lcmd export` and `lcmd info`.
"""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.cli.display import format_evaluation, format_stage_costs, format_table
from lcmd_dask.cli.options import (
    IdColumnOption,
    IdsOption,
    JsonOption,
    LabelsOption,
    StoreArgument,
    check_no_overwrite,
)
from lcmd_dask.errors import LcmdError

_CONDITION = re.compile(r"(.+?)(!=|<=|>=|==|=|<|>)(.*)", re.S)

_CLUSTER_SCORES = {"nmi": "NMI", "ari": "ARI", "f_score": "pairwise F", "accuracy": "accuracy"}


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
    from lcmd_dask.io.columns import read_id_set
    from lcmd_dask.io.matching import KeyTargets
    from lcmd_dask.io.writers import check_output_table_name
    from lcmd_dask.pipeline.collection import combine_id_arguments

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
    from lcmd_dask.api.exports import export_embeddings
    from lcmd_dask.pipeline.collection import combine_id_arguments

    if ids and not inputs:
        raise LcmdError("--ids names the rows of an INPUT, and none is given")
    check_no_overwrite([*(inputs or []), ids], [out])
    count = export_embeddings(store, inputs or None, combine_id_arguments(ids, id_column), out)
    print(f"{out}: wrote the vectors of {count:,} items")


def _scores_text(figures: dict[str, Any]) -> str:
    counts = "{labelled:,} of {items:,} items labelled; {clusters:,} clusters, {classes:,} classes"
    rows = [[name, f"{figures[key]:.4f}"] for key, name in _CLUSTER_SCORES.items()]
    return f"{counts.format(**figures)}\n{format_table(['figure', 'score'], rows)}"


def _queries_text(figures: dict[str, Any]) -> str:
    columns = {name: own["figures"] for name, own in figures.get("protocols", {}).items()}
    columns = columns or {"percent": figures["figures"]}
    rows = [
        [name, *(f"{own.get(name, 0):.2f}" for own in columns.values())]
        for name in figures["figures"]
    ]
    counts = "{queries:,} queries, {unanswered:,} without results".format(**figures)
    if figures["left_out"]:
        counts += f"; {figures['left_out']:,} more with nothing to find are left out"
    return f"{counts}\n{format_table(['figure', *columns], rows)}"


def _movement_text(figures: dict[str, Any]) -> str:
    against = {"the input": figures["input"]}
    if previous := figures["previous"]:
        against[f"generation {previous['generation']}"] = previous
    rows = [
        [
            name,
            *(
                f"{own['figures'][name]:.1f}" if name in own["figures"] else ""
                for own in against.values()
            ),
        ]
        for name in figures["input"]["figures"]
    ]
    heading = f"Percent of the first k kept, for {figures['input']['sampled']:,} items"
    return f"{heading}\n{format_table(['from', *against], rows)}\n{figures['note']}"


def evaluate(
    results: Annotated[
        str,
        Argument(metavar="STORE|FILE", help="A store, or a file from `lcmd cluster` or `query`."),
    ],
    labels: LabelsOption = None,
    truth: Annotated[
        str | None,
        Option(metavar="FILE", help="For `lcmd query`: each query's relevant and ignored items."),
    ] = None,
    query_labels: Annotated[
        str | None,
        Option(metavar="FILE", help="For `lcmd query`: the queries' labels, beside --labels."),
    ] = None,
    cameras: Annotated[
        bool,
        Option("--cameras", help="Ignore a query's own label and camera, a column of the labels."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Score a store, a clustering or queries' results.

    A store is scored before and after re-ranking; without labels, by how far its lists have moved.
    """
    from lcmd_dask.analysis.evaluation import is_clusters_file

    is_file = is_clusters_file(results)
    if (labels and truth) or (not (labels or truth) and (is_file or query_labels or cameras)):
        raise LcmdError("give --labels for a store or clusters, or --truth for queries' results")
    if (cameras and is_file and not query_labels) or (truth and (cameras or query_labels)):
        raise LcmdError("queries' results take --truth, or else --labels and --query-labels")
    if truth:
        figures, text = lcmd_dask.evaluate_queries(results, truth), _queries_text
    elif query_labels:
        both = query_labels, labels
        figures = lcmd_dask.evaluate_queries(
            results, labels=both, cameras=both if cameras else None
        )
        text = _queries_text
    elif is_file:
        from lcmd_dask.api.cluster_result import evaluate_clusters_file

        figures, text = evaluate_clusters_file(results, labels), _scores_text
    else:
        figures = lcmd_dask.Index(results).evaluate(labels, cameras=labels if cameras else None)
        text = format_evaluation if labels else _movement_text
    print(json.dumps(figures, indent=2) if as_json else text(figures))


def export(
    store: StoreArgument,
    file: Annotated[str, Argument(metavar="FILE", help="A .parquet or .csv name.")],
    udlf: Annotated[
        bool, Option("--udlf", help="Write UDLF's text files instead, into the folder FILE.")
    ] = False,
    labels: LabelsOption = None,
) -> None:
    """Write a store's lists as a table.

    The columns are query, rank, item and score.
    """
    if udlf:
        print(f"{file}: wrote {', '.join(lcmd_dask.Index(store).export_udlf(file, labels=labels))}")
    elif labels:
        raise LcmdError("--labels is for the classes of --udlf")
    else:
        index = lcmd_dask.Index(store)
        index.export(file)
        print(f"{file}: wrote the lists of {len(index):,} items")


def _info_text(info: dict[str, Any]) -> str:
    plan, search = info["plan"], info["search"]
    lines = [
        f"{info['store']}: generation {info['generation']}, completed {info['completed']}",
        f"{info['items']:,} items, lists of {info['top']:,}, preset {info['settings']['preset']}",
        f"{plan['mode']} mode, {plan['reason']}",
        *(f"read {line}" for line in info["read"]),
    ]
    if search:
        lines.append(f"neighbour recall@{search['recall_at']}: {search['recall']:.3f}")
        if "added_recall" in search:
            lines[-1] += f", and {search['added_recall']:.3f} for the items added last"
    if info["whitened"]:
        lines.append(f"metric learnt for: {', '.join(info['whitened'])}")
    if info["quantised"]:
        lines.append("the vectors are quantised, so their order was changed only a little")
    if change := info.get("change"):
        done = f"rebuilt, because {change['reason']}" if change["rebuilt"] else "updated"
        lines.append(
            "{added:,} added, {changed:,} changed, {removed:,} removed: ".format(**change) + done
        )
    if info["attributes"]:
        typed = (f"{name} ({dtype})" for name, dtype in info["attribute_types"].items())
        lines.append(f"attributes: {', '.join(typed)}")
    if info["patches"]:
        lines.append(f"patches pending: {info['patches']}")
    if clustering := info.get("clustering"):
        lines.append(f"{clustering['count']:,} clusters by {clustering['ran']}")
    if skipped := info.get("skipped", {}).get("count"):
        first = info["skipped"]["first"]
        lines.append(
            f"{skipped:,} files skipped"
            + (f"; the first {len(first)}:" if skipped > len(first) else ":")
        )
        lines += [f"  {item}: {reason}" for item, reason in first]
    measures = format_table(
        ["measure", "metric", "width", "weight", "missing"],
        [
            [m["name"], m["metric"], m["width"], f"{m['weight']:.3f}", m["missing"]]
            for m in info["measures"]
        ],
    )
    neighbourhoods = format_table(
        ["neighbourhoods", "mean size", "fell back"],
        [
            [name, sizes["mean_size"], f"{sizes['fallback_share']:.1%}"]
            for name, sizes in info["neighbourhoods"].items()
        ],
    )
    return "\n\n".join(
        ["\n".join(lines), measures, neighbourhoods, format_stage_costs(info["stages"])]
    )


def info(store: StoreArgument, as_json: JsonOption = False) -> None:
    """Describe a store.

    Shows what was read, the measures and their weights, the neighbourhoods and the costs.
    """
    described = lcmd_dask.Index(store).info()
    print(json.dumps(described, indent=2) if as_json else _info_text(described))


COMMANDS = (query, embed, evaluate, export, info)
