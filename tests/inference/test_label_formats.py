"""`--save-labels`, read back by our own reader and by supervision's."""

import json
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pycocotools.coco import COCO

import swin_dense
from swin_dense import Predictor
from swin_dense.data import prepare
from swin_dense.errors import DataError
from swin_dense.images import rle
from swin_dense.images.outlines import editable_outline, exact_outline, single_ring
from tests.inference.perfect import CLASSES, scene, write_video

FORMATS = ["coco", "yolo", "labelme"]
COCO_FILE = "out/annotations/instances_default.json"
READERS = {
    "coco": lambda: sv.DetectionDataset.from_coco("out/images", COCO_FILE),
    "yolo": lambda: sv.DetectionDataset.from_yolo(
        "out/images/train", "out/labels/train", "out/data.yaml"
    ),
    "labelme": lambda: sv.DetectionDataset.from_labelme("out/images", "out/images"),
}


@pytest.fixture
def photos(predict):
    """By their names in the dataset: namesakes, a phone's turned photo, and one of nothing."""
    images = {"a_1": scene(), "b_1": scene()[::-1], "b_phone": scene()[:, ::-1]}
    images["b_empty"] = scene() * 0
    for name, pixels in images.items():
        path = Path("in", *f"{name}.png".split("_"))
        path.parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        if name == "b_phone":
            exif[0x0112], pixels = 6, np.rot90(pixels)
        Image.fromarray(pixels).save(path, exif=exif)
    return images


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def training_objects():
    """Image name -> [(class, box, mask)], as training gets them."""
    objects = {}
    for split in prepare(["out"], "detection", "prepared", splits=["train"]).splits.values():
        coco = COCO(split.file)
        for number, image in coco.imgs.items():
            objects[Path(image["file_name"]).stem] = [
                (
                    coco.cats[each["category_id"]]["name"],
                    np.add(each["bbox"], [0, 0, *each["bbox"][:2]]),
                    coco.annToMask(each).astype(bool) if each.get("segmentation") else None,
                )
                for each in coco.imgToAnns[number]
            ]
    return objects


@pytest.mark.parametrize("with_masks", [True, False])
@pytest.mark.parametrize("kind", FORMATS)
def test_objects_are_read_back_the_same(predict, perfect, photos, kind, with_masks):
    perfect.with_masks = with_masks
    printed = predict("in", "--save-labels", kind)
    assert "9 object(s)" in printed and "at least 0.3\n" in printed
    counted = {"coco": "", "yolo": "6 object(s) have holes or parts", "labelme": "3 object(s) have"}
    assert ("cuts" in printed) == (with_masks and kind != "coco")
    assert not with_masks or counted[kind] in printed

    checked = swin_dense.check("out")
    assert tuple(checked.classes) == CLASSES
    faults = [p.message for p in checked.problems if p.severity != "note"]
    assert [message for message in faults if "only" not in message] == []
    objects = training_objects()
    assert objects.keys() == photos.keys()
    for name, pixels in photos.items():
        found = Predictor("perfect", score_thr=0.3)(pixels)
        assert [each[0] for each in objects[name]] == found.names
        for index, (_, box, mask) in enumerate(objects[name]):
            assert abs(box - found.boxes[index]).max() <= (1 if with_masks else 0.01)
            assert not with_masks or iou(mask, found.mask(index)) >= 0.98

    assert np.array_equal(
        Image.open(next(Path("out/images").rglob("b_phone.png"))), photos["b_phone"]
    )
    theirs = READERS[kind]()
    found = Predictor("perfect")(scene())[:3]
    read = theirs.annotations[min(theirs.image_paths)]
    assert len(theirs) == 4 and {theirs.classes[i] for i in read.class_id} == set(found.names)
    for index, name in enumerate(found.names):
        parts = read[np.array(theirs.classes)[read.class_id] == name]
        if with_masks:  # it fills with OpenCV, which adds half a pixel all round
            assert iou(np.any(parts.mask, axis=0), found.mask(index)) > 0.85
        else:
            assert abs(parts.xyxy - found.boxes[index]).max() < 0.01


@pytest.mark.parametrize(("flags", "objects"), [([], 2), (["--score-thr", 0.1], 4)])
def test_labels_take_the_best_threshold_unless_told(predict, perfect, photos, flags, objects):
    perfect.validation = dict(score_thr=0.7)
    predict("in/a", "--save-labels", "coco", *flags)
    assert len(COCO(COCO_FILE).anns) == objects
    (entry,) = json.loads(Path("out/predictions.json").read_bytes())["images"]
    assert len(entry["detections"]) == objects


def test_a_segmentor_and_a_video_give_masks_and_a_class_list(predict, perfect, photos):
    perfect.task = "segmentation"
    write_video("in/line.mp4", [np.roll(scene(), step, axis=0) for step in (5, 9)])
    predict("in", "--save-labels", "yolo")
    checked = swin_dense.check("out")
    assert (checked.task, tuple(checked.classes)) == ("segmentation", CLASSES)
    assert [p.message for p in checked.problems if p.severity == "error"] == []
    assert sum(split.images for split in checked.splits.values()) == 6
    assert np.array_equal(Image.open("out/labels/a_1.png"), scene()[..., 1] // 100)


def correct(kind, name):
    """Change one image's labels, and save every label file again as a tool would."""
    if kind == "yolo":
        file = Path(f"out/labels/train/{name}.txt")
        file.write_text(file.read_text().split("\n", 1)[1])
    elif kind == "masks":
        with Image.open(file := f"out/labels/{name}.png") as mask:
            mask.putpixel((0, 0), 1)
            (text := PngInfo()).add_text("model_labelled", mask.info["model_labelled"])
            mask.save(file, pnginfo=text)
    for file in Path("out").glob({"coco": "annotations/*", "labelme": "*/*.json"}.get(kind, "no")):
        content = json.loads(file.read_text(), parse_int=float if kind == "labelme" else int)
        if kind == "coco" or file.stem == name:
            del content["annotations" if kind == "coco" else "shapes"][0]
        file.write_text(json.dumps(content, indent=2))


@pytest.mark.parametrize("kind", [*FORMATS, "masks"])
def test_only_corrected_labels_reach_val(predict, perfect, photos, kind):
    task = perfect.task = "segmentation" if kind == "masks" else "detection"
    predict("in", "--save-labels", kind.replace("masks", "coco"))
    unedited = prepare(["out"], task, "prepared")
    assert [*unedited.splits] == ["train"] and "no score" in str(unedited.problems)
    correct(kind, "a_1")
    data = prepare(["out"], task, "prepared")
    assert [Path(file).stem for file in data.split.files("val")] == ["a_1"]
    assert len(data.split.files("train")) == 3
    predict("in", "--save-labels", kind.replace("masks", "coco"), "--out", "later")
    with pytest.raises(DataError, match="unedited labels are never used for validation"):
        prepare(["later"], task, "prepared", earlier=data.split)


def test_yolo_names_each_image_once(predict, photos):
    predict("in", "--save-labels", "yolo")
    settings = yaml.safe_load(Path("out/data.yaml").read_text())
    assert settings == dict(train="images/train", names=dict(enumerate(CLASSES)))


@pytest.mark.parametrize("kind", ["masks", "boxes", "segmentation"])
def test_label_studio_accepts_the_tasks_and_they_read_back(predict, perfect, photos, kind):
    from label_studio_sdk.label_interface import LabelInterface

    perfect.with_masks = kind == "masks"
    perfect.task = "segmentation" if kind == "segmentation" else "detection"
    predict("in", "--save-labels", "label-studio")
    interface = LabelInterface(Path("out/label_config.xml").read_text())
    interface.validate()
    tasks = json.loads(Path("out/tasks.json").read_text())
    for task in tasks:
        (prediction,) = task.pop("predictions")
        assert interface.validate_task(task)
        assert interface.validate_prediction(prediction, return_errors=True) == []
        assert Path(task["data"]["image"].partition("?d=")[2]).is_file()
        task["annotations"] = [dict(result=prediction["result"])]  # submitted as it is
    Path("out/tasks.json").write_text(json.dumps(tasks))
    if kind != "segmentation":
        found = Predictor("perfect", score_thr=0.3)(scene())
        for index, (name, box, mask) in enumerate(objects := training_objects()["a_1"]):
            assert name == found.names[index] and abs(box - found.boxes[index]).max() <= 1
            assert mask is None or iou(mask, found.mask(index)) >= 0.98
        assert len(objects) == 3 and "val" not in swin_dense.check("out").splits


def test_a_dataset_inside_the_input_folder_is_not_an_input(predict, photos):
    for _ in range(2):
        assert "Predicted 4 image(s)" in predict(".", "--save-labels", "coco")


@pytest.mark.parametrize(
    "names", [("1 cat", "2 dog", "5 ox"), ("class 0", "class 1", "a,2")], ids=str
)
def test_class_names_with_numbers_stay_names(predict, perfect, photos, names):
    perfect.task, perfect.class_names = "segmentation", names
    predict("in", "--save-labels", "coco")
    assert tuple(swin_dense.check("out").classes) == names


def test_corrected_labels_keep_their_whole_dataset(predict, photos):
    predict("in", "--save-labels", "yolo")
    predict("in", "--save-labels", "labelme")
    assert not Path("out/data.yaml").exists() and not list(Path("out").rglob("*_1.txt"))
    corrected = Path("out/images/a_1.json")
    corrected.write_text(corrected.read_text().replace("cat", "dog"))
    for flags in ([], ["--save-labels", "coco"]):
        assert "has been edited" in predict("in/b", *flags, ok=False)
    assert "dog" in corrected.read_text() and Path("out/images/a_1.png").exists()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), grain=st.integers(1, 6), share=st.floats(0.2, 0.9))
def test_outlines_enclose_their_masks_pixels(seed, grain, share):
    mask = (np.random.default_rng(seed).random((7, 9)) < share).repeat(grain, 0).repeat(grain, 1)
    patch = rle.Patch(3, 5, mask)
    expected = patch.within(0, 0, 70, 60)
    assert exact_outline(patch).is_valid and exact_outline(patch).area == mask.sum()
    for outline, least in ((exact_outline(patch), 1), (editable_outline(patch), 0.98)):
        filled = rle.decode(rle.to_rle([single_ring(outline).ravel().tolist()], 60, 70))
        assert iou(filled, expected) >= least
