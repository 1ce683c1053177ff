"""Semantic masks in each encoding and layout, and images that are not 8-bit photos."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from swin_dense.data import prepare, read_label_map
from swin_dense.errors import DataError
from tests.data.exports import write, write_image

LABELS = np.tile(np.repeat(np.uint8([0, 1, 2, 1]), 10), (30, 1))
NAMES = ["sky", "road", "tree"]
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])


def paletted(labels, colours):
    image = Image.fromarray(labels)
    image.putpalette(np.ravel(colours).tolist())
    return image


def dataset(tmp_path, mask, lists=None, image="images/{}.png", label="masks/{}.png"):
    for name in ("train/a", "val/b"):
        write_image(tmp_path / "set" / image.format(name, *name.split("/")))
        write(tmp_path / "set" / label.format(name, *name.split("/")), mask)
    for name, text in (lists or {}).items():
        write(tmp_path / "set" / name, text)
    return tmp_path / "set"


def read_back(root, split="val"):
    data = prepare(root, "segmentation", root.parent / "out")
    (sample,) = json.loads(data.splits[split].file.read_text())["samples"]
    return data.classes, read_label_map(sample).tolist()


@pytest.mark.parametrize(
    ("mask", "lists"),
    [
        (LABELS, {"classes.txt": "\ufeffsky\r\nroad \r\n\r\ntree"}),
        (LABELS.astype(np.uint16), {"labels.txt": "0 sky\n1 road\n2 tree"}),
        (np.dstack([LABELS] * 3), {"classes.txt": "sky\nroad\ntree"}),
        (paletted(LABELS, COLOURS), {"class_names.txt": "sky\nroad\ntree"}),
        (COLOURS[LABELS], {"classes.txt": "sky\nroad\ntree"}),  # VOC's palette
        (LABELS * 100, {"_classes.csv": "Pixel Value, Class\n0, sky\n100, road\n200, tree"}),
        (LABELS + 1, {"objectInfo150.txt": "Idx\n1 0 0 0 sky\n2 0 0 0 road, route\n3 0 0 0 tree"}),
        (
            (COLOURS + 7)[LABELS],
            {
                "labelmap.txt": "# label:color_rgb:parts:actions\n"
                "sky:7,7,7::\nroad:135,7,7::\ntree:7,135,7::"
            },
        ),
        (
            paletted(2 - LABELS, COLOURS[::-1] + 7),
            {"class_dict.csv": "name;r;g;b\nsky;7;7;7\nroad;135;7;7\ntree;7;135;7"},
        ),
        (
            COLOURS[LABELS],
            {
                "classes.csv": "My list\nB,R,note,Name,G\n"
                "0,0,ok,sky\x1b[0m,0\n0,128,,road,0\n0,0,,tree,128"
            },
        ),
        (COLOURS[LABELS], {"label_colors.txt": "0 0 0\tsky\n128 0 0\troad\n0 128 0\ttree"}),
    ],
)
def test_encodings(tmp_path, mask, lists):
    assert read_back(dataset(tmp_path, mask, lists)) == (NAMES, LABELS.tolist())


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{1}/images/{2}.jpg", "{1}/labels/{2}.png"),
        ("{1}/{2}.jpg", "{1}/{2}_mask.png"),
        ("{1}/{2}.jpg", "{1}annot/{2}_L.png"),
        ("img_dir/{0}.jpg", "ann_dir/{0}.png"),
        ("{1}_images/{2}.jpg", "{1}_masks/{2}.jpg.png"),
        ("JPEGImages/{2}.jpg", "SegmentationClass/{2}.png"),
    ],
)
def test_layouts(tmp_path, image, label):
    lists = {"classes.txt": "\n".join(NAMES)}
    if "JPEG" in image:
        lists |= {f"ImageSets/Segmentation/{s}.txt": n for s, n in dict(train="a", val="b").items()}
        lists["SegmentationObject/a.png"] = LABELS * 7
    assert read_back(dataset(tmp_path, LABELS, lists, image, label)) == (NAMES, LABELS.tolist())


@pytest.mark.parametrize(
    ("listed", "classes"),
    [("", ["background", "foreground"]), ("crack", ["background", "crack"]), ("a\nb", ["a", "b"])],
)
def test_0_and_255_are_two_classes(tmp_path, listed, classes):
    root = dataset(tmp_path, (LABELS == 1).astype(np.uint8) * 255, {"classes.txt": listed})
    assert read_back(root) == (classes, (LABELS == 1).astype(int).tolist())


def test_255_beside_other_classes_is_void(tmp_path):
    mask = np.where(LABELS == 2, 255, LABELS).astype(np.uint8)
    assert read_back(dataset(tmp_path, mask)) == (["0", "1"], mask.tolist())


def test_palettes_that_an_optimiser_renumbered(tmp_path):
    root = dataset(tmp_path, paletted(LABELS, COLOURS), {"classes.txt": "\n".join(NAMES)})
    write(root / "masks/val/b.png", paletted(2 - LABELS, COLOURS[::-1]))
    assert read_back(root) == read_back(root, "train") == (NAMES, LABELS.tolist())


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (LABELS + 1, r"(?s)no class.*masks/val/b.png: 3"),
        (LABELS[:20], "masks/val/b.png: 40x20, but its image is 40x30"),
        (np.arange(1200).reshape(30, 40).astype(np.uint8), "shades between their classes"),
    ],
)
def test_faults_are_named(tmp_path, mask, cause):
    root = dataset(tmp_path, LABELS, {"classes.txt": "\n".join(NAMES)})
    write(root / "masks/val/b.png", mask)
    with pytest.raises(DataError, match=cause):
        read_back(root)


@pytest.mark.parametrize(("bands", "dtype"), [(1, "uint8"), (1, "uint16"), (6, "float32")])
def test_the_statistics_follow_channels_and_depth(tmp_path, bands, dtype):
    root = dataset(tmp_path, LABELS, image="images/{}.tif")
    step = 100.0 if dtype == "uint8" else 20000.0
    pixels = (LABELS[..., None] * step + range(bands)).astype(dtype)
    for file in root.glob("images/*/*.tif"):
        tifffile.imwrite(file, pixels.squeeze(), photometric="minisblack", planarconfig="contig")
    data = prepare(root, "segmentation", tmp_path / "out")
    assert (data.channels, data.pixel_type) == (bands, dtype)
    assert data.statistics.mean == pytest.approx(pixels.mean(axis=(0, 1), dtype=float))


def test_stray_pixels_stop_unless_they_are_listed(tmp_path):
    mask = LABELS.copy()
    mask[3, 3] = mask[20, 17] = 7
    mask[:, 25] = 3  # a thin line is a class
    with pytest.raises(DataError, match=r"(?s)stray pixels: 1\..*7 in 2 pixel"):
        read_back(dataset(tmp_path, mask))
    listed = {"classes.txt": "0 sky\n1 road\n2 tree\n3 wire\n7 __ignore__"}
    assert read_back(dataset(tmp_path, mask, listed))[1][3][3] == 255


def test_mixed_depths_are_refused(tmp_path):
    root = dataset(tmp_path, LABELS)
    write(root / "images/val/b.png", LABELS.astype(np.uint16))
    with pytest.raises(DataError, match="uint16"):
        read_back(root)
