"""Soft edges, no-data, pages and stuff maps."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from swin_dense.data import prepare
from swin_dense.errors import DataError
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
    assert (*data.mean, *data.std) == pytest.approx((pixels[16:].mean(), pixels[16:].std()))
    labels = label_maps(root)[1]["p0"]
    assert (labels[:16] == 255).all() and np.array_equal(labels[16:], binary(0, 1)[16:])
    assert "GDAL_NODATA" not in caplog.text


@pytest.mark.parametrize(
    ("pixels", "said"),
    [
        (np.where(binary(0), np.float32(-9999), 1), "p0.tif: -9999"),
        (np.dstack([photo(0), binary(0)]), "looks like transparency"),
    ],
)
def test_no_data_without_a_tag_is_named(tmp_path, pixels, said):
    root = lay_out(tmp_path, {"masks/p{n}.png": binary})
    write_rasters(root, pixels, planarconfig="contig")
    assert said in str(check(root))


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
