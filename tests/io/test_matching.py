"""Values reach the items that they are for, whatever their keys are called."""

import json

import numpy as np
import pandas as pd
import pytest

import lcmd_dask
from lcmd_dask import LcmdError
from tests.io.test_labels import names_of
from tests.support.samples import blobs

X, CLASSES = blobs(24)
NAMES = [f"p{number}" for number in range(24)]
ROWS = [str(number) for number in range(24)]
LABELS = [["cat", "dog", "big owl"][number % 3] for number in range(24)]
ORDER = np.random.default_rng(1).permutation(24)


def shuffled(**columns):
    return pd.DataFrame(columns).iloc[ORDER].reset_index(drop=True)


def passing(index, **filters):
    return sorted(filter(None, index.query(X[0], top=24, **filters).items[0]))


@pytest.mark.parametrize("ids", [NAMES, ROWS], ids=["names", "numbers"])
@pytest.mark.parametrize("others", [{}, {"user_id": "u"}, {"name": LABELS}, {"camera_id": 1}])
@pytest.mark.parametrize("key", ["Specimen", "photo_id"])
def test_the_key_is_the_column_that_names_the_items(tmp_path, key, others, ids):
    frame = shuffled(**others, **{key: ids}, label=LABELS)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for labels in (frame, frame.to_dict("list"), tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert names_of(labels, ids) == LABELS


@pytest.mark.parametrize("ids", [NAMES, ROWS], ids=["names", "numbers"])
@pytest.mark.parametrize(
    ("name", "line"), [("a.csv", "{0},{1}"), ("a.csv", "{1},{0}"), ("a.txt", "{0} {1}")]
)
def test_keys_without_a_header(tmp_path, ids, name, line):
    (tmp_path / name).write_text("\n".join(line.format(ids[n], LABELS[n]) for n in ORDER))
    assert names_of(tmp_path / name, ids) == LABELS


def test_keys_in_arrays_and_indexes(tmp_path):
    frame = shuffled(item=NAMES, label=LABELS)
    np.savez(tmp_path / "a.npz", ids=[*frame.item], labels=[*frame.label])
    pd.Series(LABELS, NAMES).iloc[ORDER].to_csv(tmp_path / "a.csv")
    beside_cameras = frame.set_index("item").rename_axis(None).assign(camera_id=3)
    for labels in (tmp_path / "a.npz", tmp_path / "a.csv", beside_cameras):
        assert names_of(labels, NAMES) == LABELS


def test_attributes_and_sets_of_ids_find_their_keys_too(tmp_path):
    table = shuffled(product=NAMES, price=range(24))
    index = lcmd_dask.index(X, tmp_path, ids=NAMES, attributes=table)
    assert passing(index, where={"price": 3}) == passing(index, where={"product": "p3"}) == ["p3"]
    index = lcmd_dask.update(tmp_path, attributes=shuffled(code=NAMES, price=range(1, 25)))
    assert passing(index, where={"price": 3}) == ["p2"]
    chosen = pd.DataFrame({"sku": ["p1", "p2", "p3"], "name": ["p7", "hat", "cap"]})
    assert passing(index, allowed=chosen) == ["p1", "p2", "p3"]
    assert set(NAMES) - set(lcmd_dask.update(tmp_path, remove=chosen).ids) == {"p1", "p2", "p3"}
    with pytest.raises(LcmdError, match="not a mask"):
        passing(index, allowed={"p4": True, "p5": False})


def test_numbers_that_could_be_keys_or_an_attribute_are_refused(build):
    with pytest.raises(LcmdError, match="'rank' could hold ids or values"):
        build(X, attributes=shuffled(rank=range(24), kind=LABELS))


def test_keys_that_count_from_one_are_refused_for_row_numbers():
    with pytest.raises(LcmdError, match="numbers the items from 1"):
        names_of(dict(enumerate(LABELS, 1)), ROWS)


def test_whole_floats_find_the_ids_that_an_older_store_spelt_as_floats():
    assert names_of({1.0: "a", 1.5: "b"}, ["1.5", "1.0", "2.0"]) == ["b", "a", None]


def test_the_columns_of_a_shuffled_frame_stay_together(tmp_path):
    frame = pd.DataFrame({"vector": list(X), "label": CLASSES, "price": range(24)}).iloc[ORDER]
    index = lcmd_dask.index(frame[["vector"]], tmp_path, attributes={"price": frame.price})
    assert passing(index, where={"price": frame.price.iloc[5]}) == ["5"]
    for scored in (index, lcmd_dask.cluster(frame[["vector"]], 6)):
        assert scored.evaluate(frame.label) == scored.evaluate(frame.label.to_numpy())
    with pytest.raises(LcmdError, match="not that of the DataFrame"):
        index.evaluate(frame.label.iloc[::-1])
    with pytest.raises(LcmdError, match="not that of the DataFrame"):
        lcmd_dask.update(tmp_path, attributes={"price": frame.price[:3]})
    index = lcmd_dask.update(tmp_path, attributes={"price": frame.price + 100})
    assert passing(index, where={"price": frame.price.iloc[5] + 100}) == ["5"]


def test_vectors_in_a_json_object_keep_its_keys(tmp_path, build):
    rows = {
        n: dict(zip("abcdefgh", row, strict=True)) for n, row in zip(NAMES, X.tolist(), strict=True)
    }
    (tmp_path / "v.json").write_text(json.dumps(rows))
    assert build(tmp_path / "v.json").ids.tolist() == NAMES
