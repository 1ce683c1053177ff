"""data.yaml, read as Ultralytics reads it."""

import pytest

from swin_dense.data import prepare
from tests.data.layouts import binary, check, lay_out, photo, rows, summary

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


def test_a_run_of_the_first_release_keeps_its_images(tmp_path):
    files = {name: content for name, content in FILES.items() if "old" not in name}
    root = lay_out(tmp_path, files | {"data.yaml": "train: some.txt\nval: images/b\nnames: [cat]"})
    data = prepare(root, "detection", tmp_path / "out", legacy=True)
    assert {name: split.images for name, split in data.splits.items()} == dict(train=2, val=1)
