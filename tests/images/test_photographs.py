"""No photograph goes missing unheard."""

import io

import numpy as np
import pytest
from PIL import Image

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.filesystem import Folder
from lcmd_dask.images import decoder
from lcmd_dask.images.decoder import decode_image, decode_rgba
from tests.support.pictures import save, scene, scenes


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_a_phones_largest_jpeg_is_decoded_small():
    found = decode_image(encoded(Image.new("L", (12_000, 9000), 90), "JPEG"), 512)
    assert (found.width, found.height, found.pixels.shape) == (12_000, 9000, (384, 512, 4))


def test_a_jpeg_may_lack_its_end_marker_and_no_more():
    data = encoded(scene(0), "JPEG")
    np.testing.assert_array_equal(decode_rgba(data[:-2]), decode_rgba(data))
    with pytest.raises(UnusableImageError, match="truncated"):
        decode_rgba(data[:-100])


def test_faulty_exif_does_not_spoil_an_image():
    entries = b"\x01\x12\0\x03\0\0\0\x01\0\x06\0\0" + b"\x01\x1a\0\x02\0\0\0\x03ab\0\0"
    turned = encoded(scene(0), "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + entries + bytes(4))
    assert decode_image(turned)[1:3] == decode_rgba(turned).shape[1::-1] == (144, 192)
    assert decode_rgba(encoded(scene(0), "PNG", exif=b"Exif\0\0not a header")).shape == (
        144,
        192,
        4,
    )


def test_heic_is_read_or_its_extra_is_named(monkeypatch):
    import pillow_heif

    pillow_heif.from_pillow(scene(0)).save(file := io.BytesIO(), quality=90)
    assert np.abs(decode_rgba(file.getvalue())[..., :3] - np.asarray(scene(0), int)).mean() < 4
    monkeypatch.setattr(decoder, "_register_heif", lambda: False)
    with pytest.raises(UnusableImageError, match=r"lcmd-dask\[heic\]"):
        decode_rgba(file.getvalue())


@pytest.mark.parametrize(("factor", "offset"), [(16, 0), (2, 290), (1, 30_000)])
def test_deep_greys_keep_their_contrast(factor, offset):
    grey = np.asarray(scene(0).convert("L")).astype(np.uint16)
    shown = decode_rgba(encoded(Image.fromarray(grey * factor + offset), "TIFF"))[..., 0]
    assert np.ptp(shown) > 100 and np.corrcoef(shown.ravel(), grey.ravel())[0, 1] > 0.999


def test_raw_files_are_listed_and_bins_are_counted(build, tmp_path, place):
    folder = scenes(tmp_path / "local", 3)
    save(scene(4), folder / "stereo.mpo", save_all=True, append_images=[scene(5)])
    save(scene(6), folder / "raw.DNG", format="TIFF")
    for name in ("#recycle/p1.png", "a/@eaDir/p2.png/THUMB.jpg", ".Trash-1000/p0.png"):
        save(scene(1), folder / name)
    for file in filter(lambda path: path.is_file(), [*folder.rglob("*")]):
        Folder.at(place).put(f"photos/{file.relative_to(folder)}", file.read_bytes())
    index = build(f"{place}/photos", measures="colour")
    assert index.ids.tolist() == ["p0.png", "p1.png", "p2.png", "stereo.mpo"]
    assert "camera raw" in index.skipped()["raw.DNG"]
    assert "passed over 3 bins and thumbnail folders" in index.info()["read"][0]


def test_a_manifest_from_windows(build, tmp_path):
    scenes(tmp_path / "sub", 2)
    (tmp_path / "m.csv").write_text("path\nsub\\p0.png\n.\\sub\\p1.png\n")
    assert len(build(tmp_path / "m.csv", measures="colour")) == 2
