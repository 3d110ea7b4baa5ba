"""Folders and manifests of images in a bucket."""

import lcmd_dask
from lcmd_dask.filesystem import Folder
from tests.pipeline.test_image_input import ODD_NAMES
from tests.support.pictures import column, photo, save, skipped
from tests.support.samples import assert_same_lists


def test_a_bucket_is_indexed_queried_and_updated_like_a_disk(s3, build, tmp_path):
    local, url, bucket = tmp_path / "photos", f"{s3}/photos", Folder.at(s3)
    for number, name in enumerate([*ODD_NAMES, ".hidden/a.png", "._a.png"]):
        bucket.put(f"photos/{name}", save(photo("red", number), local / name).read_bytes())
    bucket.put("photos/empty.png", b"")
    bucket.put("photos-2/other.png", b"")
    index = lcmd_dask.index(url, tmp_path / "store", measures="colour")
    assert list(index.ids) == sorted(ODD_NAMES) and list(skipped(index)) == ["empty.png"]
    assert_same_lists(index, build(local, measures="colour"))
    assert column(index, "image_paths")["LOUD.JPG"] == f"{url}/LOUD.JPG"
    assert index.query(f"{url}/{ODD_NAMES[3]}").queries[0] == ODD_NAMES[3]

    # An ETag stays when the same bytes are written again.
    bucket.put("photos/LOUD.JPG", (local / "LOUD.JPG").read_bytes())
    assert lcmd_dask.update(tmp_path / "store", url).info()["generation"] == 1
    bucket.put("photos/LOUD.JPG", (local / "._a.png").read_bytes())
    assert lcmd_dask.update(tmp_path / "store", url).info()["change"]["changed"] == 1

    lines = f"id,path\na,photos/{ODD_NAMES[3]}\nb,{url}/LOUD.JPG\nc,{local}/LOUD.JPG\nd,lost.png\n"
    bucket.put("list.csv", lines.encode())
    listed = build(f"{s3}/list.csv", measures="colour")
    assert list(listed.ids) == ["a", "b", "c"] and skipped(listed) == {"d": "no such file"}
