import copy
import json
import math
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense.errors import ConfigError, DataError
from swin_dense.openmmlab.det import coco_metric
from swin_dense.openmmlab.det.coco_metric import CocoMetric, FastCocoMetric
from swin_dense.openmmlab.det.coco_scoring import AP_NAMES, AR_NAMES
from tests.openmmlab.det.coco_cases import CLASSES, coco_of, random_case, run_metric, sample

BOX, OTHER_BOX = [10, 10, 40, 40], [100, 80, 40, 40]


@pytest.fixture(params=["hotcoco", "pycocotools"])
def ours(request, monkeypatch, tmp_path):
    if request.param == "pycocotools":
        monkeypatch.setitem(sys.modules, "hotcoco", None)
    return partial(run_metric, FastCocoMetric, tmp_path)


@pytest.fixture
def mmdets(tmp_path):
    return partial(run_metric, CocoMetric, tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_all_twelve_numbers_equal_pycocotools(ours, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(coco_metric, "round", lambda value, _: value, raising=False)
    limits = [1, 3, 100]
    options = dict(proposal_nums=limits, metric_items=AP_NAMES + AR_NAMES)
    scores, metric = ours(*random_case(seed), **options, outfile_prefix=f"{tmp_path}/out")
    for kind, name in (("bbox", "box"), ("segm", "mask")):
        truth = COCO(tmp_path / "truth.json")
        results = json.loads((tmp_path / f"out.{kind}.json").read_text())
        if kind == "segm":  # with a box, pycocotools takes the box's area for the mask's
            results = [{key: r[key] for key in r if key != "bbox"} for r in results]
        oracle = COCOeval(truth, truth.loadRes(results), kind)
        oracle.params.maxDets = limits
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
        twelve = [scores[f"coco/{kind}_{item}"] for item in AP_NAMES + AR_NAMES]
        assert twelve == pytest.approx(oracle.stats, abs=1e-12)
        precision = oracle.eval["precision"][..., 0, -1]
        precision = np.where(precision < 0, np.nan, precision)
        per_class = metric.findings.class_scores
        np.testing.assert_allclose(metric.findings.curves[name], precision[0].T)
        np.testing.assert_allclose(per_class[f"{name} AP"], precision.mean((0, 1)))
        np.testing.assert_allclose(per_class[f"{name} AP50"], precision[0].mean(0))


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(classwise=True),
        dict(metric_items=AP_NAMES + AR_NAMES, prefix="val"),
        dict(metric="proposal"),
        dict(iou_thrs=np.array([0.3, 0.75])),
    ],
)
def test_keys_and_values_equal_mmdets(ours, mmdets, options):
    coco, samples = random_case(1)
    for one in samples:
        one["pred_instances"]["mask_scores"] = one["pred_instances"]["scores"].flip(0)
    expected = mmdets(coco, samples, **options)[0]
    expected = {key: value for key, value in expected.items() if not math.isnan(value)}
    assert ours(coco, samples, **options)[0] == pytest.approx(expected)


def test_proposal_fast_is_the_share_of_objects_found(ours):
    case = coco_of({1: [(BOX, 0, False), (OTHER_BOX, 1, False)], 2: [(BOX, 0, False)], 3: []})
    found = [sample(1, [OTHER_BOX, BOX], [0, 0], [0.9, 0.8]), sample(2, [], [], [])]
    metrics = ours(case, found, metric="proposal_fast", proposal_nums=(1, 5))[0]
    assert metrics == pytest.approx({"coco/AR@1": 1 / 3, "coco/AR@5": 2 / 3})


def test_ground_truth_can_come_from_the_samples(ours, mmdets):
    coco, samples = random_case(2)
    for one in samples:
        one["instances"] = [
            dict(bbox=[x, y, x + w, y + h], bbox_label=a["category_id"] - 1, mask=a["segmentation"])
            for a in coco["annotations"]
            for x, y, w, h in [a["bbox"]]
            if a["image_id"] == one["img_id"]
        ]
    assert ours(None, samples)[0] == mmdets(None, samples)[0]


def test_ids_and_order_in_the_file_do_not_matter(ours):
    coco, samples = random_case(3)
    expected = ours(coco, samples, classwise=True)[0]
    renumbered, new_ids = copy.deepcopy(coco), {1: 90, 2: 0, 3: 7}
    renumbered["categories"] = [
        dict(id=50, name="dog"),  # an unused parent with a real class's name
        *(dict(id=new_ids[id_], name=CLASSES[id_ - 1]) for id_ in (3, 2, 1)),
        dict(id=8, name="not the model's"),
    ]
    for annotation in renumbered["annotations"]:
        annotation.update(id=0, category_id=new_ids[annotation["category_id"]])
    for item, key in [
        *((image, "id") for image in renumbered["images"]),
        *((annotation, "image_id") for annotation in renumbered["annotations"]),
        *((one, "img_id") for one in samples),
    ]:
        item[key] = f"photo {item[key]:03}"
    assert ours(renumbered, samples, classwise=True)[0] == expected


def test_a_model_that_detects_nothing_scores_zero(ours):
    nothing = sample(1, [], [], [])
    nothing["pred_instances"]["masks"] = torch.zeros(0, 150, 200, dtype=torch.bool)
    diverged = sample(2, [BOX], [0], [math.nan])
    metrics, metric = ours(coco_of({1: [(BOX, 0, False)], 2: []}), [nothing, diverged])
    assert metrics["coco/bbox_mAP"] == metrics["coco/segm_mAP"] == 0
    assert [(row.values["missed"], row.values["false"]) for row in metric.findings.images] == [
        (1, 0),
        (0, 0),
    ]


def test_a_class_without_objects_has_no_score(ours):
    found = sample(1, [BOX, OTHER_BOX], [0, 1], [0.8, 0.9])
    metrics, metric = ours(coco_of({1: [(BOX, 0, False)]}), [found], classwise=True)
    assert metrics["coco/bbox_mAP"] == metrics["coco/cat_precision"] == 1
    assert "coco/dog_precision" not in metrics
    np.testing.assert_allclose(metric.findings.class_scores["mask AP"], [1, np.nan, np.nan, np.nan])


def test_max_dets_lets_120_perfect_detections_score_one(ours):
    boxes = [[x, y, 8, 8] for x in range(0, 200, 10) for y in range(0, 60, 10)]
    case = coco_of({1: [(box, 0, False) for box in boxes]})
    found = [sample(1, boxes, [0] * 120, [0.9] * 120)]
    assert ours(case, found)[0]["coco/bbox_mAP"] == 0.832  # 84 of the 101 recalls are reached
    metrics = ours(case, found, max_dets=120)[0]
    assert metrics["coco/bbox_mAP"] == metrics["coco/segm_mAP"] == 1


def test_objects_without_a_mask_are_left_out_of_mask_scores(ours):
    case = coco_of({1: [(BOX, 0, False), (OTHER_BOX, 0, False)]})
    del case["annotations"][0]["segmentation"]
    assert ours(case, [sample(1, [BOX, OTHER_BOX], [0, 0], [0.9, 0.8])])[0]["coco/segm_mAP"] == 1


def test_format_only_writes_the_files_own_ids(ours, tmp_path):
    unlabelled = coco_of({17: []})
    del unlabelled["annotations"]
    unlabelled["categories"] = [dict(id=40, name="dog"), dict(id=3, name="cat")]
    found = sample(17, [BOX, OTHER_BOX, BOX], [0, 1, 2], [0.5, 0.25, 0.1])
    assert ours(unlabelled, [found], format_only=True, outfile_prefix=f"{tmp_path}/a/b")[0] == {}
    boxes = json.loads((tmp_path / "a/b.bbox.json").read_text())
    assert boxes[0] == dict(image_id=17, bbox=BOX, score=0.5, category_id=3)
    assert boxes[1]["category_id"] == 40
    assert boxes[2]["category_id"] not in (3, 40)
    masks = json.loads((tmp_path / "a/b.segm.json").read_text())
    assert [mask["segmentation"] for mask in masks] == list(found["pred_instances"]["masks"])


def test_results_gathered_from_processes_in_any_order_score_the_same(ours):
    coco, samples = random_case(4)
    expected, metric = ours(coco, samples, prefix="p")
    metric.process({}, samples[1::2] + samples[::2])
    gathered = pickle.loads(pickle.dumps(metric.results))
    assert {f"p/{k}": v for k, v in metric.compute_metrics(gathered).items()} == expected


@pytest.mark.parametrize("metric_class", [FastCocoMetric, CocoMetric])
def test_half_precision_predictions_are_scored(tmp_path, metric_class):
    one = sample(1, [BOX], [0], [0.5])
    for key in ("bboxes", "scores"):
        one["pred_instances"][key] = one["pred_instances"][key].bfloat16()
    metrics = run_metric(metric_class, tmp_path, coco_of({1: [(BOX, 0, False)]}), [one])[0]
    assert metrics["coco/bbox_mAP"] == 1


def test_mistakes_are_named(ours):
    case, found = coco_of({1: [(BOX, 0, False)]}), sample(1, [BOX], [1], [0.5])
    with pytest.raises(DataError, match=r"missing\.json does not exist"):
        FastCocoMetric("missing.json")
    with pytest.raises(DataError, match="no image with the id 2"):
        ours(case, [sample(2, [], [], [])])
    with pytest.raises(DataError, match="is one of the model's classes"):
        ours(case, [found], classes=["car", "bus"])
    with pytest.raises(ConfigError, match="more classes than"):
        ours(case, [found], classes=["cat"])
    with pytest.raises(ConfigError, match="no ground truth"):
        ours(None, [found])
    for option in (dict(max_dets=0), dict(metric_items=["AP"]), dict(proposal_nums=[1, 9])):
        with pytest.raises(ConfigError, match=next(iter(option))):
            ours(case, [found], **option)
    case["annotations"][0]["segmentation"] = []
    with pytest.raises(DataError, match="boxes but no masks"):
        ours(case, [found])
    del found["pred_instances"]["masks"]
    with pytest.raises(ConfigError, match="predicts no masks"):
        ours(case, [found])
