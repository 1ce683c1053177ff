"""The page, its tables and its pictures, from real metrics on predictions with known faults."""

import base64
import csv
import io
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.structures import BaseDataElement, PixelData
from PIL import Image

from swin_dense.errors import OutputError
from swin_dense.images.colours import colour_of
from swin_dense.openmmlab.cls.accuracy import TopKAccuracy
from swin_dense.openmmlab.det.coco_metric import FastCocoMetric
from swin_dense.openmmlab.seg.iou_metric import DetailedIoUMetric
from swin_dense.outputs import OwnFiles
from swin_dense.tasks.detection.openmmlab import MARKS
from swin_dense.training.pictures import ShowHook
from swin_dense.training.report import REPORT_FILES, write_report

SIDE, GAP = 300, 8


class Dataset(list):
    get_data_info = list.__getitem__


def evaluated(folder, task, metric, classes, samples):
    """A runner that has just tested. Each sample is also the dataset's item."""
    for number, one in enumerate(samples):
        one.update(img_id=number, img_path=str(folder / f"{number}.png"), ori_shape=(SIDE, SIDE))
        Image.new("RGB", (SIDE, SIDE)).save(one["img_path"])
    metric.dataset_meta = dict(classes=classes)
    metric.process({}, samples)
    loader = SimpleNamespace(dataset=Dataset(samples))
    return SimpleNamespace(
        cfg=ConfigDict(task=task, class_names=classes, filename="model.py"),
        scores=metric.evaluate(len(samples)),
        test_dataloader=loader,
        loop=SimpleNamespace(dataloader=loader, evaluator=SimpleNamespace(metrics=[metric])),
    )


def report_of(runner, folder):
    out = OwnFiles(folder, "test")
    words = dict(split="held <out>", plan="Plan: <mine>.py")
    return write_report(runner, runner.loop, runner.scores, None, out=out, **words)


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def page_rows(page, heading):
    section = page.partition(f"<h2>{heading}</h2>")[2].partition("<h2>")[0]
    rows = re.findall(r"<tr>(.*?)</tr>", section.partition("<tbody>")[2], re.DOTALL)
    cells = (re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row, re.DOTALL) for row in rows)
    return [[re.sub("<.*?>", "", cell) for cell in row] for row in cells]


def pictures(page):
    found = re.findall(r'data:image/jpeg;base64,([^"]*)', page)
    return [np.array(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def detections(*rows):
    table = torch.tensor(rows).reshape(-1, 6).float()
    return dict(bboxes=table[:, :4], labels=table[:, 4].long(), scores=table[:, 5])


def marks_at(picture, box, half):
    """The marks whose colour lies along the box's left side, in the left (0) or right (1) half."""
    x, middle = box[0] + half * (SIDE + GAP), (box[1] + box[3]) // 2 - 15
    pixel = picture[middle, x].astype(int)
    return {mark for mark, colour in MARKS.items() if np.abs(pixel - colour).max() < 100}


A, B, C, D = ([x, y, x + 96, y + 96] for x in (32, 176) for y in (32, 176))


@pytest.fixture
def detector(tmp_path):
    cat, dog = dict(bbox=A, bbox_label=0), dict(bbox=B, bbox_label=1)
    samples = [
        dict(instances=[cat], pred_instances=detections([*A, 0, 0.9])),
        dict(
            instances=[cat, dog],
            pred_instances=detections([*C, 1, 0.95], [*A, 0, 0.755], [*D, 0, 0.5]),
        ),
    ]
    return evaluated(tmp_path, "detection", FastCocoMetric(), ["cat", "dog", "bird"], samples)


def test_a_detectors_numbers(detector, tmp_path):
    report = report_of(detector, tmp_path)
    page = report.page.read_text()
    assert "2 images of the split <b><bdi>held &lt;out&gt;" in page
    assert "<pre>Plan: &lt;mine&gt;.py</pre>" in page
    cards = {name: value for value, name in re.findall(r'"score"><b>(.*?)</b>(.*?)<', page)}
    assert cards == {
        "box mAP": "0.500",
        "box AP50": "0.500",
        "threshold": "0.75",
        **dict.fromkeys(("precision", "recall", "F1"), "0.667"),
    }
    assert [row[:10] for row in page_rows(page, "Scores per class")] == [
        ["dog", "0.000", "0.000", "-", "-", "-", "-", "0", "1", "1"],
        ["cat", "1.000", "1.000", "0.750", "1.000", "1.000", "1.000", "2", "0", "0"],
        ["bird", *"------", *"000"],
    ]
    assert page_rows(page, "Confusion matrix") == [
        ["cat", "2", "", ""],
        ["dog", "", "", "1"],
        ["(none)", "", "1", ""],
    ]
    classes = table(tmp_path / "per_class.csv")
    assert [(row["class"], row["box AP"]) for row in classes] == [
        ("dog", "0.0"),
        ("cat", "1.0"),
        ("bird", ""),
    ]
    assert table(tmp_path / "per_image.csv") == [
        dict(image=str(tmp_path / "1.png"), found="1", missed="1", false="1"),
        dict(image=str(tmp_path / "0.png"), found="1", missed="0", false="0"),
    ]
    assert report.per_class["cat"]["best threshold"] == report.thresholds["score_thr"] == 0.75


def test_misses_and_false_detections_are_marked_from_the_best_threshold(detector, tmp_path):
    (picture,) = pictures(report_of(detector, tmp_path).page.read_text())
    assert [marks_at(picture, box, 0) for box in (A, B, C)] == [{"found"}, {"missed"}, set()]
    assert [marks_at(picture, box, 1) for box in (A, B, C)] == [{"found"}, set(), {"false"}]
    assert not marks_at(picture, D, 1)  # 0.5 would be drawn at the fixed threshold


def test_a_segmentors_numbers_and_picture(tmp_path):
    true, predicted = torch.zeros(2, 1, SIDE, SIDE).long()
    true[:, :, 150:], predicted[:, :, 225:] = 1, 1
    item = BaseDataElement(gt_sem_seg=PixelData(data=true))
    one = dict(gt_sem_seg=dict(data=true), pred_sem_seg=dict(data=predicted), data_samples=item)
    runner = evaluated(tmp_path, "segmentation", DetailedIoUMetric(), ["sky", "sea"], [one])
    page = report_of(runner, tmp_path).page.read_text()
    assert page_rows(page, "Scores per class") == [
        ["sea", "50.0", "50.0", "100.0"],
        ["sky", "66.7", "100.0", "66.7"],
    ]
    assert page_rows(page, "Confusion matrix") == [["sky", "100", ""], ["sea", "50", "50"]]
    assert "25% of pixels wrong" in page
    (picture,) = pictures(page)
    for x, label in ((190, 1), (SIDE + GAP + 190, 0)):
        assert np.abs(picture[280, x] - np.multiply(colour_of(label), 120 / 255)).max() < 10


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    altered = [
        "=1+1",
        "+A1",
        "-x",
        "@SUM(A1)",
        "\t=cmd",
        "007",
        "1e5",
        "1-2",
        "MARCH1",
        "'s",
        "TRUE",
    ]
    kept = ["cat", "7", 'a;=b,"c"\nd', "猫", "marker 2", "3d printer"]
    scores = torch.eye(len(altered + kept))
    samples = [dict(pred_score=row, gt_label=row.argmax()) for row in scores]
    runner = evaluated(tmp_path, "classification", TopKAccuracy(), altered + kept, samples)
    report = report_of(runner, tmp_path)
    expected = [f"'{name}" for name in altered] + kept
    assert [row["class"] for row in table(tmp_path / "per_class.csv")] == expected
    assert [row["predicted"] for row in table(tmp_path / "per_image.csv")] == expected
    assert list(report.per_class) == altered + kept


def test_the_confusion_of_many_classes_shows_those_with_errors(tmp_path):
    names, scores = [f"c{label}" for label in range(40)], torch.eye(40)
    samples = [dict(pred_score=scores[min(label, 38)], gt_label=label) for label in range(40)]
    runner = evaluated(tmp_path, "classification", TopKAccuracy(), names, samples)
    page = report_of(runner, tmp_path).page.read_text()
    assert page_rows(page, "Confusion matrix")[-1] == ["c39", *[""] * 28, "1", ""]
    assert "The 10 classes with the fewest errors" in page
    assert "c39 taken for c38 (100%)" in page and len(pictures(page)) == 1


def test_a_metric_of_the_users_own_still_gets_a_page(detector, tmp_path):
    detector.loop.evaluator.metrics, detector.scores = [object()], {"mine": 0.25}
    report = report_of(detector, tmp_path)
    assert page_rows(report.page.read_text(), "All metrics") == [["mine", "0.25"]]
    assert report.per_class == {} and table(tmp_path / "per_image.csv") == []


@pytest.mark.parametrize("name", REPORT_FILES)
def test_a_users_file_is_not_replaced(detector, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(OutputError, match=name):
        report_of(detector, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_show_dir_replaces_only_its_own_pictures(detector, tmp_path):
    folder, dataset = tmp_path / "shown", detector.test_dataloader.dataset

    def show():
        hook = ShowHook(folder, score_thr=0.75)
        hook.before_test(detector)
        outputs = [BaseDataElement(**one) for one in dataset]
        hook.after_test_iter(detector, outputs=outputs)
        return sorted(path.name for path in folder.glob("*.jpg"))

    assert show() == ["00000_0.jpg", "00001_1.jpg"]
    picture = np.array(Image.open(folder / "00001_1.jpg"))
    assert [marks_at(picture, box, 1) for box in (C, D)] == [{"false"}, set()]
    (folder / "holiday.jpg").write_text("mine")
    dataset.pop()
    assert show() == ["00000_0.jpg", "holiday.jpg"]
    (folder / "00000_0.jpg").write_text("edited")
    with pytest.raises(OutputError, match="00000_0"):
        show()
