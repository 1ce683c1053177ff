"""The RPN and the RoI heads against mmdet's, on the CPU and on a device that is not the CPU."""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData, PixelData
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.model_pairs import upstream_heads
from swin_dense.config.walk import as_list, nodes
from swin_dense.openmmlab.det import targets
from swin_dense.openmmlab.det.roi_heads import FastStandardRoIHead
from swin_dense.openmmlab.fast_types import use_fast_types
from tests.configs.models import build, slimmed
from tests.openmmlab.agreement import assert_close
from tests.support.device import DEVICE, counting, on_device

MASK, CASCADE = "mask_rcnn_swin_t_coco", "cascade_mask_rcnn_swin_t_coco"
HEIGHT, WIDTH = 96, 128
SHAPES = [(HEIGHT, WIDTH), (61, 90)]  # the second image is padded


def random_boxes(count, height=HEIGHT, width=WIDTH):
    corners = torch.rand(count, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.08 + torch.rand(count, 2) * 0.3], dim=1)
    return boxes * torch.tensor([width, height] * 2)


def batch_with(*counts):
    """Each image has a crowd region, and its first two objects have the same box."""
    torch.manual_seed(1)
    batch = []
    for count, (height, width) in zip(counts, SHAPES, strict=True):
        boxes = random_boxes(count, height, width)
        boxes[1:2] = boxes[:1]
        masks = BitmapMasks((torch.rand(count, height, width) > 0.5).byte().numpy(), height, width)
        sample = DetDataSample(
            metainfo=dict(img_shape=(height, width), ori_shape=(height, width)),
            gt_instances=InstanceData(bboxes=boxes, labels=torch.randint(3, (count,)), masks=masks),
            ignored_instances=InstanceData(bboxes=random_boxes(1, height, width)),
            gt_sem_seg=PixelData(sem_seg=torch.randint(5, (1, HEIGHT, WIDTH))),
        )
        sample.set_metainfo(dict(pad_shape=(height, width), scale_factor=(0.9, 1.1)))
        batch.append(sample)
    return batch


def models_of(name, **everywhere):
    """Ours and mmdet's with the same weights. Each setting is changed wherever it occurs."""
    cfg = slimmed(name)
    for node in nodes(cfg.model):
        node.update({key: value for key, value in everywhere.items() if key in node})
    return pair_from(cfg)


def pair_from(cfg):
    theirs = copy.deepcopy(cfg)
    theirs.model = upstream_heads(cfg.model)
    ours, theirs = (revert_sync_batchnorm(build(one)).train() for one in (cfg, theirs))
    ours.load_state_dict(theirs.state_dict())
    for part in (*ours.roi_head.modules(), *theirs.roi_head.modules()):
        if type(part) is torch.nn.ReLU:  # a rounding error at its kink would change gradients
            part.forward = torch.nn.functional.silu
    return ours, theirs


def backbone_maps(device="cpu"):
    torch.manual_seed(2)
    maps = [torch.randn(2, 32 << i, HEIGHT >> i + 2, WIDTH >> i + 2) for i in range(4)]
    return [level.to(device).requires_grad_() for level in maps]


@contextmanager
def same_samples():
    """Both samplers take the first candidates."""

    def falling(like):
        return torch.linspace(2, 1, like.shape[1]).expand(like.shape).to(like.device)

    with (
        mock.patch.object(targets, "random_keys", falling),
        mock.patch.object(RandomSampler, "random_choice", lambda _, among, count: among[:count]),
    ):
        yield


def step(model, batch, maps):
    """The losses, after their backward pass. The backbone is skipped."""
    with mock.patch.object(model.backbone, "forward", return_value=maps):
        total, losses = model.parse_losses(model.loss(None, batch))
    total.backward()
    return losses


def assert_same_step(ours, theirs, batch, device="cpu"):
    results = []
    for model, where in ((ours, device), (theirs, "cpu")):
        maps = backbone_maps(where)
        with same_samples():
            losses = step(model.to(where), [copy.deepcopy(x).to(where) for x in batch], maps)
        weights = [x for name, x in model.named_parameters() if not name.startswith("backbone")]
        results.append((losses, [x.grad for x in (*maps, *weights)]))
    (losses, gradients), (their_losses, their_gradients) = results
    assert list(losses) == list(their_losses)
    for name, loss in losses.items():
        assert loss.item() == pytest.approx(their_losses[name].item(), rel=1e-4, abs=1e-6), name
    for actual, expected in zip(gradients, their_gradients, strict=True):
        assert_close(actual.cpu(), expected, 3e-4)


CASES = {
    "no objects": (MASK, (0, 0), {}),
    "one empty image": (MASK, (0, 4), {}),
    "300 objects": (MASK, (300, 7), {}),
    "crowds": (MASK, (5, 3), dict(ignore_iof_thr=0.3)),
    "fewer candidates than slots": (MASK, (5, 3), dict(num=128, max_per_img=20)),
    "other settings": (MASK, (5, 3), dict(neg_pos_ub=1.5, pos_weight=2, reg_class_agnostic=True)),
    "Faster R-CNN": ("faster_rcnn_swin_t_coco", (5, 3), dict(add_gt_as_proposals=False)),
    "Cascade": (CASCADE, (30, 0), {}),
    "HTC": ("htc_swin_t_coco", (5, 30), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_are_mmdets(case):
    name, counts, settings = CASES[case]
    ours, theirs = models_of(name, **settings)
    batch = batch_with(*counts)
    assert ours.rpn_head.trains_whole_batches() and ours.roi_head.trains_whole_batches(batch)
    assert_same_step(ours, theirs, batch)


@pytest.mark.parametrize("case", ["no objects", "300 objects", "crowds", "Cascade", "HTC"])
@on_device
def test_so_they_are_with_fixed_shapes_on_a_device(case):
    name, counts, settings = CASES[case]
    with mock.patch.multiple(targets, _PAIRS_AT_ONCE=2**17, _MASK_PIXELS_AT_ONCE=2**16):
        assert_same_step(*models_of(name, **settings), batch_with(*counts), DEVICE)


def test_class_weights_and_a_deeper_rpn():
    cfg = slimmed(MASK)
    cfg.model.roi_head.bbox_head.loss_cls.class_weight = np.linspace(0.5, 2, 81).tolist()
    cfg.model.rpn_head.num_convs = 2
    cfg.model.train_cfg.rcnn.soft_mask_target = True
    assert_same_step(*pair_from(cfg), batch_with(5, 3))


class DoubledLosses:
    def bbox_loss(self, *args):
        results = super().bbox_loss(*args)
        return results | dict(loss_bbox={name: 2 * x for name, x in results["loss_bbox"].items()})


def as_polygons(batch):
    for sample in batch:
        corners = sample.gt_instances.bboxes[:, [0, 1, 2, 1, 0, 3]].numpy()
        sample.gt_instances.masks = PolygonMasks([[x] for x in corners], *sample.img_shape)
    return batch


@pytest.mark.parametrize("unknown", ["loss", "assigner", "sampler", "polygons", "subclass"])
def test_what_the_batched_path_does_not_know_runs_mmdets_code(unknown):
    cfg, batch = slimmed(MASK), batch_with(5, 3)
    model = cfg.model
    if unknown == "loss":
        model.rpn_head.loss_bbox = model.roi_head.bbox_head.loss_bbox = dict(type="BalancedL1Loss")
    elif unknown == "assigner":
        for stage in (model.train_cfg.rpn, model.train_cfg.rcnn):
            stage.assigner.update(neg_iou_thr=(0.05, 0.3), gt_max_assign_all=False)
    elif unknown == "sampler":
        model.train_cfg.rcnn.sampler.type = "OHEMSampler"
    elif unknown == "polygons":
        batch = as_polygons(batch)
    ours, theirs = pair_from(cfg)
    if unknown == "subclass":
        for head in (ours.roi_head, theirs.roi_head):
            head.__class__ = type("Own", (DoubledLosses, type(head)), {})
    assert not ours.roi_head.trains_whole_batches(batch)
    assert_same_step(ours, theirs, batch)


@pytest.mark.parametrize("low_quality", [True, False])
@pytest.mark.parametrize("least", [0.0, 0.3])
def test_ties_are_assigned_as_by_mmdet(low_quality, least):
    """Whole coordinates on a small grid make most boxes equally close to several objects."""
    torch.manual_seed(0)
    grid_boxes = lambda *shape: torch.randint(1, 5, (*shape, 2, 2)).cumsum(-2).flatten(-2).float()  # noqa: E731
    assigner = MaxIoUAssigner(0.5, 0.3, least, ignore_iof_thr=0.9, match_low_quality=low_quality)
    batch = [
        DetDataSample(
            gt_instances=InstanceData(bboxes=grid_boxes(count), labels=torch.zeros(count).long()),
            ignored_instances=InstanceData(bboxes=grid_boxes(1)),
        )
        for count in (300, 6, 0)
    ]
    boxes, usable = grid_boxes(3, 400), torch.rand(3, 400) > 0.2
    objects, positive, negative = targets.assign(
        assigner, boxes, usable, targets.GroundTruth.of(batch)
    )
    assert not (positive | negative)[~usable].any()
    ours = (objects + 1).where(positive, negative.long() - 1)
    for i, sample in enumerate(batch):
        priors = InstanceData(priors=boxes[i, usable[i]])
        expected = assigner.assign(priors, sample.gt_instances, sample.ignored_instances)
        assert torch.equal(ours[i, usable[i]], expected.gt_inds)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.size = max([self.size, *sizes])
        return result


def test_memory_does_not_grow_with_the_crowd():
    """At 800x1216 with 2,000 objects, the IoUs would take 3.9 GB, and float masks 7.8 GB."""
    with torch.device("meta"), LargestTensor() as largest:
        truth = targets.GroundTruth(torch.empty(2, 2000, 4), torch.empty(2, 2000).bool(), [])
        anchors, usable = torch.empty(2, 243_000, 4), torch.empty(2, 243_000).bool()
        targets.assign(MaxIoUAssigner(0.7, 0.3), anchors, usable, truth)
        bits, numbers = torch.empty(2000, 800, 152, dtype=torch.uint8), torch.empty(256).long()
        targets._crop_bits(bits, 1216, numbers, torch.empty(256, 4), targets.Pooling((28, 28)))
    assert 1e8 < largest.size < 6e8


def test_the_sampler_draws_from_mmdets_distribution():
    """How often each pair of candidates is drawn together, which includes each one's own rate."""
    torch.manual_seed(0)
    draws, box = 1500, torch.tensor([[0.0, 0, 10, 10]])
    boxes = box + torch.tensor([0.0] * 5 + [4] * 2 + [20] * 9)[:, None] * torch.tensor([1, 0, 1, 0])
    assigner, sampler = MaxIoUAssigner(0.5, 0.3, 0.5), RandomSampler(num=8, pos_fraction=0.25)
    truth = InstanceData(bboxes=box, labels=torch.tensor([0]))
    batch = targets.GroundTruth.of([DetDataSample(gt_instances=truth)] * draws)
    usable = torch.ones(draws, len(boxes), dtype=torch.bool)
    samples = targets.draw_samples(assigner, sampler, boxes.expand(draws, -1, -1), usable, batch)
    ours = torch.zeros(draws, 17).scatter_(1, samples.candidates, samples.real.float())
    theirs, priors = torch.zeros(draws, 17), InstanceData(priors=boxes)
    assigned = assigner.assign(priors, truth)
    for row in theirs:
        drawn = sampler.sample(copy.copy(assigned), priors, truth)
        row[drawn.pos_inds] = row[drawn.neg_inds] = 1
    assert torch.equal(ours.sum(1), theirs.sum(1)) and not ours[:, 6:8].any()
    four_deviations = 4 * (2 * 0.25 / draws) ** 0.5
    assert (ours.T @ ours - theirs.T @ theirs).abs().max() / draws < four_deviations


@pytest.mark.parametrize("batched", [True, False])
def test_an_object_with_an_empty_mask_can_train_its_box_alone(batched):
    cfg = slimmed(MASK)
    cfg.model.roi_head.mask_head.ignore_empty_masks = True
    ours, theirs = pair_from(cfg)
    batch = batch_with(5, 3)
    batch[1].gt_instances.masks.masks[:] = 0
    with (
        same_samples(),
        mock.patch.object(FastStandardRoIHead, "trains_whole_batches", return_value=batched),
    ):
        losses, both = (step(model, batch, backbone_maps()) for model in (ours, theirs))
        first = step(theirs, batch[:1], [level[:1] for level in backbone_maps()])
        batch[0].gt_instances.masks.masks[:] = 0
        assert step(ours, batch, backbone_maps())["loss_mask"] == 0
    assert_close(losses["loss_mask"], first["loss_mask"])
    assert abs(both["loss_mask"] - first["loss_mask"]) > 1e-3
    assert_close(losses["loss_bbox"], both["loss_bbox"])


@pytest.mark.parametrize("name", [MASK, CASCADE, "faster_rcnn_swin_t_coco"])
def test_predictions_are_mmdets(name):
    found = []
    for model in models_of(name, score_thr=0.0125, min_bbox_size=12):
        with torch.no_grad(), mock.patch.object(model.backbone, "forward") as backbone:
            backbone.return_value = backbone_maps()
            found.append(model.eval().predict(None, batch_with(0, 0)))
    for ours, theirs in zip(*found, strict=True):
        ours, theirs = ours.pred_instances, theirs.pred_instances
        assert len(theirs) > 20
        assert_close(ours.scores, theirs.scores)
        rows = [torch.cat([x.bboxes, x.labels[:, None]], dim=1) for x in (ours, theirs)]
        assert torch.cdist(*rows, p=1).amin(0).max() < 0.01  # near ties may swap places


@pytest.mark.parametrize(("name", "launches", "waits"), [(MASK, 650, 6), (CASCADE, 1700, 12)])
@on_device
def test_launches_and_waits_after_the_backbone(name, launches, waits):
    cfg = slimmed(name)
    for head in as_list(cfg.model.roi_head.mask_head):
        head.num_convs = 4  # as deep as the real one, so as many launches
    model = revert_sync_batchnorm(build(cfg)).train().to(DEVICE)
    for objects in (7, 60, 300):
        model.zero_grad()
        batch = [sample.to(DEVICE) for sample in batch_with(objects, objects)]
        maps = backbone_maps(DEVICE)
        with counting() as counts:
            step(model, batch, maps)
        assert counts.launches.total() <= launches and counts.waits.total() <= waits, counts


@pytest.mark.parametrize("name", [MASK, CASCADE, "htc_swin_t_coco", "upernet_swin_t_ade20k"])
def test_upstreams_types_are_swapped_for_the_shipped_ones(name):
    shipped = slimmed(name).model
    model = upstream_heads(shipped)
    assert "Fast" not in str(model)
    use_fast_types(model)
    model.pop("auxiliary_head", shipped.pop("auxiliary_head", None))
    assert model == shipped


def test_the_parts_of_an_unknown_roi_head_stay():
    model = ConfigDict(roi_head=dict(type="PointRendRoIHead", mask_head=dict(type="FCNMaskHead")))
    use_fast_types(model)
    assert model.roi_head.mask_head.type == "FCNMaskHead"
