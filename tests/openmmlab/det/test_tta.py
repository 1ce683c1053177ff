from typing import ClassVar

import numpy as np
import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask
from torchvision.ops import masks_to_boxes

from swin_dense.openmmlab.det.masks import as_rles
from tests.configs.models import batch_of, build, scope_of, slimmed

FAMILY = [
    "faster_rcnn_swin_t_coco",
    "mask_rcnn_swin_t_coco",
    "cascade_mask_rcnn_swin_t_coco",
    "htcpp_swin_b_coco",
]
HEIGHT, WIDTH = 50, 70
IMAGE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)


class Detector:
    def __init__(self, name, proposal_overlap=0.7, score_thr=0.0):
        self.cfg = slimmed(name)
        if self.cfg.model.test_cfg.get("rpn"):
            self.cfg.model.test_cfg.rpn.update(max_per_img=20)
            self.cfg.model.test_cfg.rpn.nms.iou_threshold = proposal_overlap
            self.cfg.model.test_cfg.rcnn.update(score_thr=score_thr, max_per_img=8)
        self.model = build(self.cfg)  # without init_weights, whose heads would hardly vary
        for key, parameter in self.model.named_parameters():
            if "conv_logits.bias" in key:
                parameter.data.zero_()

    @torch.no_grad()
    def plain(self, image):
        pipeline = [dict(type="LoadImage"), resize(2), dict(type="PackDetInputs")]
        (result,) = self.model.test_step(batch_of(self.cfg, pipeline, [dict(img=image)]))
        return result.pred_instances

    @torch.no_grad()
    def augmented(self, images, factors, flips):
        mirror = [dict(type="RandomFlip", prob=float(flip)) for flip in flips]
        views = [list(map(resize, factors)), mirror, [dict(type="PackDetInputs")]]
        pipeline = [dict(type="LoadImage"), dict(type="TestTimeAug", transforms=views)]
        with scope_of(self.cfg):
            wrapper = MODELS.build(dict(self.cfg.tta_model, module=self.model))
        batch = batch_of(self.cfg, pipeline, [dict(img=image) for image in images])
        return [result.pred_instances for result in wrapper.test_step(batch)]


def resize(factor):
    # Nearest, by a whole factor: mirroring before and after it give the same pixels.
    return dict(type="Resize", scale=(WIDTH * factor, HEIGHT * factor), interpolation="nearest")


def assert_same(found, expected, mirrored=False):
    assert len(found) == len(expected) == 8
    boxes = expected.bboxes
    if mirrored:
        boxes = torch.stack([WIDTH - boxes[:, 2], boxes[:, 1], WIDTH - boxes[:, 0], boxes[:, 3]], 1)
    torch.testing.assert_close(found.bboxes, boxes, atol=0.01, rtol=0)
    torch.testing.assert_close(found.scores, expected.scores)
    assert found.labels.tolist() == expected.labels.tolist()
    assert ("masks" in found) == ("masks" in expected)
    if "masks" in expected:
        ours, theirs = (coco_mask.decode(as_rles(side.masks)) for side in (found, expected))
        theirs = theirs[:, ::-1] if mirrored else theirs
        assert theirs.sum() > 100
        assert (ours != theirs).sum() <= 0.005 * theirs.sum()


@pytest.mark.parametrize("name", FAMILY)
def test_one_view_gives_the_plain_prediction_on_that_view(name):
    detector = Detector(name, proposal_overlap=1.0)  # so that merging drops no proposal
    (found,) = detector.augmented([IMAGE], [2], [False])
    assert_same(found, detector.plain(IMAGE))
    (found,) = detector.augmented([IMAGE], [2], [True])
    assert_same(found, detector.plain(IMAGE[:, ::-1]), mirrored=True)


@pytest.mark.parametrize("name", FAMILY[1:])
def test_all_views_count_alike_so_a_mirrored_image_gives_the_mirrored_result(name):
    found, mirrored = Detector(name).augmented([IMAGE, IMAGE[:, ::-1]], [1, 2], [False, True])
    assert_same(found, mirrored, mirrored=True)


@pytest.mark.parametrize("cause", ["no score is high enough", "no proposal"])
def test_finding_nothing(cause):
    detector = Detector("cascade_mask_rcnn_swin_t_coco", score_thr=1.0)
    if cause == "no proposal":
        detector.model.rpn_head.test_cfg.min_bbox_size = 1000
    (found,) = detector.augmented([IMAGE], [1], [False, True])
    assert found.bboxes.shape == (0, 4) and as_rles(found.masks) == []


class Spotter(BaseModel):
    """Finds the bright pixels, and is surer of them the further left they are."""

    test_cfg: ClassVar = dict(max_per_img=5)

    def __init__(self, with_boxes):
        super().__init__()
        self.with_boxes = with_boxes

    def forward(self, inputs, data_samples, mode):
        masks = inputs[0][:1] > 0
        boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
        data_samples[0].pred_instances = InstanceData(
            bboxes=boxes * self.with_boxes,
            scores=1 - boxes[:, 0] / WIDTH,
            labels=torch.tensor([3]),
            masks=masks,
        )
        return data_samples


@pytest.mark.parametrize("with_boxes", [True, False])
def test_other_detectors_give_each_object_once_from_its_surest_view(with_boxes):
    image = np.zeros_like(IMAGE)
    image[10:30, 50:55] = image[25:30, 50:63] = 255  # an L, nearer the left when mirrored
    detector = Detector("atss_swin_t_coco")
    detector.model = Spotter(with_boxes)
    (found,) = detector.augmented([image], [1], [False, True])
    assert found.bboxes.tolist() == [[50, 10, 63, 30]] and found.labels.tolist() == [3]
    assert found.scores.item() == pytest.approx(1 - 7 / WIDTH)
    assert np.array_equal(found.masks.numpy()[0], image[..., 0] > 0)


@pytest.mark.parametrize("name", ["atss_swin_t_coco", "sparse_rcnn_swin_t_coco"])
def test_pooled_boxes_equal_mmdets_up_to_the_models_own_limit(name):
    detector = Detector(name)
    settings = detector.model.test_cfg
    settings.get("rcnn", settings).update(max_per_img=8, score_thr=0.0)
    (found,) = detector.augmented([IMAGE], [1, 2], [False, True])
    merging = dict(nms=dict(type="nms", iou_threshold=0.6), max_per_img=8)
    detector.cfg.tta_model = dict(type="DetTTAModel", tta_cfg=merging)
    assert_same(found, *detector.augmented([IMAGE], [1, 2], [False, True]))
