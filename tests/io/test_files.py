"""Every kind of file gives what its numbers give in memory."""

import zipfile

import dask.array as da
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import zarr

from lcmd_dask import LcmdError
from lcmd_dask.images.catalogue import is_manifest
from lcmd_dask.io.columns import read_row_ids
from lcmd_dask.io.labels import read_labels
from lcmd_dask.io.vectors import input_name, open_source
from tests.support.samples import assert_same_lists, blobs, overlap

X, LABELS = blobs(700)
IDS = [f"{number:03d}" for number in range(700)]


def parquet(path, /, row_group_size=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def contents(value, metric=None):
    """An input's numbers, read in blocks that fit no file's own, and its ids."""
    source = open_source(value, "array", metric)
    values = np.vstack(list(source.blocks(range(source.shape[0]), 64)))
    assert values.shape == source.shape
    return values, None if (ids := source.ids()) is None else list(ids)


def saved(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.slow
def test_zarr_dask_and_parquet_read_as_numpy_does(build, tmp_path):
    expected = build(X)
    on_disk = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(90, 3))
    fixed = pa.FixedSizeListArray.from_arrays(X.ravel(), 8)
    for same in [
        tmp_path / "x.zarr",
        on_disk,
        da.from_array(X, chunks=(111, 5)),
        parquet(tmp_path / "a #é, 'x'.PARQUET", 300, vector=list(X)),
        parquet(tmp_path / "b.parquet", 70, vector=fixed),
    ]:
        assert_same_lists(build(same), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "candidates"])
def test_the_same_ids_in_another_order_are_aligned(build, tmp_path, mode):
    order = np.random.default_rng(0).permutation(700)
    first = parquet(tmp_path / "a.parquet", ID=IDS, v=list(X))
    second = parquet(tmp_path / "b.parquet", id=np.array(IDS)[order], v=list(X[order, :4]))
    index = build([first, second], mode=mode)
    assert list(index.ids) == IDS
    # The second file's centre comes from other rows, so its values round differently.
    assert overlap(index.ranks()[0], build([X, X[:, :4]], mode=mode).ranks()[0]) > 0.99


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["a", "b", "a"], "v": [[1.0]] * 3}, "rows 0 and 2 share the id 'a'"),
        ({"id": ["a", None, "c"], "v": [[1.0]] * 3}, "row 1 has no id"),
        ({"id": ["a", "b", "x"], "v": [[1.0]] * 3}, "lacks the id 'c'"),
        ({"v": [[1.0], [1.0, 2.0], [3.0]]}, "row 1 has 2 values"),
        ({"v": [[1.0], [2.0], None]}, "row 2 has 0 values"),
        ({"v": [[1.0], [None], [2.0]]}, "row 1 has a NaN"),
        ({"v": [[1.0]] * 3, "w": [[1.0]] * 3}, "several"),
    ],
)
def test_a_faulty_parquet_file_is_named(build, tmp_path, columns, message):
    good = parquet(tmp_path / "good.parquet", id=["a", "b", "c"], v=[[1.0], [2.0], [4.0]])
    with pytest.raises(LcmdError, match=f"bad.parquet: .*{message}"):
        build([good, parquet(tmp_path / "bad.parquet", **columns)])


def test_a_faulty_npy_file_is_named(build, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}]] * 3))
    np.save(tmp_path / "flat.npy", X[:, 0])
    np.save(tmp_path / "cut.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-100])
    (tmp_path / "empty.npy").touch()
    causes = {"objects": "object", "flat": "shape", "cut": "truncated", "empty": "not a .npy"}
    for name, cause in {**causes, "absent": "no such file"}.items():
        with pytest.raises(LcmdError, match=f"{name}.npy: .*{cause}"):
            build(tmp_path / f"{name}.npy")


def test_pickled_zarr_chunks_are_never_loaded(build, tmp_path):
    from numcodecs import Pickle

    zarr.create_array(tmp_path / "x", shape=(9, 2), dtype="f4", zarr_format=2, filters=[Pickle()])
    with pytest.raises(LcmdError, match="pickle"):
        build(tmp_path / "x")


def test_repeated_stems_are_numbered(build, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "x.npy", X[:30])
    index = build([tmp_path / "a/x.npy", tmp_path / "b/x.npy"], weights={"x-2": 3})
    assert {m["name"]: m["weight"] for m in index.info()["measures"]} == {"x-1": 0.25, "x-2": 0.75}


@pytest.mark.parametrize("mode", ["exact", "candidates"])
def test_exports_hold_the_lists(build, tmp_path, mode):
    index = build(X, ids=IDS, top=7, mode=mode)
    index.export(tmp_path / "ranks.parquet")
    index.export(tmp_path / "ranks.csv")
    table = pq.read_table(tmp_path / "ranks.parquet")
    types = pyarrow.csv.ConvertOptions(column_types=table.schema)
    assert pyarrow.csv.read_csv(tmp_path / "ranks.csv", convert_options=types) == table
    items, scores = index.ranks()
    assert table.sort_by("query").to_pydict() == {
        "query": list(np.repeat(IDS, 7)),
        "rank": [*range(1, 8)] * 700,
        "item": list(index.ids[items].ravel()),
        "score": list(scores.ravel()),
    }


def test_a_spreadsheet_will_not_run_an_id(build, tmp_path):
    build(X[:3], ids=["=1+1", "@x", "plain"]).export(tmp_path / "ranks.csv")
    queries = pyarrow.csv.read_csv(tmp_path / "ranks.csv")["query"].to_pylist()
    assert set(queries) == {"'=1+1", "'@x", "plain"}


@pytest.mark.parametrize(
    "text",
    [
        "item,label\n007,cat\n7,dog\n=x,cat\n",
        "\ufeffMy labels;;\r\n\r\nLabel;Note; ITEM \r\ncat;;007\r\n;;\r\ndog;a,b;7\r\ncat;;'=x\r\n",
        'id\tclass\n"007"\t cat \n7\tdog\n=x\tcat\nelsewhere\tbird',
    ],
)
def test_labels_read_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    ids = np.array(["7", "007", "=x", "8"], object)
    assert list(read_labels(tmp_path / "labels.csv", ids)[0]) == [0, 1, 1, -1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"0,cat,x\n1,dog,y\n", "needs a header"),
        (b"item,label\n0,cat\n0,dog\n", "two different labels"),
        (b"item,label\n0,cat\n,dog\n", "line 3 has no item"),
        (b"item,label\n0,\n1\n", "has no labels"),
        (b"item,label\n", "has no rows"),
        (b"item,label\n0,big,cat\n", "line 2 has 3 cells"),
        (b"item,label\nx,cat\n", "none of its items"),
        (b"item,label\n0,caf\xe9\n", "not UTF-8"),
    ],
)
def test_faulty_labels_are_explained(tmp_path, text, message):
    (tmp_path / "labels.csv").write_bytes(text)
    with pytest.raises(LcmdError, match=f"labels.csv: .*{message}"):
        read_labels(tmp_path / "labels.csv", np.array(["0", "1"], object))


def test_labels_come_from_any_kind_of_file(tmp_path):
    ids = np.array(["cat/1.jpg", "dog/a:b.jpg", "cat/2.jpg"], object)
    names = ["cat", "dog", "cat"]
    np.save(tmp_path / "labels.npy", names)
    scipy.io.savemat(tmp_path / "set.mat", {"Y": np.array(names, object), "other": [1.0, 2, 3]})
    for labels in [
        tmp_path,
        tmp_path / "labels.npy",
        f"{tmp_path}/set.mat:Y",
        parquet(tmp_path / "labels.parquet", Class=names[::-1], File_Name=list(ids[::-1])),
        saved(tmp_path / "classes.txt", "cat/2.jpg:cat\r\ndog/a:b.jpg:dog\n\ncat/1.jpg:cat\n"),
        saved(tmp_path / "lines.txt", "cat\ndog\ncat\n"),
    ]:
        classes, found = read_labels(labels, ids)
        assert [found[number] for number in classes] == names


def test_accents_match_however_they_are_composed():
    labels = {"caf\u00e9": "e\u0301", "b": "\u00e9"}
    assert list(read_labels(labels, np.array(["cafe\u0301", "b"], object))[0]) == [0, 0]


def test_an_empty_label_leaves_its_item_unlabelled(tmp_path):
    ids = np.array(["0", "1"], object)
    assert list(read_labels(saved(tmp_path / "l.csv", "item,label\n0,\n1,a"), ids)[0]) == [-1, 0]
    with pytest.raises(LcmdError, match="subfolders"):
        read_labels(tmp_path, ids)


def test_ids_come_from_any_kind_of_file(tmp_path):
    ids = ["007", "a, b.png", "=x"]
    np.save(tmp_path / "ids.npy", ids)
    for file in [
        tmp_path / "ids.npy",
        saved(tmp_path / "lists.txt", "007\r\na, b.png\r\n=x\r\n\r\n"),
        saved(tmp_path / "bare.csv", '007\n"a, b.png"\n\'=x\n'),
        saved(tmp_path / "ids.csv", "Class;ID\n1;007\n1;a, b.png\n2;=x\n"),
        parquet(tmp_path / "ids.parquet", id=ids),
    ]:
        assert list(read_row_ids(file)) == ids


def test_a_manifest_is_told_from_vectors(tmp_path):
    assert is_manifest(saved(tmp_path / "a.csv", "Id;File Path;Width\n1;a.jpg;640\n"))
    assert is_manifest(parquet(tmp_path / "a.parquet", id=[1], path=["a.jpg"]))
    assert not is_manifest(saved(tmp_path / "b.csv", "id,x,y\na,1,2\n"))
    assert not is_manifest(saved(tmp_path / "c.csv", "path" + ",x" * 9 + "\na.jpg" + ",1" * 9))
    assert not is_manifest(parquet(tmp_path / "b.parquet", path=["a.jpg"], vector=[[1.0]]))


SMALL = [[1.5, -2], [1200.25, 0.003], [4, 5.125]]
NAMES = ["007", "7", "a b"]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("1.5,-2\n1200.25,3e-3\n4,5.125", None),
        ("# x y\n 1.5   -2 \n 1200.25 \t 0.003\n 4 5.125\n", None),
        ("x\ty\r\n1,5\t-2\r\n1200,25\t0,003\r\n4\t5,125\r\n", None),
        ("My vectors\n\n1.5, -2\n1200.25, 0.003\n4, 5.125\n", None),
        ("0,1\n1.5,-2\n1200.25,0.003\n4,5.125\n", None),
        ("label,x,y\n3,1.5,-2\n3,1200.25,0.003\n4,4,5.125\n", None),
        ("1.5,-2,cat\n1200.25,0.003,cat\n4,5.125,dog\n", None),
        (",0,1\n0,1.5,-2\n1,1200.25,0.003\n2,4,5.125\n", ["0", "1", "2"]),
        ("1,1.5,-2\n2,1200.25,0.003\n3,4,5.125\n", ["1", "2", "3"]),
        ("007,1.5,-2\n7,1200.25,0.003\na b,4,5.125\n", NAMES),
        ('"x" "y"\n"a" 1.5 -2\n"b" 1200.25 0.003\n"c d" 4 5.125\n', ["a", "b", "c d"]),
        ("x,y,Photo_ID,note\n1.5,-2,007,hi\n1200.25,0.003,7,\n4,5.125,a b,\n", NAMES),
        (
            "\ufeffsep=;\r\nExport 2024;;;\r\n;;;\r\n; ID ;X;Y;\r\n;007;1,5;-2;\r\n;;;\r\n"
            ';7;"1200,25";3,00E-03;\r\n;a b;4;5,125;\r\n;;;\r\n',
            NAMES,
        ),
    ],
)
def test_a_table_of_numbers_reads_the_same_however_it_was_saved(tmp_path, text, ids):
    values, found = contents(saved(tmp_path / "v.CSV", text))
    assert (values.tolist(), found) == (SMALL, ids)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("id,x,y\n", "has no rows"),
        ("id,x,y\na,1,\nb,2,3\nc,4,5\n", "line 2, column 'y'.* is empty"),
        ("1,,\n1,2.5,3\n4,5,6\n", "line 1, column 2.* is empty"),
        ("a,NA,NA\nb,2,3\nc,4,5\n", "'NA' .line 1"),
        ("x,y\n1.5,2\n3,#DIV/0!\n", "line 3, column 'y'"),
        ("x,y\n1.5,2\n3,inf\n", "line 3, column 'y'.* not a finite"),
        ("id,x,y\na,1,12%\nb,2,13%\n", "'12%' .line 2"),
        ("x,y\n1.5,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        ("id,x\na,1\n,2\n", "line 3 has no id"),
        ("x;y\n1,5;2\n1.200;3\n", "one decimal mark"),
        ('x,y\n"1,200",2\n15,3\n', "decimals or thousands"),
        ("id,x\na,1\nb,2\nTotal,3\n", "line 4 is a row of totals"),
        ("".join(f"{n * n + 50},0.5,1\n" for n in range(9)), "could hold ids or values"),
        ("x,y\n1,2\n".encode("utf-16"), "not UTF-8"),
        pytest.param("0," * 300_000 + "0", "the limit is 262,144", id="wide"),
        pytest.param("0" * (17 << 20), "line 1 is longer than", id="long"),
    ],
)
def test_a_faulty_table_of_numbers_is_explained(tmp_path, text, message):
    with pytest.raises(LcmdError, match=f"v.csv: .*{message}"):
        contents(saved(tmp_path / "v.csv", text))


def test_a_long_table_is_read_to_its_end(tmp_path):
    values = np.random.default_rng(0).normal(size=(3000, 100))
    np.savetxt(tmp_path / "long.txt", values)
    np.testing.assert_array_equal(contents(tmp_path / "long.txt")[0], values)


@pytest.mark.parametrize(
    "text",
    [
        ",007,8,9\n007,0,1,2\n8,1,0,3.5\n9,2,3.5,0\n",
        "id;9;007;8\n007;2;0;1\n8;3,5;1;0\n9;0;2;3,5\n",
    ],
)
def test_a_matrix_takes_its_ids_from_its_margins(tmp_path, text):
    values, ids = contents(saved(tmp_path / "m.csv", text))
    assert (values.tolist(), ids) == ([[0, 1, 2], [1, 0, 3.5], [2, 3.5, 0]], ["007", "8", "9"])


def test_a_matrix_that_counts_up_has_no_header_and_no_ids(tmp_path):
    line = np.abs(np.arange(12) - np.arange(12)[:, None])
    np.savetxt(tmp_path / "m.txt", line, "%d")
    values, ids = contents(tmp_path / "m.txt")
    assert (values.tolist(), ids) == (line.tolist(), None)


def test_archives_and_sparse_vectors_read_as_numpy_does(tmp_path):
    np.savez(tmp_path / "a.npz", features=np.asfortranarray(X), ids=IDS, labels=LABELS)
    np.savez_compressed(tmp_path / "b.npz", first=X + 1, second=X)
    scipy.io.savemat(tmp_path / "c.mat", {"X": X, "y": LABELS, "names": np.array(IDS, object)})
    views = np.empty(2, object)
    views[:] = [X[:, :2], scipy.sparse.csc_array(X)]
    scipy.io.savemat(tmp_path / "d.mat", {"X": views}, do_compression=True)
    scipy.sparse.save_npz(tmp_path / "e.npz", scipy.sparse.coo_array(X))
    # Version 7.3 is HDF5 behind MATLAB's header, with every array transposed.
    with h5py.File(tmp_path / "f.mat", "w", userblock_size=512) as file:
        file["X"] = X.T
    with (tmp_path / "f.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    parquet(tmp_path / "g.parquet", id=IDS, label=LABELS, **{f"x{n}": X[:, n] for n in range(8)})
    named = {"a.npz": IDS, "c.mat": IDS, "g.parquet": IDS}
    for name in [*named, "b.npz:second", "d.mat:X{2}", "e.npz", "f.mat"]:
        values, ids = contents(f"{tmp_path}/{name}")
        np.testing.assert_array_equal(values, X)
        assert ids == named.get(name)
    assert [input_name(name) for name in ("in/b.npz", "in/b.npz:second")] == ["b", "second"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")] * 700)
    np.savez(tmp_path / "ids.npz", x=X, ids=trap)
    np.savez(tmp_path / "sparse.npz", format="csr", shape=(1, 1), data=trap)
    np.save(tmp_path / "labels.npy", trap)
    saved(tmp_path / "x.pkl", b".")
    for name in ("ids.npz", "sparse.npz", "x.pkl"):
        with pytest.raises(LcmdError, match=f"{name}.*pickle"):
            contents(tmp_path / name)
    with pytest.raises(LcmdError, match="pickle"):
        read_labels(tmp_path / "labels.npy", np.array(IDS, object))
    assert not (tmp_path / "sprung").exists()


def test_a_faulty_archive_is_named(tmp_path):
    np.savez(tmp_path / "two.npz", a=X, b=X)
    saved(tmp_path / "cut.npz", (tmp_path / "two.npz").read_bytes()[:999])
    saved(tmp_path / "text.mat", "not MATLAB's " * 20)
    parts = {"data": [1.0], "indices": [99], "indptr": [0, 1, 1]}
    np.savez(tmp_path / "sparse.npz", format="csr", shape=(2, 3), **parts)
    # Only a header: the limit must be seen before anything is unpacked.
    with zipfile.ZipFile(tmp_path / "wide.npz", "w") as archive, archive.open("x.npy", "w") as x:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**7)}
        np.lib.format.write_array_header_1_0(x, header)
    for name, cause in {
        "two.npz": "pick one, as .*two.npz:a",
        "two.npz:c": "no array called 'c'",
        "cut.npz": "not readable",
        "text.mat": "not readable",
        "sparse.npz": "damaged",
        "wide.npz": "the limit is",
    }.items():
        with pytest.raises(LcmdError, match=f"{name.split(':')[0]}: .*{cause}"):
            contents(f"{tmp_path}/{name}")


def test_shards_are_joined_in_natural_order(tmp_path):
    arrays, tables = tmp_path / "arrays", tmp_path / "tables.parquet"
    for folder in (arrays, tables):
        folder.mkdir()
        (folder / "_SUCCESS").touch()
        (folder / "._1.npy").touch()
    for number, rows in zip((1, 2, 9, 10), np.split(np.arange(700), [5, 5, 400]), strict=True):
        np.save(arrays / f"part-{number}.npy", X[rows])
        vectors = pa.array(list(X[rows]), pa.list_(pa.float64()))
        parquet(tables / f"part-{number}.parquet", 90, id=np.array(IDS)[rows], v=vectors)
    for folder, ids in ((arrays, None), (tables, IDS)):
        assert contents(folder)[1] == ids
        np.testing.assert_array_equal(contents(folder)[0], X)
        np.testing.assert_array_equal(open_source(folder, "").read(range(3, 555)), X[3:555])
    np.save(arrays / "part-11.npy", X[:, :3])
    with pytest.raises(LcmdError, match=r"part-11.npy: has 3 dimensions"):
        contents(arrays)
