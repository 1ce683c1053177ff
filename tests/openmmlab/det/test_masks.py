import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask

from swin_dense.openmmlab.det.masks import DumpDetResults, FastDumpDetResults, RleMasks, as_rles
from swin_dense.openmmlab.det.rcnn_heads import (
    FastFCNMaskHead,
    FastHTCMaskHead,
    FCNMaskHead,
    HTCMaskHead,
)
from tests.openmmlab.agreement import assert_same_values_and_gradients, share_random_weights

SMALL = dict(num_convs=1, in_channels=4, conv_out_channels=4, num_classes=3)
META = dict(ori_shape=(61, 83), scale_factor=(1.5, 2.0))
BOXES = [
    [10.3, 20.7, 70.1, 90.2],
    [0, 0, 124.5, 122],  # the whole image: runs go on from column to column
    [-20, -30, 40, 200],
    [100, 100, 150, 150],
    [30.2, 30.2, 31.1, 30.9],
    [40.2, 10, 40.2, 80],
    [10, 40.2, 80, 40.2],
]


def predict(head_class, threshold=0.5, rescale=True, activate_map=False, **options):
    head = head_class(**SMALL, **options)
    torch.manual_seed(0)
    logits = torch.randn(len(BOXES), head.conv_logits.out_channels, 28, 28) * 3 + 1
    found = InstanceData(bboxes=torch.tensor(BOXES), labels=torch.arange(len(BOXES)) % 3)
    found.scores = torch.linspace(1, 0.5, len(BOXES))
    maps = logits.sigmoid() if activate_map else logits
    test_cfg = ConfigDict(mask_thr_binary=threshold)
    return head.predict_by_feat([maps], [found], [META], test_cfg, rescale, activate_map)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(rescale=False),
        dict(threshold=0.2),
        dict(threshold=0),
        dict(class_agnostic=True),
        dict(activate_map=True),
    ],
)
@pytest.mark.parametrize("head", [FastFCNMaskHead, FastHTCMaskHead])
def test_pastes_the_same_pixels_as_mmdet(head, options):
    ours, theirs = predict(head, **options), predict(FCNMaskHead, **options)
    assert torch.equal(ours.bboxes, theirs.bboxes)
    assert np.array_equal(ours.masks.cpu().numpy(), theirs.masks.numpy())
    encoded = coco_mask.encode(np.asfortranarray(theirs.masks.permute(1, 2, 0).byte().numpy()))
    assert list(ours.masks) == as_rles(theirs.masks) == as_rles(encoded)


def test_a_negative_threshold_still_gives_probabilities():
    assert torch.equal(predict(FastFCNMaskHead, -1).masks, predict(FCNMaskHead, -1).masks)


@pytest.mark.parametrize(
    "classes", [(FastFCNMaskHead, FCNMaskHead), (FastHTCMaskHead, HTCMaskHead)]
)
@pytest.mark.parametrize("count", [0, 3])
def test_logits_and_gradients_equal_mmdet(classes, count):
    torch.manual_seed(0)
    fast, plain = (head(**SMALL) for head in classes)
    share_random_weights(fast, plain)

    def logits(head, x):
        return head(x[0], x[0], return_feat=False) if isinstance(head, HTCMaskHead) else head(x[0])

    assert_same_values_and_gradients(fast, plain, [torch.randn(count, 4, 14, 14)], logits)


def test_boxes_outside_the_image_or_not_finite_give_empty_masks():
    boxes = torch.tensor([[50, 50, 60, 60], [-9, -9, -5, -5], [0, 0, torch.nan, 9]])
    masks = RleMasks.paste(torch.ones(3, 28, 28), boxes, (20, 30))
    assert masks.shape == (3, 20, 30)
    assert coco_mask.area(list(masks)).tolist() == [0, 0, 0]


def test_no_image_sized_array_is_made():
    boxes = torch.tensor([[7000, 3000, 7200, 3100.0]] * 20)
    tracemalloc.start()
    masks = RleMasks.paste(torch.ones(20, 28, 28), boxes, (4000, 8000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 8000 / 10
    assert coco_mask.toBbox(masks[-1]).tolist() == [7000, 3000, 200, 100]


@pytest.mark.parametrize(
    "index",
    [2, -1, slice(1, 4), [4, 0], torch.arange(7) % 2 == 0, torch.zeros(7, dtype=torch.bool)],
)
def test_instances_can_be_indexed_and_joined(index):
    ours, theirs = predict(FastFCNMaskHead), predict(FCNMaskHead)
    ours, theirs = (InstanceData.cat([found[index], found]) for found in (ours, theirs))
    assert np.array_equal(ours.masks.numpy(), theirs.masks.numpy())
    order = torch.tensor([3, 1])
    assert np.array_equal(ours.masks[order].numpy(), theirs.masks[order].numpy())


def test_mmdet_draws_the_same_picture():
    from mmdet.structures import DetDataSample
    from mmdet.visualization import DetLocalVisualizer

    visualizer = DetLocalVisualizer()
    pictures = []
    for head in (FastFCNMaskHead, FCNMaskHead):
        np.random.seed(0)
        sample = DetDataSample(pred_instances=predict(head))
        visualizer.add_datasample("", np.zeros((61, 83, 3), np.uint8), sample, pred_score_thr=0.65)
        pictures.append(visualizer.get_image())
    assert pictures[0].any()
    assert np.array_equal(*pictures)


@pytest.mark.parametrize("metric_class", [FastDumpDetResults, DumpDetResults])
def test_dumps_the_same_file_as_mmdet(tmp_path, metric_class):
    dumped = []
    for metric, head in [(metric_class, FastFCNMaskHead), (DumpDetResults, FCNMaskHead)]:
        dump = metric(str(tmp_path / "out.pkl"))
        dump.process({}, [dict(img_id=1, pred_instances=predict(head).to_dict())])
        dump.evaluate(1)
        dumped.append(pickle.loads((tmp_path / "out.pkl").read_bytes())[0]["pred_instances"])
    assert dumped[0].keys() == dumped[1].keys()
    assert dumped[0]["masks"] == dumped[1]["masks"]


@pytest.mark.parametrize("classes", [1, 80])
def test_mask_logits_start_as_for_coco_however_few_the_classes(classes):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        head = FastFCNMaskHead(num_classes=classes, num_convs=1)
    head.init_weights()
    assert head.conv_logits.weight.std().item() == pytest.approx((2 / 80) ** 0.5, rel=0.15)
