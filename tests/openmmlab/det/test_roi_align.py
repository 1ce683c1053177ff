import pytest
import torch

from swin_dense.openmmlab.det.rcnn_heads import FastRoIExtractor, SingleRoIExtractor
from swin_dense.ops.roi_align import readable
from tests.openmmlab.agreement import assert_close, assert_same_values_and_gradients
from tests.support.device import DEVICE, counting, on_device

STRIDES = [4, 8, 16]


def extractors(strides=STRIDES, **layer):
    layer = dict(type="RoIAlign", output_size=7, sampling_ratio=0) | layer
    return [
        extractor(layer, out_channels=3, featmap_strides=strides, finest_scale=24)
        for extractor in (FastRoIExtractor, SingleRoIExtractor)
    ]


def scene(strides=STRIDES):
    torch.manual_seed(0)
    maps = [torch.randn(2, 3, 160 // stride, 208 // stride) for stride in strides]
    corners = torch.rand(60, 2) * 260 - 40  # some cross the edge, and some lie outside
    boxes = torch.cat([corners, corners + torch.rand(60, 2) ** 2 * 200], dim=1)
    awkward = [
        [0, 0, 208, 160],
        [5, 5, 5, 5],
        [9, 0, 9, 160],
        [0, 7, 208, 7.1],
        [-90, -90, -50, -50],
    ]
    boxes = torch.cat([boxes, torch.tensor(awkward)])
    return maps, torch.cat([torch.randint(2, (len(boxes), 1)), boxes], dim=1)


@pytest.mark.parametrize(
    "layer", [{}, dict(sampling_ratio=2), dict(aligned=False), dict(output_size=(14, 3))]
)
@pytest.mark.parametrize("strides", [STRIDES, [8]])
@pytest.mark.parametrize("scale", [None, 1.3])
def test_equals_mmcv_in_values_and_gradients(layer, strides, scale):
    maps, rois = scene(strides)
    assert_same_values_and_gradients(
        *extractors(strides, **layer), maps, lambda m, x: m(x, rois, scale).mul_(2)
    )


@pytest.mark.parametrize("count", [0, 1])
def test_levels_without_boxes_still_get_a_gradient(count):
    maps, rois = scene()
    assert_same_values_and_gradients(*extractors(), maps, lambda m, x: m(x, rois[:count]))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("layer", [{}, dict(sampling_ratio=2, aligned=False)])
@on_device
def test_a_device_pools_without_waiting_or_else_without_atomic_sums(layer, deterministic):
    maps, rois = scene()
    fast, plain = extractors(**layer)
    uploaded, seen = rois.to(DEVICE), []

    def pool(extractor, levels):
        if extractor is plain:
            return plain(levels, rois)
        levels = [level.to(DEVICE, memory_format=torch.channels_last) for level in levels]
        with counting() as counts:
            pooled = fast(levels, uploaded)
        seen.append(counts)
        return pooled.cpu()

    torch.use_deterministic_algorithms(deterministic)
    assert_same_values_and_gradients(fast, plain, maps, pool)
    assert ("roi_align" in seen[0].launches) != deterministic
    assert deterministic or not seen[0].waits


def test_a_map_is_widened_once_and_again_if_it_changes():
    level = torch.randn(1, 3, 4, 4).bfloat16()
    assert readable(level) is readable(level)
    assert torch.equal(readable(level.mul_(2)), level.float())


def test_a_box_that_is_not_finite_gives_zeros():
    maps, rois = scene()
    rois[0, 3], rois[1, 4] = torch.nan, torch.inf
    fast, plain = extractors()
    pooled = fast(maps, rois)
    assert not pooled[:2].any()
    assert_close(pooled[2:], plain(maps, rois[2:]))


@pytest.mark.parametrize("which", [0, 1], ids=["ours", "repaired mmdet"])
def test_half_precision_features_do_not_round_the_boxes(which):
    maps, rois = scene()
    halves = [level.bfloat16() for level in maps]
    extractor = extractors()[which]
    with torch.autocast("cpu", torch.bfloat16):
        pooled = extractor(halves, rois)
    assert torch.equal(pooled, extractor([level.float() for level in halves], rois).bfloat16())
