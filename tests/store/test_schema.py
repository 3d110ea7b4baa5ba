"""Every table and key that a store saves is declared. test_saved_keys.py pins their names."""

import shutil
from typing import get_type_hints

import pytest

import lcmd_dask
from lcmd_dask.filesystem import Folder
from lcmd_dask.store import Snapshot, schema
from lcmd_dask.store.transaction import open_draft
from tests.support.samples import blobs
from tests.support.services import ROOT


@pytest.fixture
def snapshots(tmp_path):
    """Every generation of the released stores, and of one that is made now."""
    shutil.unpack_archive(ROOT / "tests/stores/format-1.zip", tmp_path)
    vectors, store = blobs(400)[0], tmp_path / "new"
    lcmd_dask.index({"a": vectors[:390], "b": vectors[:390, :3]}, store)
    lcmd_dask.cluster(store, 3, method="affinity")
    lcmd_dask.update(store, add={"a": vectors[390:], "b": vectors[390:, :3]}, remove=[0])
    records = sorted(tmp_path.glob("**/generations/*/zarr.json"))
    assert len({record.parents[2] for record in records}) > 1
    return [Snapshot.open(Folder.at(each.parents[2]), int(each.parent.name)) for each in records]


def test_every_table_and_key_is_declared(snapshots):
    for snapshot in snapshots:
        assert snapshot.record.keys() <= get_type_hints(schema.GenerationRecord).keys()
        for name, table in snapshot.tables.items():
            assert table.dtype == schema.table_spec(name).dtype
            if schema.table_spec(name).holds_rows:
                assert table.read().max() < snapshot.n_rows


def test_two_stages_cannot_share_a_journal(tmp_path):
    with open_draft(Folder.at(tmp_path), [], 0) as draft:
        draft.open_journal("graph")
        with pytest.raises(AssertionError, match="two stages"):
            draft.open_journal("graph")
