"""What the checks make of objects, whatever format they came in."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense.data import prepare, read_label_map
from swin_dense.errors import DataError
from swin_dense.images import read_image
from tests.data.exports import (
    CLASSES,
    PHOTOS,
    TRIANGLE,
    as_coco,
    edit_json,
    objects_in,
    read,
)

SQUARE = np.zeros((30, 40), np.uint8)
SQUARE[5:15, 10:30] = 1


def rle(mask):
    encoded = coco_mask.encode(np.asfortranarray(mask))
    return dict(size=encoded["size"], counts=encoded["counts"].decode())


def with_objects(tmp_path, *annotations, masks=True):
    """The dataset with these in place of image b's objects."""
    root = as_coco(tmp_path / "set", PHOTOS, masks)

    def replace(content):
        content["annotations"][2:] = [dict(image_id=1, category_id=0) | a for a in annotations]

    edit_json(root / "annotations/instances_train.json", replace)
    return root


@pytest.mark.parametrize(
    ("annotation", "box", "area", "said"),
    [
        (dict(segmentation=[TRIANGLE], bbox=[2, 3, 20.5, 20], area=205), [2, 3, 20.5, 20], 205, ""),
        (dict(segmentation=[TRIANGLE], bbox=[2, 3, 22, 23]), [2, 3, 20, 20], 200, "rebuilt"),
        (dict(segmentation=rle(SQUARE), area=1), [10, 5, 20, 10], 200, "rebuilt"),
        (dict(segmentation=dict(size=[30, 40], counts=[60, 30, 1110])), [2, 0, 1, 30], 30, ""),
        (
            dict(segmentation=[TRIANGLE, [1, 1, 2, 2], [0, 0, 1, 1, 2, 2]]),
            [2, 3, 20, 20],
            200,
            ": 2.",
        ),
        (dict(segmentation=[[30, 20, 50, 20, 50, 40, 30, 40]]), [30, 20, 10, 10], 100, "clipped"),
        (dict(bbox=[-5, 5, 10, 10]), [0, 5, 5, 10], 50, "masks are neither learned"),
        (dict(bbox=[50, 5, 10, 10]), None, None, "no area inside"),
        (dict(bbox=[5, 5, 0, 10]), None, None, "no area inside"),
        (dict(segmentation=dict(size=[30, 40], counts=[5, 5])), None, None, "do not add up"),
        (dict(segmentation=rle(SQUARE[:20])), None, None, "40x30, labelled as 40x20"),
        (dict(bbox=[1, 1, 5, 5], category_id=7), None, None, "7 is not in `categories`"),
        (dict(bbox=[1, 1, 5, 5], image_id=7), None, None, "image_id 7"),
    ],
)
def test_one_object(tmp_path, annotation, box, area, said):
    dataset, problems = read(with_objects(tmp_path, annotation))
    assert objects_in(dataset)["train", "b"] == ([("cat", box, area)] if box else [])
    about_objects = [line for line in problems.splitlines() if "Classes not in" not in line]
    assert said in problems if said else not about_objects


def test_other_box_conventions_are_recognised(tmp_path):
    for name, box, said in [
        ("f", [0.1, 0.2, 0.3, 0.4], "fractions"),
        ("c", [25, 18, 38, 28], "corners"),
    ]:
        root = as_coco(tmp_path / name, PHOTOS, masks=False)
        for file in root.glob("annotations/*"):
            edit_json(file, lambda c, box=box: [a.update(bbox=box) for a in c["annotations"]])
        with pytest.raises(DataError, match=said):
            prepare(root, "detection", tmp_path / "out")


def test_nothing_but_crowds(tmp_path):
    root = as_coco(tmp_path / "set", PHOTOS)
    file = root / "annotations/instances_train.json"
    edit_json(file, lambda content: [each.update(iscrowd=1) for each in content["annotations"]])
    with pytest.raises(DataError, match=r'(?s)Every object in train.*"iscrowd": 0'):
        prepare(root, "detection", tmp_path / "out")


@pytest.mark.parametrize("orientation", [6, 8])
@pytest.mark.parametrize("labelled_upright", [False, True])
def test_labels_sit_on_a_phone_photos_object(tmp_path, orientation, labelled_upright):
    root = with_objects(tmp_path, dict(segmentation=rle(SQUARE)), dict(bbox=[10, 5, 20, 10]))
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = Image.fromarray(SQUARE * 255).convert("RGB")
    if labelled_upright:
        photo = photo.rotate(90 if orientation == 6 else -90, expand=True)
    photo.save(root / "train/b.png", exif=exif)
    shown = np.array(ImageOps.exif_transpose(Image.open(root / "train/b.png")))[..., 0] > 0

    split = prepare(root, "detection", tmp_path / "out").splits["train"]
    assert np.array_equal(read_image(root / "train/b.png")[..., 0] > 0, shown)
    coco = COCO(split.file)
    outlined, boxed = coco.imgToAnns[1]
    assert np.array_equal(coco.annToMask(outlined), shown)
    assert boxed["bbox"] == coco_mask.toBbox(rle(shown.astype(np.uint8))).tolist()


def test_perfect_predictions_score_one_despite_ids_from_zero(tmp_path):
    split = prepare(as_coco(tmp_path / "set", PHOTOS), "detection", tmp_path / "out").splits["val"]
    truth = COCO(split.file)
    results = [dict(each, score=1.0) for each in json.loads(split.file.read_text())["annotations"]]
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


def test_a_checkpoints_classes_are_matched_by_name(tmp_path):
    root, known = as_coco(tmp_path / "set", PHOTOS), ["dog", "No", "cat"]
    data = prepare(root, "detection", tmp_path / "out", classes=known, splits=["val"])
    coco = COCO(data.splits["val"].file)
    assert [category["name"] for category in coco.dataset["categories"]] == known
    assert [coco.cats[a["category_id"]]["name"] for a in coco.anns.values()] == ["cat", "No"]
    assert CLASSES[2] in data.problems[0].message
    with pytest.raises(DataError, match="None of the dataset's classes"):
        prepare(root, "detection", tmp_path / "out", classes=["a", "b", "c"], splits=["val"])


def test_instances_become_a_label_map(tmp_path):
    root = with_objects(tmp_path, dict(segmentation=rle(SQUARE), category_id=1))
    data = prepare(root, "segmentation", tmp_path / "out")
    sample = json.loads(data.splits["train"].file.read_text())["samples"][1]
    assert data.classes == ["background", *CLASSES]
    assert np.array_equal(read_label_map(sample), 2 * SQUARE)


def test_a_box_among_outlines_is_no_mask(tmp_path):
    root = with_objects(tmp_path, dict(bbox=[10, 5, 20, 10]))
    data = prepare(root, "detection", tmp_path / "out")
    annotations = json.loads(data.splits["train"].file.read_text())["annotations"]
    assert ["segmentation" in each for each in annotations] == [True, True, False]
    assert data.has_masks and data.partly_outlined
    data = prepare(root, "segmentation", tmp_path / "out")
    sample = json.loads(data.splits["train"].file.read_text())["samples"][1]
    assert np.array_equal(read_label_map(sample), 255 * SQUARE)
