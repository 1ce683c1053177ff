"""Decoding and probing, against Pillow, OpenCV and tifffile."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from swin_dense.errors import DataError
from swin_dense.images import (
    from_pillow_with_nodata,
    match_channels,
    read_image,
    read_with_nodata,
    rle,
)
from swin_dense.images.orientation import turn_points
from swin_dense.images.probing import probe_image

PHOTO = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def assert_probe_agrees(path):
    image = read_image(path)
    for thorough in (False, True):
        facts = probe_image(path, 10**6, thorough=thorough)
        assert (facts.height, facts.width, facts.channels) == image.shape
        assert facts.pixel_type == image.dtype.name


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [(kind, mode) for kind in ("PNG", "TIFF", "BMP") for mode in ("RGB", "L", "P", "1")]
    + [("PNG", "RGBA"), ("WEBP", "RGB"), ("GIF", "P"), ("PPM", "RGB"), ("TIFF", "CMYK")],
)
def test_content_decides_the_format(tmp_path, kind, mode):
    path = tmp_path / "image.jpg"
    Image.fromarray(PHOTO).convert(mode).save(path, kind)
    assert np.array_equal(read_image(path, 3), Image.open(path).convert("RGB"))
    assert np.array_equal(read_image(path), from_pillow_with_nodata(Image.open(path))[0])
    assert_probe_agrees(path)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_pixels_and_points_are_turned_upright(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"image.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PHOTO).save(path, exif=exif)
    upright = read_image(path)
    assert np.array_equal(upright, ImageOps.exif_transpose(Image.open(path)))
    assert_probe_agrees(path)
    facts = probe_image(path, 10**6, thorough=True)
    x, y = turn_points([3.5, 1.5], facts.orientation, facts.width, facts.height)
    assert np.array_equal(upright[int(y), int(x)], np.array(Image.open(path))[1, 3])


def test_deep_and_many_channel_images_keep_every_value(tmp_path):
    deep, stack = PHOTO.astype(np.uint16) * 251, np.dstack([PHOTO, PHOTO // 2]).astype(np.int16)
    cv2.imwrite(str(tmp_path / "deep.png"), deep[..., ::-1])
    assert np.array_equal(read_image(tmp_path / "deep.png"), deep)
    first = stack.transpose(2, 0, 1)
    for pixels, planes in [(stack, "contig"), (first, "separate"), (first, None), (stack, None)]:
        path = tmp_path / "stack.tif"
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig=planes)
        assert np.array_equal(read_image(path), stack) and read_image(path).dtype == np.float32
        assert_probe_agrees(path)


def test_a_jpeg_inside_a_tiff_is_rgb(tmp_path):
    red = np.full((16, 16, 3), (200, 30, 30), np.uint8)
    tifffile.imwrite(tmp_path / "ortho.tif", red, compression="jpeg")
    assert np.allclose(read_image(tmp_path / "ortho.tif"), red, atol=3)


def test_the_size_limit_is_ours_and_pillows_is_left_alone(tmp_path, monkeypatch):
    assert Image.MAX_IMAGE_PIXELS < 10**8
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for name in ("a.png", "a.jpg", "a.tif", "a.bmp"):
        Image.fromarray(PHOTO).save(tmp_path / name)
        assert read_image(tmp_path / name).shape == PHOTO.shape
        with pytest.raises(DataError, match="24x16, past the limit"):
            probe_image(tmp_path / name, 100, thorough=False)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
@pytest.mark.parametrize("length", [0, 1, 12, 700])
def test_damage_names_the_file(tmp_path, name, length):
    Image.fromarray(PHOTO).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:length])
    for read in (read_image, lambda path: probe_image(path, 10**6, thorough=False)):
        with pytest.raises(DataError, match=name):
            read(path)


def test_channels_are_matched_only_where_nothing_is_lost():
    grey = PHOTO[..., :1]
    assert np.array_equal(match_channels(match_channels(grey, 3), 1), grey)
    assert np.array_equal(match_channels(np.dstack([PHOTO, grey | 255]), 3), PHOTO)
    for image, channels in [(PHOTO, 1), (PHOTO, 4), (np.dstack([PHOTO, grey]), 3)]:
        with pytest.raises(DataError, match=f"takes {channels}"):
            match_channels(image, channels)


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("float32", -9999, "-9999"),
        ("float32", np.nan, None),
        ("float32", np.nan, "nan"),
        ("float32", np.finfo("float32").min, "-3.40282e+38"),
        ("float32", -9999.9, "-9999.9"),
        ("float64", np.finfo("float64").min, "-1.7976931348623157e+308"),
        ("int16", -32768, "-32768"),
        ("uint16", 65535, "65535"),
        ("uint8", 0, "0"),
    ],
)
def test_no_data_is_found_and_filled(tmp_path, dtype, value, tag):
    pixels = np.full((6, 8, 3), 50, dtype)
    pixels[:2], pixels[5, 5, 0] = value, value
    tags = [(42113, "s", 0, tag)] if tag else []
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extratags=tags)
    image, nodata = read_with_nodata(tmp_path / "a.tif")
    assert (
        nodata[:2].all() and nodata.sum() == 16 + (dtype[0] != "u") and (image[..., 1] == 50).all()
    )
    assert np.array_equal(
        rle.decode(probe_image(tmp_path / "a.tif", 99, thorough=False).nodata), nodata
    )


def test_a_tiffs_own_mask_is_no_data_and_overviews_are_no_pages(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(PHOTO, metadata=None)
        tiff.write(PHOTO[..., 0] > 99, subfiletype=4, photometric="mask", metadata=None)
        tiff.write(PHOTO[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(read_with_nodata(path)[1], PHOTO[..., 0] <= 99)
    facts = probe_image(path, 999, thorough=False)
    assert (facts.pages, facts.unread_pages) == (1, 0)
