"""data.yaml, read as Ultralytics reads it."""

import numpy as np
import pytest

from tests.data.layouts import (
    binary,
    check,
    label_maps,
    lay_out,
    photo,
    rows,
    summary,
    three_classes,
)

BOX = "0 0.5 0.5 0.25 0.25"
FILES = {
    "images/a/p{n}.jpg@0-3": photo,
    "labels/a/p{n}.txt@0-3": BOX,
    "images/b/p{n}.jpg@4-5": photo,
    "labels/b/p{n}.txt@4-5": BOX,
    "images/rejected/r{n}.jpg": photo,
    "labels/rejected/r{n}.txt": BOX,
    "images/empty/e{n}.jpg@0-2": photo,
    "some.txt": rows("", "./images/a/p{n}.jpg", range(3)),
    "labels_old/a/p{n}.txt@0-3": "0 0.1 0.1 0.1 0.1",
    "broken.yaml": "lr: [1",
}
SPLITS = "train: images/a\nval: images/b\n"


@pytest.mark.parametrize(
    ("settings", "classes", "train"),
    [
        (SPLITS + "test:\nnames: {0: cat}", ["cat"], 4),
        (SPLITS + "nc: 2", ["0", "1"], 4),
        (SPLITS, ["0"], 4),
        ("train: some.txt\nval: images/b\nnames: [cat]", ["cat"], 3),
        ("train: [some.txt, images/empty]\nvalidation: [images/b]\nnames: [cat]", ["cat"], 6),
        ("train: [images/a, images/b]\nval: images/b\nnames: [cat]", ["cat"], 4),
        ("train: ../images/a\nval: ../images/b\ntest: ../images/c\nnames: [cat]", ["cat"], 4),
    ],
)
def test_only_what_it_lists_is_used(tmp_path, settings, classes, train):
    result = check(lay_out(tmp_path, FILES | {"data.yaml": settings}))
    assert summary(result) == (classes, dict(train=train, val=2))
    assert "data.yaml does not list" in str(result)


@pytest.mark.parametrize(
    ("store", "path"),
    [
        ("store", "../store"),
        ("store", "{root}/store"),
        ("datasets/pets", "pets"),
        ("project/pets", "C:\\Users\\me\\pets"),
        ("project", "/content/gone"),
    ],
)
def test_path(tmp_path, store, path):
    settings = f"path: {path.format(root=tmp_path / 'set')}\n{SPLITS}names: [cat]"
    files = {f"{store}/{name}": content for name, content in FILES.items()}
    root = lay_out(tmp_path, files | {"project/data.yaml": settings})
    assert summary(check(root / "project/data.yaml")) == (["cat"], dict(train=4, val=2))


@pytest.mark.parametrize("typo", ["images/a", "images/b"])
def test_a_mistyped_split_stops(tmp_path, typo):
    settings = SPLITS.replace(typo, "images/typo") + "names: [cat]"
    result = check(lay_out(tmp_path, FILES | {"data.yaml": settings}))
    assert not result.ok and "images/typo" in str(result)


def test_masks_follow_it_too(tmp_path):
    files = {name: content for name, content in FILES.items() if name.startswith("images")}
    files |= {name.replace("images", "masks").replace("jpg", "png"): binary for name in files}
    assert summary(check(lay_out(tmp_path, files | {"data.yaml": SPLITS})))[1] == dict(
        train=4, val=2
    )


def test_lists_that_autosplit_wrote(tmp_path):
    files = {"images/p{n}.jpg": photo, "labels/p{n}.txt": BOX}
    for split, numbers in dict(train=range(3), val=range(3, 6)).items():
        files[f"autosplit_{split}.txt"] = rows("", "./images/p{n}.jpg", numbers)
    assert summary(check(lay_out(tmp_path, files)))[1] == dict(train=3, val=3)


@pytest.mark.parametrize(
    ("settings", "folder", "stored", "classes", "expected"),
    [
        ("names: [road, car, sky]", "masks", [0, 1, 2], ["road", "car", "sky"], [0, 1, 2]),
        (
            "names: [crack]\nmasks_dir: drawn",
            "drawn",
            [0, 1, 1],
            ["background", "crack"],
            [0, 1, 1],
        ),
        (
            "names: [road, car]\nmasks_dir: ids\nlabel_mapping: {-1: null, 0: ignore_label, 7: 0}",
            "ids",
            [7, 0, 1],
            ["road", "car"],
            [0, 255, 1],
        ),
    ],
)
def test_it_names_and_maps_the_values_of_masks(
    tmp_path, settings, folder, stored, classes, expected
):
    files = {
        "images/{split}/p{n}.jpg": photo,
        folder + "/{split}/p{n}.png": lambda n: np.uint8(stored)[three_classes(n)],
        "data.yaml": f"train: images/train\nval: images/val\n{settings}",
    }
    names, found = label_maps(lay_out(tmp_path, files))
    assert names == classes
    assert np.array_equal(
        [*found.values()], [np.uint8(expected)[three_classes(n)] for n in range(6)]
    )
