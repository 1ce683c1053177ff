"""One file against PyTorch, at sizes from a single pixel to several windows on the last level."""

import re
import sys

import numpy as np
import onnx
import pytest
import torch

from swin_dense.errors import CheckpointError
from swin_dense.exporting.tracing import check_against_torch, trace
from swin_dense.inference.onnx_files import open_session, run_session, set_constant
from swin_dense.tasks.traceable import NoOnnxForm
from tests.exporting.models import photos, tiny_net, whole_export

CLASSIFIER, UPERNET, MASK_RCNN = "swin_t_imagenet", "upernet_swin_t_ade20k", "mask_rcnn_swin_t_coco"
SIZES = [(1, 1, 1), (3, 5, 3), (1, 2, 301), (2, 97, 33), (1, 224, 224), (1, 229, 263)]
FEW_SIZES = [(2, 5, 3), (2, 9, 30), (1, 131, 75)]


@torch.no_grad()
def check(net, graph=None, sizes=FEW_SIZES):
    """Returns the file's outputs at each size."""
    session, results = open_session(graph or trace(net)), []
    for size in sizes:
        images = photos(*size, net.model.backbone.in_channels)
        actual, expected = run_session(session, images), net.expected_outputs(images)
        assert {k: (x.shape, x.dtype) for k, x in actual.items()} == {
            k: (x.shape, x.dtype) for k, x in expected.items()
        }
        for name in expected.keys() - {"boxes", "labels", "masks"}:  # near ties may swap those
            np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-4, err_msg=str(size))
        (passed, summary), count = net.compare(actual, expected), len(expected.get("boxes", ()))
        assert passed, (size, summary)
        assert count == 0 or summary.startswith(f"{count} of {count} "), summary
        results.append(actual)
    return results


@pytest.mark.parametrize("name", [CLASSIFIER, UPERNET, MASK_RCNN])
def test_every_size(name):
    net, graph = whole_export(name)
    onnx.checker.check_model(graph, full_check=True)
    assert [(each.domain, each.version) for each in graph.opset_import] == [("", 17)]
    assert [each.name for each in graph.graph.input] == ["images"]
    found = check(net, graph, SIZES)[-1]
    if name == MASK_RCNN:
        assert list(found) == ["boxes", "scores", "labels", "image_index", "masks"]
        assert len(found["boxes"]) == 100 and len(set(found["labels"])) > 1
        assert 0 < found["masks"].mean() < 0.5


@pytest.mark.parametrize("name", [CLASSIFIER, UPERNET, MASK_RCNN])
def test_openvino_agrees_when_run_as_the_manual_says(name, monkeypatch, pytestconfig, tmp_path):
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)  # its import reports to Intel
    manual = (pytestconfig.rootpath / "docs/export.md").read_text()
    (example,) = re.findall(r"```python\n(import openvino.*?)```", manual, re.DOTALL)
    (net, graph), images = whole_export(name), photos(2, 131, 75)
    onnx.save(graph, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    exec(example, shown := dict(images=images))
    outputs = {name: shown["outputs"][name] for name in net.outputs}
    with torch.no_grad():
        passed, summary = net.compare(outputs, net.expected_outputs(images))
    assert passed, summary


def test_no_detections():
    graph = onnx.ModelProto()
    graph.CopyFrom(whole_export(MASK_RCNN)[1])
    set_constant(graph, "score_thr", 1.0)
    found = run_session(open_session(graph), photos(2, 45, 50))
    assert [x.shape for x in found.values()] == [(0, 4), (0,), (0,), (0,), (0, 45, 50)]


@pytest.mark.parametrize(
    "options",
    [
        dict(window_size=12, act_cfg=dict(type="GELU", approximate="tanh"), patch_norm=False),
        dict(use_abs_pos_embed=True, qkv_bias=False, qk_scale=0.4, patch_size=2, out_indices=[1]),
        dict(variant="v2", window_size=8, shift_small_maps=False),
        dict(variant="mixer", window_size=4, shift_small_maps=False),
    ],
    ids=str,
)
def test_backbones(options):
    options = dict(shift_small_maps=True, out_indices=(0, 1), depths=[2, 1, 1, 1]) | options
    check(tiny_net(CLASSIFIER, dict(backbone=options), backbone_only=True), sizes=SIZES[:4])


@pytest.mark.parametrize(
    "options",
    [
        {
            "backbone.in_channels": 5,
            "data_preprocessor": dict(mean=range(90, 95), std=range(50, 55), bgr_to_rgb=False),
            "data_preprocessor.test_cfg": dict(size=(40, 80)),
            "decode_head": dict(type="UPerHead", align_corners=True, pool_scales=(2, 5)),
            "decode_head.norm_cfg": dict(type="GN", num_groups=4),
        },
        {
            "data_preprocessor": dict(test_cfg=dict(size_divisor=32), pad_val=1, bgr_to_rgb=False),
            "decode_head": dict(
                _delete_=True,
                type="FCNHead",
                in_channels=32,
                in_index=1,
                channels=8,
                num_classes=3,
                act_cfg=dict(type="PReLU"),
            ),
        },
    ],
    ids=["settings", "another head"],
)
def test_other_segmentors(options):
    check(tiny_net(UPERNET, options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cascade_mask_rcnn_swin_t_coco", {}),
        (
            "faster_rcnn_swin_t_coco",
            {"neck.type": "PAFPN", "roi_head.bbox_head.reg_class_agnostic": True},
        ),
        ("htc_swin_t_coco", {}),
        ("atss_swin_t_coco", {}),
    ],
    ids=["cascade", "faster", "htc", "atss"],
)
def test_other_detectors(name, options):
    assert len(check(tiny_net(name, options))[-1]["boxes"]) > 10


def test_a_detectors_settings_and_no_proposals():
    options = {
        "roi_head.bbox_roi_extractor.finest_scale": 8,  # boxes on every level
        "roi_head.mask_head.class_agnostic": True,
        "roi_head.mask_roi_extractor.roi_layer": dict(aligned=False, sampling_ratio=2),
        "test_cfg.rpn.min_bbox_size": 6,  # more than the first image has
        "test_cfg.rcnn": dict(max_per_img=-1, score_thr=0.3, mask_thr_binary=0.2),
    }
    first, _, last = check(tiny_net(MASK_RCNN, options))
    assert first["masks"].shape == (0, 5, 3) and len(last["boxes"]) > 10


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("mask2former_swin_t_coco", {}, "architecture, .*Mask2Former"),
        ("mask2former_swin_t_ade20k", {}, "decode.head.* \\w*Mask2FormerHead"),
        ("dino_swin_t_coco", {}, "architecture, .*DINO"),
        (MASK_RCNN, {"test_cfg.rcnn.nms.type": "soft_nms"}, "soft_nms"),
        (MASK_RCNN, {"test_cfg.rcnn.nms.class_agnostic": True}, "nms.class_agnostic"),
        (UPERNET, {"test_cfg.mode": "slide"}, "slide"),
        (UPERNET, {"decode_head": dict(type="PSPHead", in_channels=16, in_index=0)}, "PSPHead"),
    ],
)
def test_anything_else_is_refused_by_name(name, options, named):
    with pytest.raises(NoOnnxForm, match=named):
        trace(tiny_net(name, options))


def test_a_subclass_is_tried_and_the_check_decides():
    net = tiny_net(MASK_RCNN)
    head = net.model.rpn_head

    class MyRPNHead(type(head)):
        def forward(self, levels):
            return super().forward([2 * level for level in levels])

    head.__class__ = MyRPNHead
    graph = trace(net)
    assert len(check_against_torch(graph, net, "m.pth")) == 3
    predict = MyRPNHead.predict  # which the file restates
    MyRPNHead.predict = lambda *args, **kwargs: [found[:3] for found in predict(*args, **kwargs)]
    with pytest.raises(CheckpointError, match=r"(?s)m\.pth differs.*rpn_head MyRPNHead"):
        check_against_torch(graph, net, "m.pth")


def test_code_that_branches_on_a_size_is_refused():
    net = tiny_net(CLASSIFIER, {"backbone.out_indices": [0]}, backbone_only=True)
    net.model.backbone.norm0.register_forward_hook(lambda _, x, y: y if y.shape[1] < 999 else -y)
    with pytest.raises(NoOnnxForm, match=r"branches on a tensor in test_tracing\.py"):
        trace(net)


def test_the_check_fails_for_another_models_file():
    net, graph = whole_export(CLASSIFIER)
    assert len(check_against_torch(graph, net, "m.pth")) == 3
    with pytest.raises(CheckpointError, match=r"m\.pth differs from the model"):
        check_against_torch(graph, tiny_net(CLASSIFIER), "m.pth")
