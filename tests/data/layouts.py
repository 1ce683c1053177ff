"""Folders of six images and their labels, written from patterns of file names."""

import json
import re
import shlex
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import swin_dense as sd
from swin_dense.data import prepare, read_label_map
from swin_dense.messages import options_as_flags
from tests.data.exports import write

WIDTH, HEIGHT = 96, 64


def photo(n):
    return np.random.default_rng(n).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)


def binary(n, value=255):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[10:40, 20 + n : 50 + n] = value
    return mask


def drawing(n):
    """A picture of even areas, as a mask is."""
    return np.where(binary(n)[..., None], np.uint8([200, 50, 50]), np.uint8([30 + n, 90, 120]))


def three_classes(n):
    mask = binary(n, 1)
    mask[45:60, 5:30], mask[45:60, 60:90] = 2, 1
    return mask


def numbered(n):
    """One object in even images, and two in odd ones."""
    mask = binary(n, 1)
    mask[45:60, 5:30] = 2 * (n % 2)
    return mask


def blurred(n):
    return np.array(Image.fromarray(binary(n)).filter(ImageFilter.GaussianBlur(1.5)))


def coco(numbers=range(6), **fields):
    return dict(
        images=[dict(id=n, file_name=f"p{n}.jpg") for n in numbers],
        categories=[dict(id=1, name="a")],
        annotations=[
            dict(id=n, image_id=n, category_id=1, bbox=[5, 5, 25, 15]) | fields for n in numbers
        ],
    )


def voc(more="", box="<xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>20</ymax>"):
    box = f"<bndbox>{box}</bndbox>" if box else ""
    return f"<annotation><object><name>a</name>{box}{more}</object></annotation>"


def rows(headings, row, numbers=range(6)):
    return "\n".join(filter(None, [headings, *(row.format(n=n) for n in numbers)]))


def lay_out(tmp_path, files):
    """`{n}` in a name is 0 to 5, or as `@0-2` after it says. `{split}` is val from 4 on."""
    root = tmp_path / "set"
    for pattern, content in files.items():
        name, _, span = pattern.partition("@")
        first, last = map(int, (span or "0-5").split("-"))
        for n in range(first, last + 1) if "{" in name else [0]:
            path = root / name.format(n=n, split="train" if n < 4 else "val")
            seed = zlib.crc32(name.encode()) + n if content is photo else n
            write(path, content(seed) if callable(content) else content)
    return root


def check(root, **options):
    with options_as_flags():
        return sd.check(root, **options)


def summary(result):
    """The classes, and the number of images in each split."""
    assert result.ok, result
    return result.classes, {name: split.images for name, split in result.splits.items()}


def offered(result):
    """The keywords of each command that a stop prints."""
    assert not result.ok, result
    commands = map(shlex.split, re.findall(r"swin-dense check (.*)", str(result)))
    return [
        {flag[2:]: value for flag, value in zip(words[1::2], words[2::2], strict=True)}
        for words in commands
    ]


def label_maps(root, **options):
    """The classes, and the labels of each image by its name, as training reads them."""
    data = prepare(root, "segmentation", (root or options["images"]).parent / "out", **options)
    splits = (json.loads(split.file.read_text())["samples"] for split in data.splits.values())
    samples = sorted((sample for split in splits for sample in split), key=lambda s: s["image"])
    return data.classes, {Path(s["image"]).stem: read_label_map(s) for s in samples}
