"""Lists of ids against lists and dicts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcmd_dask import LcmdError, ids
from lcmd_dask.ids import IdList
from lcmd_dask.spill import TextSpool, sort_rows_on_disk
from tests.support.internals import tuned

texts = st.text('ab\0é"\n#', max_size=3)


@pytest.fixture(autouse=True, scope="module", params=["whole", "colliding"])
def _small_batches(request):
    """In the second round the first hash has only four values."""
    hashes = ids._hash_ids
    with (
        tuned(text_batch_size=4, max_text_bytes_in_memory=50),
        pytest.MonkeyPatch.context() as patch,
    ):
        if request.param == "colliding":
            patch.setattr(ids, "_hash_ids", lambda some: hashes(some) & [[3], [-1]])
        yield


@given(st.lists(texts, unique=True, max_size=30), st.lists(texts, max_size=30))
def test_ids_are_kept_and_found(known, asked):
    listed, marked = IdList(known).require_unique(), np.arange(len(known)) % 3 == 0
    assert list(listed) == list(listed.read()) == [listed[n] for n in range(len(listed))] == known
    assert list(listed[marked]) == known[::3]
    expected = [known.index(item) if item in known else -1 for item in asked]
    assert list(IdList(asked).positions_in(listed.build_index())) == expected
    assert (IdList(asked).digest == listed.digest) == (asked == known)


def test_a_repeated_id_is_named_with_its_rows():
    with pytest.raises(LcmdError, match="file: rows 2 and 9 share the id '2'"):
        IdList([*range(9), 2], "file").require_unique()


@given(st.lists(texts, max_size=30), st.data())
def test_texts_are_picked_in_any_order(known, data):
    places = data.draw(st.lists(st.integers(-1, len(known) - 1), max_size=40))
    expected = [[*known, ""][place] for place in places]
    assert list(TextSpool(known)[np.array(places, int)]) == expected
    with pytest.raises(IndexError):
        TextSpool(known)[len(known)]


@given(st.lists(st.tuples(st.text(max_size=3) | st.integers(0, 20).map(str), texts), max_size=30))
def test_rows_are_sorted_as_python_sorts_them(rows):
    TextSpool.fill_columns(both := [TextSpool(), TextSpool()], sort_rows_on_disk(rows, 2))
    assert list(zip(*both, strict=True)) == sorted(rows)
