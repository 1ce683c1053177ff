"""Soft edges, no-data, pages and stuff maps."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from swin_dense.data import prepare
from swin_dense.errors import DataError
from swin_dense.images import read_with_nodata, split_nodata
from tests.data.layouts import (
    binary,
    blurred,
    check,
    coco,
    label_maps,
    lay_out,
    photo,
    summary,
    three_classes,
)

IMAGES = {"images/p{n}.jpg": photo}
COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])


@pytest.mark.parametrize(
    ("suffix", "mask"),
    [
        ("jpg", binary),
        ("jpg", lambda n: COLOURS[binary(n, 1)]),
        ("png", blurred),
        ("png", lambda n: blurred(n) if n == 2 else binary(n)),
        ("png", lambda n: blurred(n).astype(np.uint16) * 257),
        ("png", lambda n: np.dstack([binary(n) | 255] * 3 + [blurred(n)])),
        ("png", lambda n: Image.fromarray(binary(n)).resize((192, 128)).resize((96, 64))),
        ("tif", lambda n: blurred(n) / np.float32(255)),
    ],
)
def test_soft_edges_are_cut_at_the_middle(tmp_path, suffix, mask):
    classes, found = label_maps(lay_out(tmp_path, IMAGES | {"masks/p{n}." + suffix: mask}))
    assert classes == ["background", "foreground"]
    for n, labels in enumerate(found.values()):
        assert (labels != binary(n, 1)).sum() <= 12  # a blur rounds the corners


@pytest.mark.parametrize(
    ("suffix", "mask", "said"),
    [
        ("jpg", lambda n: COLOURS[three_classes(n)], "shades between their classes"),
        ("jpg", lambda n: three_classes(n) * 127, "shades between their classes"),
        ("png", lambda n: binary(n, 255 if n % 2 else 1), "0 and 255 among masks of 0 and 1"),
    ],
)
def test_classes_are_never_merged_or_lost(tmp_path, suffix, mask, said):
    result = check(lay_out(tmp_path, IMAGES | {"masks/p{n}." + suffix: mask}))
    assert not result.ok and said in str(result)


@pytest.mark.parametrize(
    "text",
    [
        "id,name,pixels\n0,sky,10\n1,road,5\n2,tree,6\n,Total,21",
        "name,value\nsky,0\nroad,1\ntree,2\nTOTAL,3",
        "name;value\nsky;0\nroad;1\ntree;2\nGrand total;",
    ],
)
def test_a_total_row_is_no_class(tmp_path, text):
    root = lay_out(tmp_path, IMAGES | {"masks/p{n}.png": three_classes, "classes.csv": text})
    assert summary(check(root))[0] == ["sky", "road", "tree"]


def write_rasters(root, pixels, **options):
    (root / "images").mkdir()
    for n in range(6):
        tifffile.imwrite(root / f"images/p{n}.tif", pixels, photometric="minisblack", **options)


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("float32", -9999, "-9999"),
        ("float32", np.nan, ""),
        ("float32", -9999, ""),
        ("float32", -999, ""),
        ("int16", -32768, ""),
        ("uint16", 65535, "65535"),
        ("float32", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("float32", np.finfo("f4").min, ""),
    ],
)
def test_no_data_is_neither_normalised_nor_learned(tmp_path, caplog, dtype, value, tag):
    root = lay_out(tmp_path, {"masks/p{n}.png": binary})
    pixels = photo(0)[..., 0].astype(dtype)
    pixels[:16] = value
    write_rasters(root, pixels, extratags=[(42113, "s", 0, tag)] if tag else [])
    data = prepare(root, "segmentation", tmp_path / "out")
    found = (*data.statistics.mean, *data.statistics.std)
    assert found == pytest.approx((pixels[16:].mean(), pixels[16:].std()))
    labels = label_maps(root)[1]["p0"]
    assert (labels[:16] == 255).all() and np.array_equal(labels[16:], binary(0, 1)[16:])
    assert "GDAL_NODATA" not in caplog.text


def test_air_in_a_ct_scan_is_no_fill_value():
    assert split_nodata(np.int16([[[-1000], [-999], [-998], [40]]]), None)[1] is None


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_declared_alpha_hides_pixels_and_is_no_channel(tmp_path, suffix):
    def cut_out(n):
        return np.dstack(
            [photo(n), np.repeat(np.uint8([0, 255]), [16, 48])[:, None] | binary(0, 0)]
        )

    root = lay_out(tmp_path, {"masks/p{n}.png": binary, "images/p{n}." + suffix: cut_out})
    assert prepare(root, "segmentation", tmp_path / "out").channels == 3
    labels = label_maps(root)[1]["p0"]
    assert (labels[:16] == 255).all() and np.array_equal(labels[16:], binary(0, 1)[16:])
    image, nodata = read_with_nodata(root / f"images/p0.{suffix}")  # as prediction reads it
    assert np.array_equal(nodata, labels == 255) and np.array_equal(image[16:], photo(0)[16:])
    assert not np.ptp(image[:16])


def test_other_fourth_channels_are_data(tmp_path):
    root = lay_out(tmp_path, {"masks/p{n}.png": binary})
    write_rasters(root, np.dstack([photo(0), binary(0)]), planarconfig="contig")
    assert "looks like transparency" in str(check(root))
    for n in range(6):  # near infrared, which tifffile declares as alpha unasked
        tifffile.imwrite(root / f"images/p{n}.tif", np.dstack([photo(n), photo(9)[..., 0]]))
    assert prepare(root, "segmentation", tmp_path / "out").channels == 4


def test_objects_on_no_data_are_dropped_and_pages_are_named(tmp_path):
    content = coco()
    content["annotations"] += coco(bbox=[5, 40, 9, 9], id=9)["annotations"]
    for image in content["images"]:
        image["file_name"] = image["file_name"].replace("jpg", "tif")
    root = lay_out(tmp_path, {"a.json": content})
    pages = np.ones((2, 64, 96), np.float32)
    pages[:, :32] = np.nan
    write_rasters(root, pages)
    result = check(root)
    assert sum(split.instances for split in result.splits.values()) == 6
    assert "wholly on no-data" in str(result) and "pages are read as the channels" in str(result)


@pytest.mark.parametrize(
    ("stuff", "cause"),
    [
        (photo, "not 8-bit grey, but RGB"),
        (lambda n: binary(n, 200), "holds 200, past the last class 182"),
        (lambda n: binary(n)[:32], "is 96x32, not 96x64"),
        ("", "is empty"),
    ],
)
def test_stuff_maps_are_checked_like_masks(tmp_path, stuff, cause):
    good = {"a.json": coco(), "stuffthingmaps/p{n}.png": lambda n: binary(n, 182)}
    root = lay_out(tmp_path, IMAGES | good)
    assert prepare(root, "detection", tmp_path / "out").has_stuff_maps
    lay_out(tmp_path, {"stuffthingmaps/p3.png": stuff})
    with pytest.raises(DataError, match=f"p3.png .*{cause}"):
        prepare(root, "detection", tmp_path / "out")
    assert not prepare(root, "detection", tmp_path / "out", stuff_classes=None).has_stuff_maps
