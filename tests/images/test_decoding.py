import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lcmd_dask.errors import UnusableImageError
from lcmd_dask.images.decoder import MAX_PIXELS, PILLOW_FORMATS, decode_rgba

NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
BLOCKS = np.kron(NOISE[:2, :3], np.ones((16, 16, 1), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", PILLOW_FORMATS)
def test_every_format_gives_opaque_rgba(kind):
    rgba = decode_rgba(saved(Image.fromarray(BLOCKS), kind))
    assert rgba.shape == (32, 48, 4) and rgba.dtype == np.uint8
    assert (rgba[..., 3] == 255).all()
    np.testing.assert_allclose(rgba[8::16, 8::16, :3].astype(int), NOISE[:2, :3], atol=8)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(kind, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(BLOCKS)
    expected = np.rot90(decode_rgba(saved(image, kind)), quarter_turns)
    np.testing.assert_array_equal(decode_rgba(saved(image, kind, exif=exif)), expected)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    red = Image.new("CMYK", (16, 16), (0, 255, 255, 0))
    np.testing.assert_allclose(
        decode_rgba(saved(red, kind))[8, 8].astype(int), [255, 0, 0, 255], atol=2
    )


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_palette_with_a_transparent_entry(kind):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([9, 9, 9, 10, 200, 30])
    rgba = decode_rgba(saved(image, kind, transparency=0))
    assert rgba[0, 0, 3] == 0
    assert rgba[0, 1].tolist() == [10, 200, 30, 255]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled(kind):
    image = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], np.uint16))
    assert decode_rgba(saved(image, kind))[0, :, 0].tolist() == [0, 1, 128, 255]


def test_16_bit_grey_with_a_transparent_value():
    image = Image.fromarray(np.array([[300, 301]], np.uint16))
    assert decode_rgba(saved(image, transparency=300))[0, :, 3].tolist() == [0, 255]


def test_floats_run_from_0_to_1():
    image = Image.fromarray(np.array([[np.nan, -1, 0.2, 1]], np.float32))
    assert decode_rgba(saved(image, "TIFF"))[0, :, 0].tolist() == [0, 0, 51, 255]


@pytest.mark.parametrize("kind", PILLOW_FORMATS)
def test_a_truncated_file_is_unusable(kind):
    data = saved(Image.fromarray(NOISE), kind)
    with pytest.raises(UnusableImageError, match="truncated"):
        decode_rgba(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"item,label\n", "not a readable image"),
        (saved(Image.fromarray(NOISE), "EPS"), "not a readable image"),
    ],
    ids=["empty", "text", "postscript"],
)
def test_other_files_are_unusable(data, reason):
    with pytest.raises(UnusableImageError, match=reason):
        decode_rgba(data)


@pytest.mark.parametrize("height", [MAX_PIXELS // 8000 + 1, 15_000, 1_000_000])
def test_the_pixel_limit_is_read_from_the_header(height):
    data = bytearray(saved(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", 8000, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnusableImageError, match="64,000,000 pixels"):
        decode_rgba(bytes(data))


@given(st.sampled_from(PILLOW_FORMATS), st.integers(0, 300), st.integers(0, 255))
def test_a_damaged_byte_gives_pixels_or_a_reason(kind, at, value):
    data = bytearray(saved(Image.fromarray(NOISE), kind))
    data[at] = value
    try:
        assert decode_rgba(bytes(data)).shape[2] == 4
    except UnusableImageError as error:
        assert "\n" not in str(error)


def test_threads_that_decode_leave_the_callers_warnings_alone():
    Image.fromarray(np.zeros((600, 600, 3), np.uint8)).save(file := io.BytesIO(), "png")
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            list(pool.map(decode_rgba, [file.getvalue()] * 8))
            assert warnings.filters == before


@pytest.mark.filterwarnings("error")
def test_pillows_warnings_do_not_skip_an_image(monkeypatch):
    Image.new("RGB", (12, 12)).save(file := io.BytesIO(), "png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decode_rgba(file.getvalue()).shape == (12, 12, 4)
