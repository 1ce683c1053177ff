"""Panoptic quality, labels and fusion against torchmetrics, mmdet, and cases worked by hand."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoPanopticDataset
from mmdet.datasets.transforms import LoadPanopticAnnotations
from mmdet.models.seg_heads import MaskFormerFusionHead
from mmdet.structures import DetDataSample
from torchmetrics.detection import PanopticQuality

from swin_dense import Panoptic
from swin_dense.checkpoints.published import PUBLISHED, published_classes
from swin_dense.images import rle
from swin_dense.openmmlab.det.panoptic import FastMaskFormerFusionHead, LoadPanopticLabels
from swin_dense.openmmlab.det.panoptic_metric import PanopticQualityMetric
from swin_dense.tasks import TASKS
from swin_dense.tasks.base import Request
from tests.support.scenes import STUFF, THINGS, scene, write_scenes

NAMES = (*THINGS, *STUFF)
VOID = len(NAMES)


def scored(pairs, crowds=()):
    """Maps are in mmdet's form: the label, plus 1000 times the object's number."""
    metric = PanopticQualityMetric(things=2)
    metric.dataset_meta = dict(classes=NAMES)
    for true, found in pairs:
        segments = [
            dict(label=value % 1000, crowd=value in crowds, mask=mask)
            for value, mask in rle.encode_each(np.atleast_2d(true)).items()
            if value != VOID
        ]
        prediction = dict(sem_seg=torch.tensor(np.atleast_2d(found))[None])
        metric.process(
            {}, [dict(img_path="a", true_segments=segments, pred_panoptic_seg=prediction)]
        )
    return metric.compute_metrics(metric.results), metric.findings.per_class()


def test_scores_equal_torchmetrics():
    """Only the labels have void: unlike COCO, torchmetrics also forgives void in a prediction."""
    random, pairs = np.random.default_rng(0), []
    for _ in range(30):
        _, numbers, kinds = scene(random, 32, 40)
        guesses = np.where(random.random(len(kinds)) < 0.2, random.integers(5), kinds)
        true, found = (
            np.array([VOID, *(k + 1000 * n * (k < 2) for n, k in enumerate(each, 1))])[
                numbers.clip(1)
            ]
            for each in (kinds, guesses)
        )
        true[:, : random.integers(12)] = VOID
        pairs.append((true, np.roll(found, random.integers(-2, 3, 2), (0, 1))))
    oracle = PanopticQuality({0, 1}, {2, 3, 4}, True, return_sq_and_rq=True, return_per_class=True)
    for pair in pairs:
        true, found = (torch.tensor(np.dstack([x % 1000, x // 1000]))[None] for x in pair)
        oracle.update(found, true)
    expected = 100 * oracle.compute().numpy()
    scores, per_class = scored(pairs)
    assert (expected > 10).all() and (expected[:, 0] < 90).all()
    for column, key in enumerate(("PQ", "SQ", "RQ")):
        values = expected[:, column]
        assert [per_class[name][key] for name in NAMES] == pytest.approx(values)
        means = [scores[key + ending] for ending in ("", "_th", "_st")]
        assert means == pytest.approx([values.mean(), values[:2].mean(), values[2:].mean()])


BALL, OTHER, CROWD, CRATE, SKY = 1000, 2000, 3000, 4001, 2


@pytest.mark.parametrize(
    ("true", "found", "quality", "counts"),
    [
        # What a prediction covers of void is no part of the union.
        ([BALL, BALL, VOID, VOID, VOID], [BALL] * 5, 100, (1, 0, 0)),
        # What it leaves void of an object is.
        ([BALL] * 4, [BALL, BALL, BALL, VOID], 75, (1, 0, 0)),
        # An IoU of exactly one half is no match.
        ([BALL] * 4, [BALL, BALL, VOID, VOID], 0, (0, 1, 1)),
        # An extra object is excused where over half of it lies on void, but not half.
        ([BALL, VOID, VOID, SKY], [BALL, OTHER, OTHER, OTHER], 100, (1, 0, 0)),
        ([BALL, VOID, SKY], [BALL, OTHER, OTHER], 100 / 1.5, (1, 0, 1)),
        # A crowd is neither missed nor found, and together with void it excuses its own class.
        ([BALL, CROWD, CROWD], [BALL, OTHER, OTHER], 100, (1, 0, 0)),
        ([BALL, CROWD, VOID, SKY], [BALL, OTHER, OTHER, OTHER], 100, (1, 0, 0)),
        # Unlike void, it stays in the union.
        ([BALL, BALL, BALL, CROWD], [BALL] * 4, 75, (1, 0, 0)),
    ],
)
def test_void_and_crowds(true, found, quality, counts):
    ball = scored([(true, found)], crowds=[CROWD])[1]["ball"]
    assert ball["PQ"] == pytest.approx(quality)
    assert (ball["found"], ball["missed"], ball["false"]) == counts


def test_a_crowd_excuses_no_other_class_and_absent_classes_do_not_count():
    scores, per_class = scored([([BALL, CROWD, CROWD], [BALL, CRATE, CRATE])], crowds=[CROWD])
    assert per_class["crate"]["false"] == 1 and "PQ" not in per_class["sky"]
    assert scores["PQ"] == scores["PQ_th"] == 50 and "PQ_st" not in scores


def test_labels_equal_mmdets(tmp_path, monkeypatch):
    """mmdet takes one function from panopticapi, which COCO's format defines."""
    utils = SimpleNamespace(rgb2id=lambda colours: colours.astype(int) @ [1, 256, 256**2])
    monkeypatch.setitem(sys.modules, "panopticapi", SimpleNamespace(utils=utils))
    file = write_scenes(tmp_path, dict(val=4)) / "annotations/panoptic_val.json"
    file.write_text(file.read_text().replace('2, "iscrowd": 0', '2, "iscrowd": 1', 1))
    folders = dict(img=str(tmp_path / "val"), seg=str(file.with_suffix("")))
    dataset = CocoPanopticDataset(str(file), dict(classes=NAMES), data_prefix=folders)
    crowds = 0
    for index in range(4):
        ours, theirs = (
            step(dataset.get_data_info(index) | dict(ori_shape=(48, 60)))
            for step in (LoadPanopticLabels(things=2), LoadPanopticAnnotations())
        )
        for key in ("gt_seg_map", "gt_bboxes_labels", "gt_ignore_flags"):
            assert np.array_equal(ours[key], theirs[key])
        assert np.array_equal(ours["gt_masks"].masks, theirs["gt_masks"].masks)
        assert torch.equal(ours["gt_bboxes"].tensor, theirs["gt_bboxes"].tensor)
        crowds += sum(each["crowd"] for each in ours["true_segments"])
    assert crowds == 1


@pytest.mark.parametrize("filters", [False, True])
@pytest.mark.parametrize("sureness", [0, 6])
def test_fusion_equals_mmdets(filters, sureness):
    torch.manual_seed(0)
    logits, maps = sureness * torch.randn(4, 20, 6), 4 * torch.randn(4, 20, 12, 16) - 5
    samples = [DetDataSample(metainfo=dict(img_shape=(10, 15), ori_shape=(31, 44)))] * 4
    settings = dict(filter_low_score=filters, iou_thr=0.9)
    ours, theirs = (
        torch.cat([r["pan_results"].sem_seg for r in head.predict(logits, maps, samples, True)])
        for head in (FastMaskFormerFusionHead(2, 3, settings), MaskFormerFusionHead(2, 3, settings))
    )
    assert torch.equal(ours, theirs) and (len(ours.unique()) > 8) == bool(sureness)


def test_a_result_is_filtered_and_converted():
    found = Panoptic(
        segment_map=np.array([[1, 1, 2, 0], [3, 3, 2, 4]], np.uint16),
        labels=np.array([2, 0, 1, 0]),
        scores=np.array([1, 0.95, 0.9, 0.85], np.float32),
        **dict(things=2, class_names=NAMES, height=2, width=4),
    )
    assert found.to_detections().boxes.tolist() == [[2, 0, 3, 2], [0, 1, 2, 2], [3, 1, 4, 2]]
    assert found.to_segmentation().areas == dict(ball=3, crate=2, sky=2)
    task, nodata = TASKS["panoptic"], np.array([[0, 0, 1, 0]] * 2, bool)
    left = task.finish(found, (2, 4), nodata, Request(NAMES, classes=["ball", "sky"]))
    assert left.segment_map.tolist() == [[1, 1, 0, 0], [0, 0, 0, 2]]
    assert left.names == ["sky", "ball"] and left.is_thing.tolist() == [False, True]
    assert [(shape.area, label) for shape, label, _ in task.map_features(left)] == [(2, 2), (1, 0)]
    assert np.array(task.preview_layers(left)["low"]).tolist()[1] == [255, 255, 255, 0]


def test_the_published_files_have_mmdets_classes(tmp_path):
    name = PUBLISHED["mask2former_swin_t_coco_panoptic"].source.rpartition("/")[2]
    assert published_classes(tmp_path / name) == [*CocoPanopticDataset.METAINFO["classes"]]
