"""`check --model` on labels with known errors, and a model that reads the truth from the image."""

import base64
import csv
import io
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from benchmarks.wrong_labels import count_found
from swin_dense.cli import main
from swin_dense.data.description import Instance, Sample
from swin_dense.errors import ConfigError, DataError, OutputError
from swin_dense.evaluation.review import check
from swin_dense.tasks import TASKS
from swin_dense.tasks.classification.result import Classification
from swin_dense.tasks.detection.result import Detections
from swin_dense.tasks.review import LABEL_COLOUR, MODEL_COLOUR
from tests.inference.conftest import perfect  # noqa: F401
from tests.inference.perfect import CLASSES

pytestmark = pytest.mark.usefixtures("perfect")
CAT, DOGS, MARKUP = CLASSES
FIRST, SECOND, EMPTY = [10, 10, 30, 40], [70, 20, 40, 30], [20, 70, 30, 20]  # x, y, width, height


def write_photo(path, number):
    """An object of class 1 at FIRST, and one of class 2 at SECOND. Gives its true label map."""
    pixels = np.zeros((100, 128, 3), np.uint8)
    pixels[..., 2] = (
        np.random.default_rng(number).integers(90, 200, (10, 8)).repeat(10, 0).repeat(16, 1)
    )
    pixels[10:50, 10:40, :2], pixels[20:50, 70:110, :2] = (240 - number, 100), (220 - number, 200)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels[..., 1] // 100


def write_objects(root, changed, split="train"):
    """COCO labels for ten photos. `changed` has other (class, box, crowd) rows for some."""
    images, annotations = [], []
    for number in range(10):
        write_photo(root / split / f"{number}.png", number)
        images.append(dict(id=number, file_name=f"{number}.png", width=128, height=100))
        for label, box, *crowd in changed.get(number, [(1, FIRST), (2, SECOND)]):
            own = dict(id=len(annotations) + 1, image_id=number, iscrowd=len(crowd))
            annotations.append(dict(own, category_id=label, bbox=box))
    categories = [dict(id=label, name=CLASSES[label]) for label in (2, 1)]
    labels = dict(images=images, annotations=annotations, categories=categories)
    (root / split / "_annotations.coco.json").write_text(json.dumps(labels))
    return root


def rows_of(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        words, numbers = ("kind", "label", "predicted"), ("x0", "y0", "x1", "y1")
        return [
            (row["image"][-5], *map(row.get, words), *(float(row[key]) for key in numbers))
            for row in csv.DictReader(file)
        ]


def cards_of(page):
    def picture(text):
        return np.array(Image.open(io.BytesIO(base64.b64decode(text)))).astype(int)

    figures = re.findall(r"<b>\d+\. (.*?)\.</b>(.*?)</figure>", page.read_text(), re.DOTALL)
    return {kind: list(map(picture, re.findall(r'base64,([^"]*)', rest))) for kind, rest in figures}


def shows(picture, colour):
    return (np.abs(picture - colour).max(axis=2) < 50).sum() > 100


def test_each_kind_of_wrong_box_is_named_and_no_right_one(tmp_path, monkeypatch, capsys):
    changed = {
        1: [(1, FIRST)],
        2: [(1, FIRST), (2, SECOND), (1, EMPTY)],
        3: [(2, FIRST), (2, SECOND)],
        4: [(1, [2, 2, 48, 56]), (2, SECOND)],
        5: [(1, FIRST), (2, [60, 0, 68, 100], "crowd")],
    }
    write_objects(tmp_path / "data", changed)
    monkeypatch.chdir(tmp_path)
    assert main(["check", "data", "--model", "perfect.pth"]) == 0
    assert "Reviewed 19 labelled objects. The 4 most doubtful" in capsys.readouterr().out
    assert sorted(rows_of(tmp_path / "label_review/review.csv")) == [
        ("1", "missing label", "", MARKUP, 70, 20, 110, 50),
        ("2", "no evidence", DOGS, "", 20, 70, 50, 90),
        ("3", "swapped class", MARKUP, DOGS, 10, 10, 40, 50),
        ("4", "loose", DOGS, DOGS, 2, 2, 50, 58),
    ]
    page = tmp_path / "label_review/review.html"
    assert MARKUP not in page.read_text() and "&lt;b&gt;&amp;" in page.read_text()
    marks = {
        kind: (shows(left, LABEL_COLOUR), shows(right, MODEL_COLOUR))
        for kind, (left, right) in cards_of(page).items()
    }
    assert marks == {
        "Missing label": (False, True),
        "No evidence": (True, False),
        "Swapped class": (True, True),
        "Loose": (True, True),
    }
    assert main(["check", "data", "--model", "perfect.pth", "--json"]) == 0  # over its own files
    assert json.loads(capsys.readouterr().out)["review"]["suspects"] == 4


def test_each_kind_of_wrong_region_is_named_and_no_right_one(tmp_path, perfect):  # noqa: F811
    perfect.task, root = "segmentation", tmp_path / "data"
    changed = {
        1: (np.s_[20:50, 70:110], 0),
        2: (np.s_[70:90, 20:50], 1),
        3: (np.s_[10:50, 10:40], 2),
        4: (np.s_[10:60, 10:50], 1),
        5: (np.s_[:, 60:], 255),
        6: (np.s_[9:51, 9:41], 1),  # an outline that is one pixel out
    }
    (root / "masks").mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(CLASSES), encoding="utf-8")
    for number in range(10):
        labels = write_photo(root / f"images/{number}.png", number)
        window, label = changed.get(number, (np.s_[:0], 0))
        labels[window] = label
        Image.fromarray(labels).save(root / f"masks/{number}.png")
    review = check(root, model="perfect.pth", out=tmp_path / "out").review
    assert sorted(rows_of(review.table)) == [
        ("1", "missing label", CAT, MARKUP, 70, 20, 110, 50),
        ("2", "no evidence", DOGS, CAT, 20, 70, 50, 90),
        ("3", "swapped class", MARKUP, DOGS, 10, 10, 40, 50),
        ("4", "loose", DOGS, CAT, 10, 10, 50, 60),
    ]
    assert review.labels == 29 and len(cards_of(review.page)) == 4


def test_images_in_the_wrong_folder_come_surest_first(tmp_path):
    reviewer = TASKS["classification"].reviewer(CLASSES)
    for number, scores in enumerate([(0.9, 0.1, 0), (0.3, 0.4, 0.3), (0, 0, 1), (0.3, 0.7, 0)]):
        sample = Sample(tmp_path / str(number), tmp_path, label=CAT)
        reviewer.process(
            sample,
            Classification(scores=np.float32(scores), class_names=CLASSES, height=9, width=9),
        )
    assert [(each.image.name, each.kind, each.predicted) for each in reviewer.evaluate()] == [
        ("2", "swapped class", MARKUP),
        ("3", "swapped class", DOGS),
        ("1", "no evidence", DOGS),
    ]


def test_planted_errors_outrank_a_poor_models_own(tmp_path):
    """It misses half of the small objects, places those loosely, and sees things that are not."""
    random, samples, results = np.random.default_rng(0), [], {}
    for number in range(100):
        sides = np.tile(random.choice([10, 60, 60], (8, 1)), 2)
        starts = np.column_stack([np.arange(8) * 120 + 30, random.uniform(30, 900, 8)])
        labels, is_small = random.integers(3, size=8), sides[:, 0] == 10
        objects = [Instance(CLASSES[labels[i]], [*starts[i], *sides[i]]) for i in range(8)]
        sample = Sample(tmp_path / str(number), tmp_path, instances=objects[:6])
        sample.facts = SimpleNamespace(width=1000, height=1000)
        boxes = np.hstack([starts, starts + sides]) + random.normal(0, 1.2, (8, 4))
        scores = np.append(random.uniform(0.6, 1, 6), random.uniform(0.05, 0.6, 2))
        found = Detections(
            boxes=boxes,
            scores=scores,
            labels=labels,
            masks=None,
            class_names=CLASSES,
            height=1000,
            width=1000,
        )
        kept = np.flatnonzero(~is_small | (random.random(8) < 0.5))
        samples.append(sample)
        results[sample.image] = found[kept[np.argsort(-scores[kept])]]
    labels, planted, found = count_found("detection", CLASSES, samples, results, 0.04, range(3))
    assert labels == 600 and list(planted.values()) == [18] * 4
    # An error on an object that the model misses cannot be found, and a sixth of them are missed.
    assert found.total() >= 0.7 * planted.total()


def test_refusals_and_a_dataset_without_a_train_split(tmp_path, perfect):  # noqa: F811
    data, out = write_objects(tmp_path / "data", {}, split="test"), tmp_path / "out"
    result = check(data, model="perfect.pth", out=out)
    assert (result.review.labels, result.review.suspects) == (20, [])
    assert "The model agrees with all" in str(result)
    result.review.table.write_text("my notes")
    runs = len(perfect.batches)
    with pytest.raises(OutputError, match=r"review\.csv would be replaced"):
        check(data, model="perfect.pth", out=out)
    with pytest.raises(DataError, match="holds files of the dataset"):
        check(data, model="perfect.pth", out=data)
    with pytest.raises(ConfigError, match="needs `model`"):
        check(data, out=out)
    perfect.class_names = ("a", "b", "c")
    with pytest.raises(DataError, match="None of the dataset's classes"):
        check(data, model="perfect.pth", out=tmp_path / "other")
    assert result.review.table.read_text() == "my notes" and len(perfect.batches) == runs
