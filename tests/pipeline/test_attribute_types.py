"""An attribute keeps its type: in filters, through updates, and from an older store."""

import datetime
import json
import operator
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcmd_dask
from lcmd_dask import Index, LcmdError
from lcmd_dask.io.attributes import AttributeType, to_attribute
from lcmd_dask.io.tables import Column
from lcmd_dask.pipeline.filters import AttributeFilter
from tests.support.internals import snapshot_of
from tests.support.samples import blobs

X = blobs(6)[0]
SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, "=": operator.eq}
TIMES = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
TYPES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint8(), st.integers(0, 255)),
    (pa.float64(), st.floats(allow_nan=False)),
    (pa.decimal128(20, 2), st.decimals(-(10**17), 10**17, places=2)),
    (pa.bool_(), st.booleans()),
    (pa.date32(), st.dates(datetime.date(1000, 1, 1))),
    (pa.timestamp("ns"), TIMES),
    (pa.timestamp("us", "Asia/Tokyo"), TIMES.map(lambda time: time.replace(tzinfo=datetime.UTC))),
]


def rows_passing(column, condition):
    attribute = to_attribute("a", column, None, str)
    assert (
        AttributeType.from_record(json.loads(json.dumps(attribute.type.record()))) == attribute.type
    )
    return np.flatnonzero(AttributeFilter("a", attribute).evaluate(condition)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "elements"), TYPES, ids=[str(dtype) for dtype, _ in TYPES])
@given(data=st.data(), sign=st.sampled_from(sorted(SIGNS)))
def test_a_filter_compares_as_python_does(dtype, elements, data, sign):
    values = data.draw(st.lists(elements | st.none(), max_size=6))
    bound = data.draw(st.sampled_from([*(v for v in values if v is not None), data.draw(elements)]))
    expected = [n for n, v in enumerate(values) if v is not None and SIGNS[sign](v, bound)]
    assert rows_passing(Column.from_values(pa.array(values, dtype), "a"), {sign: bound}) == expected
    lists = pa.array([[value, None] for value in values], pa.list_(dtype))
    assert rows_passing(Column.from_values(lists, "a"), {sign: bound}) == expected


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        ([1, 2, 3], {">": 1.5, "<": 10**50}, [1, 2]),
        (np.array([0.1, 0.2], "f4"), {"<=": 0.1}, [0]),
        (["1.1", "1.10"], "1.10", [1]),
        (["9", "10.0", None], {">": 9}, [1]),
        (["NA", None, "EU"], None, [1]),
        (["yes", "no", "maybe"], True, [0]),
        (["2025-03-01T23:30-02:00", "2025-03-02 01:00"], {">": "2025-03-02T01:15Z"}, [0]),
        ([["a", "b"], ["b"], [], None], "a", [0]),
        ([["a", "b"], ["b"], [], None], {"!=": ["a", None]}, [1]),
        ([[1, 9], [5]], {">": 3, "<": 7}, [1]),
        ([datetime.date(2025, 1, 1), datetime.datetime(2025, 1, 1, 12)], {">": "2025-01-01"}, [1]),
        ([Decimal("1.10"), 2], "1.1", [0]),
    ],
)
def test_typed_values(values, condition, expected):
    assert rows_passing(Column.from_values(values, "a"), condition) == expected


@pytest.mark.parametrize(
    ("cells", "condition", "expected"),
    [
        (["1.5", "NA", "-", "30"], {"<": 10}, [0]),
        (["1.5", "#N/A", "30"], None, [1]),
        (["1\u00a0741,5", "−3", "#DIV/0!"], {">": 0}, [0]),
        (["5 Jan 2024", "March 7, 2024"], {">": "2024-02-01"}, [1]),
        (["NA", "EU"], "NA", [0]),
        (["NA", "EU"], None, [0]),
        (["1,200.50", "999"], {">": 1000}, [0]),
        (["1.200,50", "999"], {">": 1000}, [0]),
        (["1770000000000000001", "1770000000000000002"], {">": 1770000000000000001}, [1]),
        (["31.12.2024", "1.2.2025 9:30"], {">": "2025-01-15"}, [1]),
        (["13/01/2025", "01/02/2025"], {">": "2025-01-15"}, [1]),
        (["01/13/2025", "01/02/2025"], {">": "2025-01-10"}, [0]),
        (["['new' 'on sale']", '["caf\\u00e9", "b"]', "[]"], ["on sale", "café"], [0, 1]),
    ],
)
def test_cells_of_a_csv_file(cells, condition, expected):
    column = Column("a", pa.array(cells, pa.large_string()), untyped=True)
    assert rows_passing(column, condition) == expected


@pytest.mark.parametrize(
    ("cells", "condition", "message"),
    [
        (["1,200", "15"], 1200, "decimals or thousands"),
        (["01/02/2025", "03/04/2025"], datetime.date(2025, 2, 1), "such as '01/02/2025'"),
        (["2025-02-28", "2025-02-30"], {">": "2025-01-01"}, "such as '2025-02-30'"),
        (["$12", "$5"], 12, "it holds text"),
        (["12", "ask us"], {"<": 20}, "such as 'ask us'"),
    ],
)
def test_cells_that_cannot_be_compared_are_named(cells, condition, message):
    with pytest.raises(LcmdError, match=message):
        rows_passing(Column("a", pa.array(cells, pa.large_string()), untyped=True), condition)


def test_one_odd_cell_among_numbers_is_named(caplog):
    column = Column("a", pa.array([*"12345", "ask us"], pa.large_string()), untyped=True)
    assert rows_passing(column, 2) == [1] and "item '5' has 'ask us'" in caplog.text


def passing(index, where):
    return sorted(map(int, index.query(X[0], where=where).items[0]))


@pytest.fixture
def shop(tmp_path):
    about = [{"kind": "ab"[n % 2], "stock": n} for n in range(6)]
    columns = {"about": about, "sold": [True, False] * 3, "tags": [["x"], ["x", "y"], []] * 2}
    dates = pa.array([datetime.date(2025, 1, 1)] * 6)
    pq.write_table(pa.table({"v": list(X), **columns, "day": dates}), tmp_path / "items.parquet")
    names = ["about", "sold", "tags", "day"]
    lcmd_dask.index(tmp_path / "items.parquet", tmp_path / "store", attributes=names)
    return tmp_path / "store"


def test_conditions_combine_across_attributes(shop, lcmd):
    either = {"$or": [{"about.stock": {">": 4}}, {"tags": "y", "sold": True}]}
    assert passing(Index(shop), either) == [4, 5]
    assert passing(Index(shop), either | {"about.kind": "b"}) == [5]
    assert passing(Index(shop), {"$and": [{"tags": "x"}, {"tags": "y"}]}) == [1, 4]
    output = lcmd("query", shop, "--id", 0, "--where", json.dumps(either), "--where", "sold=no")[1]
    assert [line.split()[2] for line in output.splitlines()[1:]] == ["5"]
    assert "about.stock (int64), sold (bool), tags (list<item: string>)" in lcmd("info", shop)[1]


def test_an_update_must_fit_the_type(shop):
    misfits = {"sold": ["unknown", 2], "about.stock": [2.5, "many", True, [1], 2**63]}
    for name, values in (misfits | {"about.kind": [7], "day": ["2025-01-01 12:00"]}).items():
        for value in values:
            with pytest.raises(LcmdError, match=f"{name} is of the type .* item '3' has"):
                lcmd_dask.update(shop, attributes={name: {2: None, 3: value}})
    fitting = {"sold": {1: 1, 0: "no"}, "about": {2: {"stock": 7.0}}, "tags": {2: "z"}}
    index = lcmd_dask.update(shop, attributes=fitting)
    assert index.info()["generation"] == 2 and passing(index, {"sold": True}) == [1, 2, 4]
    assert passing(index, {"about.stock": 7, "about.kind": "a", "tags": "z"}) == [2]
    table = pq.read_table(file := shop.parent / "items.parquet")
    pq.write_table(table.set_column(2, "sold", pa.array(["yes"] * 5 + ["soon"])), file)
    with pytest.raises(LcmdError, match="item '5' has 'soon'"):
        lcmd_dask.update(shop, file)


def test_an_attribute_without_values_takes_the_type_of_its_first(tmp_path):
    lcmd_dask.index(X, tmp_path, attributes={"price": [None] * 6})
    assert passing(Index(tmp_path), {"price": {"<": 3}}) == []
    index = lcmd_dask.update(tmp_path, attributes={"price": {1: 2.5}})
    assert passing(index, {"price": {"<": 3}}) == [1]


def test_a_padded_partition_is_a_number(tmp_path, build):
    frame = pd.DataFrame({"id": range(6), "v": list(X), "month": ["07", "11"] * 3})
    frame.to_parquet(tmp_path / "items", partition_cols=["month"])
    index = build(tmp_path / "items", attributes="month")
    assert all(passing(index, {"month": month}) == [0, 2, 4] for month in (7, "7", "07"))


def forget_types(store):
    """Make a store's record that of format 2."""
    file = next(store.glob("generations/*/zarr.json"))
    record = json.loads(file.read_text())
    for key in ("attribute_types", "lists", "frame_index", "checksum"):
        del record["attributes"][key]
    file.write_text(json.dumps(record))


def test_the_untyped_attributes_of_format_2_are_migrated(tmp_path):
    texts = {"price": ["1,5", "2", "", "30,25", "2", "2"], "sold": ["Yes", "no"] * 3}
    lcmd_dask.index(X, tmp_path, attributes=texts | {"zip": ["007", "7"] * 3, "n": ["1,200"] * 6})
    forget_types(tmp_path)
    types = {"price": "double", "sold": "bool", "zip": "string", "n": "string"}
    where = {"price": {"<": 10}, "sold": "true", "zip": "007", "n": "1,200"}
    assert Index(tmp_path).info()["attribute_types"] == types
    assert passing(Index(tmp_path), where) == [0, 4]
    assert lcmd_dask.update(tmp_path, attributes={"price": {0: 1.5}}).info()["generation"] == 1
    with pytest.raises(LcmdError, match="item '0' has 'free'"):
        lcmd_dask.update(tmp_path, attributes={"price": {0: "free"}})
    index = lcmd_dask.update(tmp_path, attributes={"price": {2: 0.5}})
    assert index.info()["change"]["attributes"] == 1 and passing(index, where) == [0, 2, 4]
    assert {n: t["type"] for n, t in snapshot_of(index).record["attribute_types"].items()} == types
    lcmd_dask.rollback(tmp_path)
    assert passing(Index(tmp_path), where) == [0, 4]


@pytest.mark.parametrize(
    "values",
    [[1, 2], ["-", "2"], ["none", "yes"], ["[0, 1]", "[1, 2]"], ["01/02/2024", "13/04/2024"]],
)
def test_an_older_store_filters_as_before_and_sees_no_change(tmp_path, values):
    lcmd_dask.index(X, tmp_path, attributes={"a": values * 3})
    forget_types(tmp_path)
    assert passing(Index(tmp_path), {"a": values[0]}) == [0, 2, 4]
    assert lcmd_dask.update(tmp_path, X, attributes={"a": values * 3}).info()["generation"] == 1


@pytest.mark.parametrize("tag", ["😀", '12" vinyl', "men's", "a [b]", "back\\slash", "a, b"])
@pytest.mark.parametrize("spell", [json.dumps, repr, lambda tags: repr([*np.array(tags)])])
def test_printed_lists_keep_every_character(tag, spell):
    cells = pa.array([spell(["x"]), spell([tag, "x"])], pa.large_string())
    assert rows_passing(Column("", cells, untyped=True), tag) == [1]


@pytest.mark.parametrize("cells", [["[deleted]", "[removed]"], ["NA", "3"], ["none", "3"]])
def test_a_cell_passes_a_filter_for_its_own_text(cells):
    column = Column("", pa.array(cells, pa.large_string()), untyped=True)
    assert rows_passing(column, cells[0]) == [0]


def test_milliseconds_that_are_typed_as_seconds_are_refused():
    with pytest.raises(LcmdError, match="item '1' has a time outside the years"):
        rows_passing(Column("", pa.array([0, 1_700_000_000_000], pa.timestamp("s"))), None)
