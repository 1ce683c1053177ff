"""One file against PyTorch, at sizes from a single pixel to several windows on the last level."""

import numpy as np
import pytest

from swin_dense.deploy.check import compare, in_pytorch, in_runtime
from swin_dense.deploy.layers import NoOnnxForm
from swin_dense.deploy.models import graph_of
from tests.deploy.models import photos, session_of, tiny_model

CLASSIFIER, UPERNET, MASK_RCNN = "swin_t_imagenet", "upernet_swin_t_ade20k", "mask_rcnn_swin_t_coco"
SIZES = [(1, 1, 1), (3, 5, 3), (1, 2, 301), (2, 97, 33), (1, 224, 224), (1, 229, 263)]
FEW_SIZES = [(2, 9, 30), (1, 131, 75)]


def check_dense(model, task, sizes, bands=3):
    session = session_of(model, backbone_only=task == "backbone")
    for size in sizes:
        images = photos(*size, bands)
        actual, expected = in_runtime(session, images), in_pytorch(model, task, images)
        assert list(actual) == list(expected)
        for name, value in expected.items():
            assert actual[name].shape == value.shape
            np.testing.assert_allclose(actual[name], value, atol=1e-4, rtol=1e-4, err_msg=str(size))


def check_detections(model, sizes):
    """Returns what was found at the last size."""
    session = session_of(model)
    for size in sizes:
        images = photos(*size)
        actual, expected = in_runtime(session, images), in_pytorch(model, "detection", images)
        assert {k: (x.shape, x.dtype) for k, x in actual.items()} == {
            k: (x.shape, x.dtype) for k, x in expected.items()
        }
        np.testing.assert_array_equal(actual["image_index"], expected["image_index"])
        np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)
        result, count = compare(actual, expected), len(expected["boxes"])
        assert result.passed, (size, result.summary)
        assert count == 0 or result.summary.startswith(f"{count} of {count} "), result.summary
    return actual


@pytest.mark.parametrize(
    ("name", "task"),
    [(MASK_RCNN, "backbone"), (CLASSIFIER, "classification"), (UPERNET, "segmentation")],
)
def test_every_size(name, task):
    check_dense(tiny_model(name)[1], task, SIZES)


@pytest.mark.parametrize(
    "options",
    [
        dict(window_size=12, out_indices=(1, 2), act_cfg=dict(type="GELU", approximate="tanh")),
        dict(use_abs_pos_embed=True, qkv_bias=False, qk_scale=0.4, act_cfg=dict(type="SiLU")),
        dict(patch_size=2, patch_norm=False, window_size=4, depths=[3, 1, 1, 1]),
    ],
    ids=str,
)
def test_backbone_options(options):
    options = dict(shift_small_maps=True, out_indices=(0, 3)) | options
    check_dense(tiny_model(CLASSIFIER, dict(backbone=options))[1], "backbone", FEW_SIZES)


def test_five_bands_keep_their_order():
    preprocessor = dict(mean=[90, 100, 110, 120, 130], std=[50, 55, 60, 65, 70], bgr_to_rgb=False)
    _, model = tiny_model(UPERNET, {"backbone.in_channels": 5, "data_preprocessor": preprocessor})
    check_dense(model, "segmentation", FEW_SIZES, bands=5)


@pytest.mark.parametrize(
    "options",
    [
        {"decode_head.align_corners": True, "decode_head.pool_scales": (2, 5)},
        {"decode_head.type": "UPerHead", "decode_head.norm_cfg": dict(type="GN", num_groups=4)},
        {"data_preprocessor": dict(test_cfg=dict(size_divisor=32), pad_val=1, bgr_to_rgb=False)},
        {"data_preprocessor.test_cfg": dict(size=(40, 80))},
    ],
    ids=str,
)
def test_upernet_options(options):
    check_dense(tiny_model(UPERNET, options)[1], "segmentation", FEW_SIZES)


def test_mask_rcnn_at_every_size():
    found = check_detections(tiny_model(MASK_RCNN)[1], SIZES)
    assert len(found["boxes"]) == 100
    assert len(set(found["labels"])) > 1
    assert 0 < found["masks"].mean() < 0.5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cascade_mask_rcnn_swin_t_coco", {}),
        ("faster_rcnn_swin_t_coco", {"roi_head.bbox_head.reg_class_agnostic": True}),
        (
            MASK_RCNN,
            {
                "roi_head.bbox_roi_extractor.finest_scale": 8,  # boxes on every level
                "roi_head.mask_head.class_agnostic": True,
                "roi_head.mask_roi_extractor.roi_layer": dict(aligned=False, sampling_ratio=2),
                "test_cfg.rpn.min_bbox_size": 6,
                "test_cfg.rcnn": dict(max_per_img=-1, score_thr=0.3, mask_thr_binary=0.2),
            },
        ),
    ],
    ids=["cascade", "faster", "settings"],
)
def test_other_detectors(name, options):
    assert len(check_detections(tiny_model(name, options)[1], FEW_SIZES)["boxes"]) > 10


@pytest.mark.parametrize("key", ["test_cfg.rcnn.score_thr", "test_cfg.rpn.min_bbox_size"])
def test_no_detections_and_no_proposals(key):
    found = check_detections(tiny_model(MASK_RCNN, {key: 1000})[1], [(2, 45, 50)])
    assert found["masks"].shape == (0, 45, 50)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("htc_swin_t_coco", {}, "architecture, HybridTaskCascade"),
        ("atss_swin_t_coco", {}, "architecture, ATSS"),
        (MASK_RCNN, {"neck.type": "PAFPN"}, "neck, PAFPN"),
        (MASK_RCNN, {"test_cfg.rcnn.nms.type": "soft_nms"}, "soft_nms"),
        (MASK_RCNN, {"test_cfg.rcnn.nms.class_agnostic": True}, "nms.class_agnostic"),
        (UPERNET, {"test_cfg.mode": "slide"}, "slide"),
        (UPERNET, {"decode_head.act_cfg": dict(type="PReLU")}, "layer, PReLU"),
    ],
)
def test_anything_else_is_refused_by_name(name, options, named):
    with pytest.raises(NoOnnxForm, match=named):
        graph_of(tiny_model(name, options)[1], backbone_only=False)


def test_a_subclass_is_not_taken_for_its_parent():
    _, model = tiny_model(MASK_RCNN)
    model.neck.__class__ = type("FPN", (type(model.neck),), {"__module__": "mine"})
    with pytest.raises(NoOnnxForm, match=r"mine\.FPN"):
        graph_of(model, backbone_only=False)
