"""The registry of formats, and inputs that could be read in more than one way."""

import csv
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import lcmd_dask
from lcmd_dask import LcmdError
from lcmd_dask.io import formats
from lcmd_dask.io.columns import read_row_ids
from lcmd_dask.io.labels import read_labels
from tests.io.test_columns import read, saved, warned
from tests.io.test_containers import save_workbook
from tests.support.internals import tuned
from tests.support.samples import assert_same_lists, blobs

X = (blobs(40)[0] * 64).round() / 64
IDS = [f"2024-01-{number:02d}" for number in range(1, 29)] + [f"p{n}" for n in range(12)]
HEADER = ["id", *(f"f{number}" for number in range(8))]
ROWS = [[item, *row] for item, row in zip(IDS, X.tolist(), strict=True)]


def test_json_lines_fbin_and_workbooks_read_as_the_array(tmp_path):
    records = [{"id": item, "vec": row} for item, row in zip(IDS, X.tolist(), strict=True)]
    (tmp_path / "v.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
    (tmp_path / "v.json").write_text(json.dumps({each["id"]: each["vec"] for each in records}))
    save_workbook(tmp_path / "v.xlsx", [["My vectors"], [], HEADER, *ROWS])
    for name in ("v.jsonl", "v.json", "v.xlsx"):
        assert read(tmp_path / name) == (X.tolist(), IDS)
    data = np.array(X.shape, "<u4").tobytes() + X.astype("<f4").tobytes()
    (tmp_path / "v.fbin").write_bytes(data)
    assert read(tmp_path / "v.fbin") == (X.tolist(), None)
    (tmp_path / "v.fbin").write_bytes(data[:-4])
    with pytest.raises(LcmdError, match="truncated"):
        read(tmp_path / "v.fbin")


def test_a_workbook_gives_its_one_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"])
    sheet = book.create_sheet()
    for row in (["item", "label"], ["a", "cat"], ["b", None], ["c", 7.0]):
        sheet.append(row)
    sheet.merge_cells("B2:B3")
    book.save(tmp_path / "labels.xlsx")
    classes, names = read_labels(tmp_path / "labels.xlsx", ["a", "b", "c"])
    assert (classes.tolist(), names) == ([0, 0, 1], ["cat", "7"])
    book.copy_worksheet(sheet)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(LcmdError, match="keep only one"):
        read_labels(tmp_path / "labels.xlsx", ["a", "b", "c"])


@pytest.mark.parametrize("suffix", [*formats.FORMATS, ".bin", ".pt", ""])
def test_noise_under_any_suffix_is_refused_by_name(tmp_path, suffix):
    file = tmp_path / f"noise{suffix}"
    file.write_bytes(np.random.default_rng(0).bytes(2000))
    cause = {".bin": r"\.npy, .*\.parquet", ".dat": r"\.npy", "": r"\.npy", ".pt": "pickle"}
    for reader in (read, lambda file: read_labels(file, IDS)):
        with pytest.raises(LcmdError, match=f"noise{suffix}: .*{cause.get(suffix, '')}"):
            reader(file)


CELLS = st.text('ab ,;"\n', max_size=4).map(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=30), st.sampled_from(",;\t"))
def test_arrow_and_the_plain_parser_give_the_same_cells(tmp_path_factory, rows, separator):
    file = tmp_path_factory.mktemp("csv") / "t.csv"
    with file.open("w", newline="") as text:
        numbered = [[f"p{number}", *row] for number, row in enumerate(rows)]
        csv.writer(text, delimiter=separator).writerows([["id", "label", "note"], *numbered])
    for limit in (0, 100):
        with tuned(csv_chunk_characters=16, max_arrow_csv_columns=limit):
            table = formats.CSV_FORMAT.open(file, (), False)
            found = [table.column(name).values.fill_null("").to_pylist() for name in table.names]
        assert list(zip(*found[1:], strict=True)) == rows


def test_a_fault_far_down_a_file_is_named_by_its_line(tmp_path):
    lines = ["id,x,y", "", *(f"p{number},{number}.5,1" for number in range(50_000))]
    for bad, message in [("q,n/a,1", "line 40001, column 'x'"), (",1,1", "line 40001 has no id")]:
        lines[40_000] = bad
        (tmp_path / "v.csv").write_text("\n".join(lines))
        with pytest.raises(LcmdError, match=message):
            read(tmp_path / "v.csv")
    (tmp_path / "labels.csv").write_text('item,label\na,"cat\nb,dog\n')
    with pytest.raises(LcmdError, match=r"line 2 .*never closed"):
        read_labels(tmp_path / "labels.csv", ["a", "b"])


def test_only_a_row_that_adds_up_is_a_row_of_totals(tmp_path):
    frame, file = pd.DataFrame(ROWS, columns=HEADER).assign(size="small"), tmp_path / "v.csv"
    frame.loc[39, ["id", "size"]] = "total", "average"
    frame.to_csv(file, index=False)
    assert read(file)[0] == X.tolist()
    for name, row in {"Mean": X.mean(axis=0).round(2), "Summe": X.sum(axis=0)}.items():
        pd.DataFrame([*ROWS, [name, *row]], columns=HEADER).to_csv(file, index=False)
        with pytest.raises(LcmdError, match="line 42 is a row of totals"):
            read(file)


@pytest.mark.parametrize("count", [3, 12])
def test_a_small_matrix_is_read_as_a_large_one(build, count):
    assert build(cdist(X[:count], X[:count])).info()["measures"][0]["metric"] == "precomputed"


@pytest.mark.parametrize("layout", [{}, {"shards": (20, 8)}, {"zarr_format": 2}], ids=str)
def test_rows_in_missing_chunks_are_unusable(tmp_path, build, layout):
    values, written = X.copy(), {"write_empty_chunks": True}
    values[10:15] = 0
    zarr.create_array(tmp_path / "a", data=values, chunks=(5, 8), config=written, **layout)
    assert read(tmp_path / "a")[0] == values.tolist()
    zarr.create_array(tmp_path / "b", data=values, chunks=(5, 8), **layout)
    with pytest.raises(LcmdError, match="row 10 is unusable, as it lies in a missing chunk"):
        build(tmp_path / "b")


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_a_table_that_keeps_deleted_rows_is_refused(tmp_path, log):
    saved(tmp_path / "part-0.parquet", {"id": IDS, "label": [1] * 40, "v": list(X)})
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    for reader in (read, lambda folder: read_labels(folder, IDS)):
        with pytest.raises(LcmdError, match="also hold deleted rows"):
            reader(tmp_path)


BITS = blobs(120, width=64, spread=2)[0] > 0
PACKED = np.packbits(BITS, axis=1)
HAMMING = (BITS[:, None] != BITS).sum(axis=2)


def test_packed_bits_are_compared_by_the_hamming_distance(build, caplog, tmp_path):
    build(PACKED.astype(np.uint16).clip(0, 40).astype(np.uint8))
    assert not warned(caplog)
    build(PACKED)
    assert "metric='hamming'" in warned(caplog)
    index = lcmd_dask.index(PACKED[:110], tmp_path / "store", metric="hamming")
    assert_same_lists(index, build(BITS[:110], metric="hamming"))
    for queries in (PACKED[110:], PACKED[110:].view(np.int8), BITS[110:]):
        found = index.query(queries, top=5)
        exact = np.take_along_axis(HAMMING[110:], found.items.astype(int), axis=1)
        np.testing.assert_allclose(found.distances, exact, rtol=1e-4)
    index = lcmd_dask.update(tmp_path / "store", PACKED)
    assert (index.info()["change"]["added"], index.info()["change"]["changed"]) == (10, 0)
    with pytest.raises(LcmdError, match="neither a bit nor a byte"):
        build(X, metric="hamming")


def test_a_store_records_whether_its_lists_have_distances(build):
    rows = HAMMING.argsort(kind="stable")[:, 1:11]
    distances = np.tile(np.arange(1, 11), (120, 1)) + (np.arange(120) > 100)[:, None]
    index = build([distances, rows], metric="neighbours")
    assert index.outliers(top=3).num_rows == 3
    found = index.query((rows[0], distances[0]), top=3)
    assert len(found.queries) == 1 and np.nanmin(found.distances) == pytest.approx(1)
    with pytest.raises(LcmdError, match="without distances"):
        build(rows, metric="neighbours").outliers()


def test_lists_that_do_not_show_their_first_row_need_it_once(tmp_path, build):
    far_last = np.vstack([X, X[0] + 99])
    rows = cdist(far_last, far_last).argsort()[:, 1:6]
    with pytest.raises(LcmdError, match="`first_row=0` or `first_row=1`"):
        build(rows + 1, metric="neighbours")
    index = lcmd_dask.index(rows + 1, tmp_path / "store", metric="neighbours", first_row=1)
    assert_same_lists(index, build(rows, metric="neighbours"))
    assert lcmd_dask.update(tmp_path / "store", rows + 1).info()["generation"] == 1
    with_themselves = np.c_[:41, rows]
    assert_same_lists(build(with_themselves + 1), build(with_themselves))


@pytest.mark.parametrize("header", ["aid,1,2,3", "Results\n\nimg,nn0,nn1,nn2"])
@pytest.mark.parametrize("ids", [IDS, [str(100 + n) for n in range(40)]], ids=["text", "numbers"])
def test_a_header_above_ranked_lines_is_no_item(tmp_path, header, ids):
    lines = [",".join(ids[n] for n in row) for row in cdist(X, X).argsort()[:, :4]]
    (tmp_path / "top.csv").write_text("\n".join([header, *lines]))
    assert read(tmp_path / "top.csv", metric="neighbours")[1] == ids


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("header", [range(400, 416, 2), np.arange(8) / 2 + 400.5])
def test_wavelengths_are_a_header(tmp_path, header):
    assert read(write_rows(tmp_path / "v.csv", [["Sample", *header], *ROWS])) == (X.tolist(), IDS)


@pytest.mark.parametrize("word", ["id", "item"])
def test_an_id_that_is_spelt_like_a_heading_loses_no_rows(tmp_path, word):
    ids, counts = [*IDS[:5], word, *IDS[6:]], np.abs(X * 64).astype(int).tolist()
    rows = [[item, *row] for item, row in zip(ids, counts, strict=True)]
    assert read(write_rows(tmp_path / "v.csv", rows)) == (counts, ids)
    for listed in (ids, [f"{word} {number}" for number in range(9)]):
        (tmp_path / "ids.txt").write_text("\n".join(listed))
        assert list(read_row_ids(tmp_path / "ids.txt")) == listed


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ([["Total", *X.sum(axis=0)], *ROWS], 2),
        ([*ROWS, ["All", *X.sum(axis=0)]], 42),
        ([*ROWS, ["mean", *X.mean(axis=0)], ["sd", *X.std(axis=0)]], 42),
        ([*ROWS, ["", *X.sum(axis=0)]], 42),
    ],
    ids=["first", "margins", "two", "unnamed"],
)
def test_rows_of_totals_are_refused(tmp_path, rows, line):
    with pytest.raises(LcmdError, match=f"line {line} is a row of totals"):
        read(write_rows(tmp_path / "v.csv", [HEADER, *rows]))


def test_a_list_of_images_and_classes_is_not_vectors(tmp_path, build):
    (tmp_path / "train.txt").write_text("".join(f"{n}.jpg {n % 3}\n" for n in range(12)))
    with pytest.raises(LcmdError, match="this as `labels`"):
        build(tmp_path / "train.txt")
    assert len(build(tmp_path / "train.txt", metric="euclidean")) == 12
