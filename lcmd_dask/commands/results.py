"""`lcmd evaluate`, `lcmd export` and `lcmd info`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

import lcmd_dask
from lcmd_dask.commands.display import format_evaluation, format_stage_costs, format_table
from lcmd_dask.commands.options import JsonOption, LabelsOption, StoreArgument
from lcmd_dask.errors import LcmdError

_CLUSTER_SCORES = {"nmi": "NMI", "ari": "ARI", "f_score": "pairwise F", "accuracy": "accuracy"}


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
    from lcmd_dask.api.evaluation import is_clusters_file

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
        from lcmd_dask.api.partition import evaluate_clusters_file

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


COMMANDS = (evaluate, export, info)
