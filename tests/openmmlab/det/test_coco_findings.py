import copy
from collections import Counter

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense.openmmlab.det.coco_metric import FastCocoMetric
from tests.openmmlab.det.coco_cases import CLASSES, coco_of, random_case, run_metric, sample

BOX, OTHER_BOX, CROWD = [10, 10, 40, 40], [100, 80, 40, 40], [0, 60, 80, 80]


def findings_for(folder, coco, samples):
    return run_metric(FastCocoMetric, folder, coco, samples, metric="bbox")[1].findings


def counted_by_pycocotools(coco, samples, threshold):
    """Matches only the detections from `threshold`, anew. Counts by (image, label, outcome)."""
    truth = COCO()
    truth.dataset = copy.deepcopy({**coco, "info": {}})
    truth.createIndex()
    results = [
        dict(image_id=one["img_id"], category_id=label + 1, bbox=[x, y, r - x, b - y], score=score)
        for one in samples
        for found in [one["pred_instances"]]
        for (x, y, r, b), label, score in zip(
            *(found[key].tolist() for key in ("bboxes", "labels", "scores")), strict=True
        )
        if score >= threshold
    ]
    run = COCOeval(truth, truth.loadRes(results), "bbox")
    run.params.iouThrs, run.params.areaRng = np.array([0.5]), [[0, 1e10]]
    run.evaluate()
    counts = Counter()
    for cell in filter(None, run.evalImgs):
        hits = cell["dtMatches"][0][~cell["dtIgnore"][0].astype(bool)] > 0
        place = cell["image_id"], cell["category_id"] - 1
        counts[(*place, "found")] = hits.sum()
        counts[(*place, "missed")] = (cell["gtIgnore"] == 0).sum() - hits.sum()
        counts[(*place, "false")] = len(hits) - hits.sum()
    return counts


def total(counts, image=None, label=None):
    sums = dict(found=0, missed=0, false=0)
    for (its_image, its_label, outcome), count in counts.items():
        sums[outcome] += count * (image in (None, its_image) and label in (None, its_label))
    return sums


def quality(found, missed, false):
    return dict(
        precision=found / max(found + false, 1),
        recall=found / max(found + missed, 1),
        f1=2 * found / max(2 * found + missed + false, 1),
    )


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_and_counts_equal_a_search_with_pycocotools(tmp_path, seed):
    coco, samples = random_case(seed)
    for one in samples:  # the first, which lie on objects, score higher, and many scores are equal
        found = one["pred_instances"]
        found["scores"] = (
            found["scores"] + torch.linspace(1, 0, len(found["scores"])).round()
        ) / 2.07
    findings = findings_for(tmp_path, coco, samples)
    scores = {score for one in samples for score in one["pred_instances"]["scores"].tolist()}
    every_cut = [counted_by_pycocotools(coco, samples, score) for score in scores]

    overall = {key: value for key, value in findings.thresholds.items() if key != "per_class"}
    by_label = {CLASSES.index(name): at for name, at in findings.thresholds["per_class"].items()}
    for label in (None, *range(len(CLASSES))):
        best_f1 = max(quality(**total(cut, label=label))["f1"] for cut in every_cut)
        ours = dict(overall if label is None else by_label.get(label, {}))
        assert ours.get("f1", 0) == pytest.approx(best_f1)
        if ours:
            there = counted_by_pycocotools(coco, samples, ours.pop("score_thr"))
            assert ours == pytest.approx(quality(**total(there, label=label)))

    counts = counted_by_pycocotools(coco, samples, overall["score_thr"])
    for row in findings.images:
        assert row.values == total(counts, image=int(row.path.removesuffix(".jpg")))
    for label, values in enumerate(findings.per_class().values()):
        assert total(counts, label=label).items() <= values.items()
    errors = [row.values["missed"] + row.values["false"] for row in findings.images]
    assert errors == sorted(errors, reverse=True) and len(errors) == len(samples)


@pytest.mark.parametrize(
    "right, wrong, threshold",
    [
        (0.8765, 0.2, 0.87),
        (0.87645, 0.8761, 0.8764),
        (0.999996, 0.99998, 0.99999),
        (0.0045, 0, 0.004),
    ],
)
def test_the_threshold_is_short_and_still_parts_the_scores(tmp_path, right, wrong, threshold):
    found = sample(1, [BOX, OTHER_BOX], [0, 0], [right, wrong])
    best = findings_for(tmp_path, coco_of({1: [(BOX, 0, False)]}), [found]).thresholds
    assert (best["score_thr"], best["f1"]) == (threshold, 1)


def test_a_model_that_finds_nothing_has_no_threshold(tmp_path):
    found = sample(1, [OTHER_BOX] * 2, [0, 0], [0.5, 0.1])
    findings = findings_for(tmp_path, coco_of({1: [(BOX, 0, False)]}), [found])
    assert findings.thresholds == {}
    assert findings.images[0].values == dict(found=0, missed=1, false=1)


def test_confusion_tells_a_wrong_class_from_a_miss_and_a_stray_detection(tmp_path):
    objects = [(BOX, 0, False), (OTHER_BOX, 1, False), (CROWD, 0, True)]
    case = coco_of({1: objects, 2: [(BOX, 2, False)]})
    # The dog is taken for a cat, the cat is found twice and as a dog, and one cat is in the crowd.
    boxes = [OTHER_BOX, BOX, BOX, BOX, [5, 70, 20, 20]]
    found = [sample(1, boxes, [0, 0, 0, 1, 0], [0.9] * 5), sample(2, [], [], [])]
    confusion = findings_for(tmp_path, case, found).confusion
    cells = zip(confusion.true, confusion.predicted, confusion.counts, strict=True)
    assert {(confusion.names[i], confusion.names[j]): count for i, j, count in cells} == {
        ("cat", "cat"): 1,
        ("dog", "cat"): 1,
        ("猫", "(none)"): 1,
        ("(none)", "cat"): 1,
        ("(none)", "dog"): 1,
    }
