"""The ops, through mmcv's own wrappers. Where mmcv is compiled, these test its ops instead."""

import copy
import inspect
import math
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torchvision
from mmengine.registry import DefaultScope

from swin_dense.errors import InstallationError
from swin_dense.openmmlab.compat.ops import has_compiled_ops, ops_in_use, provide_mmcv_ops
from swin_dense.ops import nms
from tests.openmmlab.agreement import (
    assert_close,
    assert_same_values_and_gradients,
    share_random_weights,
)
from tests.support.device import DEVICE, counting, on_device

ops = pytest.importorskip("mmcv.ops")
stand_in_only = pytest.mark.skipif(has_compiled_ops(), reason="compiled mmcv is in use")


def scattered_boxes(count, classes=5):
    torch.manual_seed(0)
    corners = torch.rand(count, 2) * 500
    boxes = torch.cat([corners, corners + 60 + torch.rand(count, 2) * 200], dim=1)
    return boxes, torch.randperm(count) / count, torch.randint(classes, (count,))


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5, 0.7])
@pytest.mark.parametrize("whole", [False, True], ids=["floats", "ties"])
def test_nms_among_neighbours_keeps_what_torchvision_keeps(threshold, whole):
    torch.manual_seed(0)
    corners = torch.rand(3000, 2) * torch.tensor([300, 12])
    boxes, scores = torch.cat([corners, corners + torch.rand(3000, 2) * 12], 1), torch.rand(3000)
    if whole:
        boxes, scores = boxes.round(), scores.round(decimals=1)
    assert nms._among_neighbours(boxes.numpy(), scores.numpy(), threshold) is not None
    expected = torchvision.ops.nms(boxes, scores, threshold)
    assert len(expected) < 2950 and torch.equal(nms.nms(boxes, scores, threshold, 0), expected)


def soft_nms_by_the_paper(boxes, scores, method, offset):
    iou = torchvision.ops.box_iou(*[boxes + torch.tensor([0, 0, offset, offset])] * 2).tolist()
    waiting, kept = dict(enumerate(scores.tolist())), {}
    while waiting:
        best = max(waiting, key=waiting.get)
        kept[best] = waiting.pop(best)
        for other in waiting:
            overlap = iou[best][other]
            if method == "gaussian":
                waiting[other] *= math.exp(-(overlap**2) / 0.5)
            elif overlap >= 0.3:
                waiting[other] *= 1 - overlap if method == "linear" else 0
        waiting = {other: score for other, score in waiting.items() if score >= 0.05}
    return kept


@pytest.mark.parametrize("count", [1, 200, 3000])
def test_batched_nms_suppresses_within_each_class(count):
    boxes, scores, labels = scattered_boxes(count)
    kept = ops.batched_nms(boxes, scores, labels, dict(type="nms", iou_threshold=0.5))[1]
    assert torch.equal(kept, torchvision.ops.batched_nms(boxes, scores, labels, 0.5))


@stand_in_only
def test_tied_scores_keep_their_order():
    boxes, scores, labels = scattered_boxes(3000)
    boxes, scores = boxes + labels[:, None] * 1000, scores.round(decimals=1)
    assert torch.equal(ops.nms(boxes, scores, 0.5)[1], torchvision.ops.nms(boxes, scores, 0.5))


def test_an_offset_counts_the_far_edges():
    boxes, scores = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]]), torch.tensor([0.9, 0.8])
    assert ops.nms(boxes, scores, 0.3)[1].tolist() == [0, 1]
    assert ops.nms(boxes, scores, 0.3, offset=1)[1].tolist() == [0]  # IoU 2/6


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize(("count", "offset"), [(0, 0), (1, 0), (120, 0), (120, 1)])
def test_soft_nms(method, count, offset):
    boxes, scores, labels = scattered_boxes(count, classes=3)
    boxes += labels[:, None] * 1000
    dets, kept = ops.soft_nms(boxes, scores, 0.3, 0.5, 0.05, method, offset)
    expected = soft_nms_by_the_paper(boxes, scores, method, offset)
    assert kept.tolist() == list(expected)
    assert dets[:, 4].tolist() == pytest.approx(list(expected.values()), abs=1e-5)
    assert torch.equal(dets[:, :4], boxes[kept])


@stand_in_only
def test_soft_nms_takes_a_round_for_each_box_of_one_class_not_of_all(monkeypatch):
    rounds = mock.Mock(wraps=nms._iou)
    monkeypatch.setattr(nms, "_iou", rounds)
    boxes, scores, labels = scattered_boxes(2000, classes=80)
    kept = ops.batched_nms(boxes, scores, labels, dict(type="soft_nms", iou_threshold=0.5))[1]
    assert rounds.call_count <= labels[kept].bincount().max() < len(kept) / 40


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_roi_align_and_its_gradient(layout):
    torch.manual_seed(0)
    features = torch.randn(2, 3, 20, 30).contiguous(memory_format=layout).requires_grad_()
    rois = torch.tensor([[0, 3.3, 4.1, 50, 30], [1, -5, 10, 70, 45]])
    pooled = ops.roi_align(features, rois, (7, 5), 0.5, 0, "avg", True)
    expected = torchvision.ops.roi_align(features, rois, (7, 5), 0.5, 0, aligned=True)
    assert_close(pooled, expected)
    direction = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(x, features, direction)[0] for x in (pooled, expected)))


@stand_in_only
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2, 3])])
def test_focal_loss_and_its_gradient(weight):
    torch.manual_seed(0)
    logits = (torch.randn(40, 3) * 20).requires_grad_()
    labels = torch.randint(4, (40,))
    loss = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, weight, "none")
    expected = torchvision.ops.sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], 0.25, 2.0)
    if weight is not None:
        expected = expected * torch.tensor([1.0, 2, 3, 1])[labels, None]
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(x.mean(), logits)[0] for x in (loss, expected)))


@stand_in_only
def test_deformable_attention_and_its_gradients():
    from mmcv.ops import multi_scale_deform_attn as deform

    torch.manual_seed(0)
    shapes = torch.tensor([[4, 5], [1, 3], [2, 1]])
    sizes = [(2, 25, 2, 4), (2, 70, 2, 3, 2, 2), (2, 70, 2, 3, 2)]
    # Many points lie outside the map, or between its last pixel and the zeros around it.
    value, *rest = inputs = [(torch.randn(size) + 0.5).requires_grad_() for size in sizes]
    expected = deform.multi_scale_deformable_attn_pytorch.__wrapped__(value, shapes, *rest)
    output = deform.multi_scale_deformable_attn_pytorch(value, shapes, *rest)
    assert_close(output, expected, 1e-5)
    gradients = [torch.autograd.grad(x.square().sum(), inputs) for x in (output, expected)]
    for actual, wanted in zip(*gradients, strict=True):
        assert_close(actual, wanted, 1e-5)


@stand_in_only
@pytest.mark.parametrize(("coordinates", "deterministic"), [(2, False), (4, False), (2, True)])
@on_device
def test_deformable_layers_on_a_device_wait_once_in_all(coordinates, deterministic):
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(deterministic)
    plain = ops.MultiScaleDeformableAttention(8, 2, 3, 3, dropout=0, batch_first=True)
    layer = copy.deepcopy(plain)
    share_random_weights(layer, plain)
    layer.to(DEVICE)
    shapes, points = torch.tensor([[4, 5], [1, 3], [2, 1]]), torch.rand(2, 25, 3, coordinates)
    seen = []

    def three_layers(module, inputs):
        device = module.value_proj.weight.device
        x, its_shapes, its_points = (x.to(device) for x in (*inputs, shapes, points))
        with counting() as counts:
            for _ in range(3):
                x = module(x, spatial_shapes=its_shapes, reference_points=its_points)
        seen.append(counts)
        return x.cpu()

    assert_same_values_and_gradients(layer, plain, [torch.randn(2, 25, 8)], three_layers)
    assert seen[0].waits.total() == 1
    assert ("grid_sampler_2d" in seen[0].launches) != deterministic


def test_dino_gives_float32_boxes_and_scores_under_autocast():
    from mmdet.models.dense_heads import DeformableDETRHead

    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        head = DeformableDETRHead(3, 8, num_pred_layer=1, loss_cls=dict(type="FocalLoss"))
    states, references = torch.randn(1, 2, 5, 8).bfloat16(), [torch.rand(2, 5, 4)]
    with torch.autocast("cpu", torch.bfloat16):
        outputs = head(states, references)
    assert all(map(torch.equal, outputs, head(states.float(), references)))


def test_mmcvs_transformer_may_be_imported_first():
    code = "import mmcv.cnn.bricks.transformer, swin_dense.openmmlab, mmdet.models"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def query_matching():
    from mmdet.models.task_modules import HungarianAssigner
    from mmengine.structures import InstanceData

    assigner = HungarianAssigner(dict(type="mmdet.CrossEntropyLossCost"))
    truth = InstanceData(labels=torch.tensor([0, 1]), masks=torch.eye(2).repeat(1, 6000))
    return lambda masks: assigner.assign(InstanceData(masks=masks), truth).gt_inds.tolist()


def test_queries_are_matched_in_float32():
    """The costs' sums are over 100,000, which float16 cannot hold."""
    logits = torch.tensor([[20.0, 40], [50, 50], [40, 20]]).repeat(1, 6000)
    with torch.autocast("cpu", torch.float16):
        assert query_matching()(logits.half()) == [2, 0, 1]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_diverged_step_is_matched_somehow_so_that_it_can_be_skipped(value):
    assert sorted(query_matching()(torch.full((3, 12000), value))) == [0, 1, 2]


@stand_in_only
def test_half_precision_values_do_not_round_the_sampling_points():
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    stripes = (torch.arange(1000) % 2).bfloat16().view(1, 1000, 1, 1)
    point, weight = torch.tensor([901.5 / 1000, 0.5]).view(1, 1, 1, 1, 1, 2), torch.ones([1] * 5)
    shapes = torch.tensor([[1, 1000]])
    assert MultiScaleDeformableAttnFunction.apply(stripes, shapes, None, point, weight, 64) == 1


@stand_in_only
def test_other_ops_say_that_they_need_compiled_mmcv():
    assert "torchvision" in ops_in_use()
    assert inspect.getmodule(ops.RoIAlign)  # probes every loaded module, the stand-in included
    with pytest.raises(InstallationError, match=r"'box_iou_rotated'.* needs compiled mmcv"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    with pytest.raises(InstallationError, match="pool_mode='max' needs compiled mmcv"):
        ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.zeros(1, 5))


@pytest.fixture
def install_extension(tmp_path, monkeypatch):
    """Puts a module with this source where `mmcv._ext` would be."""
    import mmcv

    def install(source):
        (tmp_path / "_ext.py").write_text(source)
        monkeypatch.setattr(mmcv, "__path__", [str(tmp_path)])
        monkeypatch.setattr(mmcv, "_ext", None, raising=False)
        monkeypatch.delitem(sys.modules, "mmcv._ext")
        provide_mmcv_ops()
        return sys.modules["mmcv._ext"]

    return install


def test_compiled_mmcv_wins_and_gets_contiguous_features(install_extension):
    from swin_dense.openmmlab.compat.half_precision import give_compiled_roi_align_contiguous_input

    extension = install_extension("seen = []\ndef roi_align_forward(x, *rest): seen.append(x)")
    assert ops_in_use() == "compiled mmcv"
    give_compiled_roi_align_contiguous_input()
    extension.roi_align_forward(torch.ones(1, 4, 4, 3).permute(0, 3, 1, 2), torch.zeros(1, 5))
    assert extension.seen[0].is_contiguous()


def test_mmcv_built_for_another_torch_is_replaced_with_a_warning(install_extension, caplog):
    install_extension("raise ImportError('undefined symbol: _ZN2at')")
    assert "torchvision" in ops_in_use()
    assert "undefined symbol" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_nms_keeps_no_duplicates(dtype):
    from mmdet.models.layers.bbox_nms import batched_nms

    boxes, scores, labels = scattered_boxes(3000, classes=80)
    boxes, config = boxes.to(dtype), dict(type="nms", iou_threshold=0.5)
    expected = batched_nms(boxes.float(), scores, labels, config)[1]
    for function in (batched_nms, ops.batched_nms):
        assert torch.equal(function(boxes, scores, labels, config)[1], expected)


def test_half_precision_head_outputs_give_float32_boxes():
    from mmdet.models import BBoxHead, RPNHead
    from mmengine.config import ConfigDict
    from mmengine.registry import DefaultScope

    torch.manual_seed(0)
    config = ConfigDict(
        nms=dict(type="nms", iou_threshold=0.7), nms_pre=50, max_per_img=50, score_thr=0.0
    )
    metas = [dict(img_shape=(1280, 1280))]
    anchors = dict(type="AnchorGenerator", scales=[1.1], ratios=[1.0], strides=[64])
    with DefaultScope.overwrite_default_scope("mmdet"):
        rpn, box_head = RPNHead(4, anchor_generator=anchors), BBoxHead(num_classes=1)
    outputs = [torch.randn(shape).bfloat16() for shape in [(1, 1, 20, 20), (1, 4, 20, 20)]]
    outputs += [torch.randn(50, 2).bfloat16(), torch.randn(50, 4).bfloat16()]

    def boxes(objectness, offsets, logits, deltas):
        proposals = rpn.predict_by_feat([objectness], [offsets], None, metas, config)[0].bboxes
        rois = torch.nn.functional.pad(proposals, (1, 0))
        logits, deltas = logits[: len(rois)], deltas[: len(rois)]
        found = box_head.predict_by_feat([rois], [logits], [deltas], metas, config)[0]
        labels = torch.zeros(len(rois), dtype=torch.long)
        return found.bboxes, box_head.regress_by_class(proposals, labels, deltas, metas[0])

    for actual, expected in zip(boxes(*outputs), boxes(*(x.float() for x in outputs)), strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(("stride", "map_size"), [(1, (6, 7)), (2, (3, 4)), (1, (11, 13))])
def test_modulated_deformable_convolution_samples_where_mmcvs_kernel_does(stride, map_size):
    """The last case is DyHead's: the kernel indexes a larger level's maps as its own."""
    from mmcv.ops import ModulatedDeformConv2d

    torch.manual_seed(0)
    layer = ModulatedDeformConv2d(4, 6, 3, stride=stride, padding=1, groups=2).double()
    layer.bias.data.normal_()
    image, maps = torch.randn(2, 4, 6, 7).double(), torch.randn(2, 27, *map_size).double()
    inputs = image.requires_grad_(), maps.requires_grad_(), layer.weight
    actual = layer(image, maps[:, :18], maps[:, 18:].sigmoid())

    height, width = actual.shape[2:]
    offsets, masks = maps[:, :18].flatten(1), maps[:, 18:].sigmoid().flatten(1)
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    expected = layer.bias[:, None, None]
    for tap in range(9):
        place, (down, across) = rows * width + columns, divmod(tap, 3)
        y = rows * stride - 1 + down + offsets[:, 2 * tap * height * width + place]
        x = columns * stride - 1 + across + offsets[:, (2 * tap + 1) * height * width + place]
        grid = torch.stack([x / 3 - 1, y / 2.5 - 1], dim=-1)
        samples = torch.nn.functional.grid_sample(image, grid, align_corners=True)
        samples = samples * masks[:, None, tap * height * width + place]
        weight = layer.weight[:, :, down, across, None, None]
        expected = expected + torch.nn.functional.conv2d(samples, weight, groups=2)
    results = [(x, torch.autograd.grad(x.square().sum(), inputs)) for x in (actual, expected)]
    torch.testing.assert_close(*results)
