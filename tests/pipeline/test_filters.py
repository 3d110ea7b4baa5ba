"""`where` and `allowed`, and the attributes that they test."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import Index, LcmdError
from lcmd_dask.neighbours.search import FeatureSearch, QueryBatch, RowFilter
from tests.support.internals import snapshot_of
from tests.support.pictures import photos
from tests.support.samples import assert_same_lists, blobs, overlap, sheet

X, LABELS = blobs(300)
N = np.arange(300)
IDS = [f"sku-{n}" for n in N]
COLUMNS = {
    "category": [["shoes", "boots", "café", None][n % 4] for n in N],
    "price": np.where(N % 50, N * 0.25, np.nan),
    "In Stock": N % 3 > 0,
    "zip": [f"{n % 20:03}" for n in N],
    "added": [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=6 * int(n)) for n in N],
}


def shop(rows=N, **columns):
    table = pa.table({"id": IDS, **COLUMNS, **columns, "vector": list(X)})
    return table.take(rows)


def passing(index, **filters):
    return sorted(int(item[4:]) for item in index.query(X[0], top=999, **filters).items[0])


@pytest.fixture(scope="module", params=["parquet", "csv", "shards", "ids", "mapping"])
def index(request, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("shop"), {"attributes": list(COLUMNS)}
    if request.param == "parquet":
        pq.write_table(shop(), inputs := folder / "items.parquet")
    elif request.param == "shards":
        (inputs := folder / "items").mkdir()
        for start in (0, 150):
            pq.write_table(shop(N[start : start + 150]), inputs / f"{start}.parquet")
    elif request.param == "csv":
        table = shop(**{f"x{n}": column for n, column in enumerate(X.T)}).drop_columns("vector")
        table = table.set_column(2, "price", pa.array(COLUMNS["price"], from_pandas=True))
        pyarrow.csv.write_csv(table, inputs := folder / "items.csv")
    elif request.param == "ids":
        pq.write_table(shop().drop_columns("vector"), folder / "about.parquet")
        inputs, options["ids"] = X, folder / "about.parquet"
    else:
        by_id = dict(zip(IDS, COLUMNS["zip"], strict=True))
        inputs, options = X, {"ids": IDS, "attributes": COLUMNS | {"zip": by_id}}
    return lcmd_dask.index(inputs, folder / "store", mode="candidates", **options)


@pytest.mark.slow
def test_attributes_are_no_part_of_the_vectors(index, build):
    assert index.info()["attributes"] == list(COLUMNS)
    assert_same_lists(index, build(X, mode="candidates"))


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ({"category": "boots"}, N % 4 == 1),
        ({"category": ["shoes", "cafe\u0301"]}, N % 2 == 0),
        ({"category": None}, N % 4 == 3),
        ({"category": {"!=": "shoes"}}, N % 4 > 0),
        ({"category": "hats"}, N < 0),
        ({"in_stock": True, "category": "shoes"}, (N % 3 > 0) & (N % 4 == 0)),
        ({"In Stock": "FALSE"}, N % 3 == 0),
        ({"in_stock": 1}, N % 3 > 0),
        ({"price": {">=": 10, "<": "30"}}, (N >= 40) & (N < 120) & (N % 50 > 0)),
        ({"price": [2, "2.250"]}, np.isin(N, [8, 9])),
        ({"zip": "007"}, N % 20 == 7),
        ({"zip": "7"}, N < 0),
        ({"added": {">": datetime.date(2024, 1, 2), "<=": "2024-01-03 06:00"}}, (N > 4) & (N < 10)),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_exactly_the_items_that_meet_a_condition_pass(index, where, wanted):
    assert passing(index, where=where) == list(N[wanted])


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": {"colour": "red"}}, "no such attribute; it has category, price"),
        ({"where": {"price": "cheap"}}, "it holds numbers"),
        ({"where": {"category": {"<": 3}}}, "a range needs plain numbers"),
        ({"where": {"price": {"min": 3}}}, "'min' is not one of"),
        ({"where": {"zip": 7}}, "codes such as '007': give that as text"),
        ({"where": "price<3"}, "give a mapping"),
        ({"allowed": N < 5}, "not a mask"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(index, filters, message):
    with pytest.raises(LcmdError, match=message):
        index.query(X[0], **filters)


def test_both_filters_must_hold_and_unknown_ids_are_passed_over(index):
    allowed = iter(["sku-1", "sku-2", "sku-5", "gone"])
    assert passing(index, where={"category": "boots"}, allowed=allowed) == [1, 5]
    assert index.lookup("sku-1", allowed=[]).table().num_rows == 0


def test_only_an_item_that_passes_has_a_shorter_list(index):
    found = index.lookup(["sku-1", "sku-2"], allowed=["sku-1", "sku-7"])
    assert list(found.items[0]) == ["sku-7", None] and set(found.items[1]) == {"sku-1", "sku-7"}
    assert found.table(details=True)["rank"].to_pylist() == [1, 1, 2]


def listed(vectors, width):
    distances = cdist(vectors, vectors)
    return [order := distances.argsort()[:, :width], np.take_along_axis(distances, order, axis=1)]


STORES = {
    "exact": (X, {}),
    "cells": (X, {"mode": "candidates"}),
    "paper": (X, {"preset": "paper"}),
    "two measures": ([X, X[:, :3] ** 2], {"mode": "candidates"}),
    "matrix": (cdist(X, X), {"metric": "precomputed"}),
    "matrix, by candidates": (cdist(X, X), {"metric": "precomputed", "mode": "candidates"}),
    "lists": (listed(X, 20), {"metric": "neighbours"}),
}


@pytest.fixture(scope="module", params=STORES)
def any_store(request, tmp_path_factory):
    inputs, options = STORES[request.param]
    return lcmd_dask.index(inputs, tmp_path_factory.mktemp("any"), top=30, **options)


@pytest.mark.slow
@given(st.sets(st.integers(0, 299)), st.integers(1, 320), st.integers(0, 299))
def test_a_lookup_is_full_and_begins_with_what_passes_of_the_stored_list(
    any_store, allowed, top, item
):
    for kept in (allowed, set(range(300)) - allowed, None):
        found = any_store.lookup(item, top=top, allowed=kept)
        items, others = (
            [int(other) for other in found.items[0] if other],
            set(N if kept is None else kept) - {item},
        )
        assert len(items) == len(set(items) & others) == min(top, len(others))
        stored = [other for other in any_store.ranks()[0][item] if other in others][:top]
        assert list(items[: len(stored)]) == stored
        assert (np.diff(found.scores[0, : len(items)]) <= 0).all()


def test_a_lengthened_list_keeps_to_the_class(any_store):
    found = any_store.lookup(N, top=10, allowed=N[N % 5 == 0]).items.astype(int)
    assert np.mean(LABELS[found[:, :8]] == LABELS[:, None]) > 0.9


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    vectors, store = sheet(30_000), tmp_path_factory.mktemp("updated")
    lcmd_dask.index(vectors[:24_000], store)
    lcmd_dask.update(store, add=vectors[24_000:-50], remove=range(1000), patch=True)
    return vectors, Index(store)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["all", "half", "few", "one side"])
def test_a_search_finds_the_nearest_that_pass(updated, kind):
    vectors, index = updated
    snapshot, rows = snapshot_of(index), np.arange(29_950)
    ids = snapshot.rows_to_ids(rows).astype(int)
    marks = {"half": ids % 2 == 0, "few": ids % 100 == 0, "one side": vectors[ids, 0] > 0}
    marks = marks.get(kind, True) & snapshot.live_mask()
    search, points = (
        FeatureSearch(snapshot, 1 << 24),
        QueryBatch(snapshot.measures[0].to_features(vectors[-50:])),
    )
    found = search.nearest(points, 60, None if kind == "all" else RowFilter.from_mask(marks))
    exact = rows[marks][cdist(vectors[-50:], vectors[ids[marks]]).argsort()[:, :60]]
    assert marks[found[0]].all() and overlap(found[0], exact) > (
        0.9 if kind == "one side" else 0.97
    )
    alone = search.nearest(
        points.select(np.s_[7:8]), 60, None if kind == "all" else RowFilter.from_mask(marks)
    )
    np.testing.assert_array_equal(alone[0][0], found[0][7])


@pytest.mark.slow
def test_a_filter_that_passes_all_changes_nothing(index):
    everything = index.query(X[:9] + 0.3, allowed=IDS)
    np.testing.assert_array_equal(everything.items, index.query(X[:9] + 0.3).items)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "add", "by id", "file"])
@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_new_stock_ranks_nothing_again(tmp_path, lcmd, how, preset):
    store, file, stock = (
        tmp_path / "store",
        tmp_path / "items.parquet",
        COLUMNS["In Stock"] | (N < 9),
    )
    pq.write_table(shop(), file)
    before = lcmd_dask.index(file, store, attributes=["in_stock", "category", "zip"], preset=preset)
    pq.write_table(shop(N if how == "whole" else N[:20], **{"In Stock": stock}), file)
    if how == "by id":
        lcmd_dask.update(store, attributes={"in_stock": dict.fromkeys([*IDS[:9], "gone"], True)})
    else:
        flag = {"whole": [], "add": ["--add"], "file": ["--attributes"]}[how]
        assert (
            "0 changed, 0 removed, 3 with new attributes" in lcmd("update", store, *flag, file)[1]
        )
    after = Index(store)
    assert passing(after, where={"in_stock": True}) == list(N[stock])
    assert passing(before, where={"in_stock": True}) == list(N[COLUMNS["In Stock"]])
    old, new = (snapshot_of(each).tables for each in (before, after))
    assert [name for name in new if old[name] != new[name]] == [
        snapshot_of(after).attribute_tables["in_stock"]
    ]
    assert "nothing has changed" in lcmd("update", store, "--attributes", file)[1]


@pytest.mark.slow
@pytest.mark.parametrize("first", [280, 150], ids=["updated", "rebuilt"])
@pytest.mark.parametrize("whole", [False, True])
def test_attributes_follow_their_items_through_updates(tmp_path, first, whole):
    store, file = tmp_path / "store", tmp_path / "items.parquet"
    pq.write_table(shop(N[:first]), file)
    lcmd_dask.index(file, store, attributes=["zip", "category"], mode="candidates")
    pq.write_table(shop(N[:9:-1] if whole else N[first:]), file)
    options = {"inputs": file} if whole else {"add": file, "remove": IDS[:10]}
    index = lcmd_dask.update(store, **options)
    assert index.info()["change"]["rebuilt"] == (first == 150)
    assert passing(index, where={"zip": "007"}) == list(N[(N % 20 == 7) & (N >= 10)])
    with pytest.raises(LcmdError, match="no column for the attribute 'zip'"):
        lcmd_dask.update(store, add=X[:1], ids=["new"])
    with pytest.raises(LcmdError, match="the store's attributes"):
        lcmd_dask.update(store, attributes={"price": {"sku-20": 1}})


def test_a_job_changes_its_attributes_without_a_rebuild(tmp_path):
    pq.write_table(shop(), tmp_path / "items.parquet")
    for names, action in ((["zip"], "built"), (["price", "category"], "updated"), ([], "updated")):
        (job := tmp_path / "job.toml").write_text(
            f"store = 'store'\ninputs = 'items.parquet'\nattributes = {names}"
        )
        assert [lcmd_dask.run(job)["action"] for _ in range(2)] == [action, "unchanged"]
        assert (index := Index(tmp_path / "store")).info()["attributes"] == names
        assert sum(name.startswith("attribute") for name in snapshot_of(index).tables) == len(names)
    assert passing(Index(tmp_path / "store", generation=2), where={"price": {"<": 1}}) == [1, 2, 3]


def test_a_manifest_has_attributes_and_decimal_commas(tmp_path, build):
    files = sorted(photos(tmp_path / "in", 3).rglob("*.png"))
    (files[0]).write_bytes(b"broken")
    rows = [f"{file};{number},5" for number, file in enumerate(files)]
    (tmp_path / "list.csv").write_text("\n".join(["Shop export", "", "Path;PRICE", *rows]))
    index = build(tmp_path / "list.csv", measures="colour", attributes="price")
    found = index.query(files[8], where={"price": {"<": 3}})
    assert sorted(found.items[0]) == list(map(str, files[1:3]))


def test_the_command_takes_conditions(index, lcmd, tmp_path):
    def found(*flags):
        code, output, error = lcmd("query", index.info()["store"], "--id", "sku-0", *flags)
        return (
            error if code else sorted(int(line.split()[2][4:]) for line in output.splitlines()[1:])
        )

    flags = ["category=shoes", "category = boots", "price<=3", "in_stock!=false"]
    assert found(*(word for flag in flags for word in ("--where", flag))) == [1, 4, 5, 8]
    (tmp_path / "ids.txt").write_text("sku-4\nsku-9\n")
    assert found("--allowed", tmp_path / "ids.txt") == [4, 9]
    (tmp_path / "ids.txt").write_text("")
    assert found("--allowed", tmp_path / "ids.txt") == []
    assert "give COLUMN=VALUE" in found("--where", "shoes")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (["colour"], "has no column for the attribute 'colour'"),
        ({"boxes": [[[1, 2]]] * 300}, "a number, text, a truth value or a time"),
        ({"size": [1] * 299 + ["big"]}, "mixes kinds of value, as item '299'"),
        ({"size": [1, 2]}, "has 2 values for 300 items"),
        ({"size": {"sku-1": 2}}, "is for ids like 'sku-1'"),
        (["size", "SIZE"], "named twice"),
    ],
)
def test_bad_attributes_are_refused(build, attributes, message):
    with pytest.raises(LcmdError, match=message):
        build(X, attributes=attributes)
