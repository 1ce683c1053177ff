import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.openmmlab.seg.uper_head import FastUPerHead, UPerHead
from swin_dense.ops import conv
from tests.openmmlab.agreement import (
    assert_close,
    assert_same_values_and_gradients,
    share_random_weights,
)
from tests.support.device import DEVICE, counting, on_device

WIDTHS = [4, 6, 8, 10]


def heads(**options):
    torch.manual_seed(0)
    options = dict(norm_cfg=dict(type="BN"), dropout_ratio=0, num_classes=5) | options
    fast, plain = (
        head(in_channels=WIDTHS, in_index=[0, 1, 2, 3], channels=8, **options)
        for head in (FastUPerHead, UPerHead)
    )
    share_random_weights(fast, plain)
    return fast, plain


def pyramid(count, height, width):
    return [
        torch.randn(count, channels, -(-height // 2**i), -(-width // 2**i))
        for i, channels in enumerate(WIDTHS)
    ]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(*[st.integers(1, 20)] * 4, st.booleans())
def test_fusion_equals_convolving_the_upsampled_map(height, width, rows, columns, align_corners):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, height, width), torch.randn(4, 3, 3, 3)
    upsampled = F.interpolate(x, (rows, columns), mode="bilinear", align_corners=align_corners)
    assert_close(
        conv.conv3x3_of_upsampled(x, weight, (rows, columns), align_corners),
        F.conv2d(upsampled, weight, padding=1),
        1e-5,
    )


@pytest.mark.parametrize("size", [(16, 16), (37, 21), (3, 50), (1, 1)])
@pytest.mark.parametrize(
    "options", [{}, dict(align_corners=True), dict(norm_cfg=None, pool_scales=(2, 5))]
)
def test_equals_mmseg_in_values_and_gradients(monkeypatch, size, options):
    monkeypatch.setattr(conv, "_MIN_CHANNELS", 1)
    monkeypatch.setattr(conv, "_MIN_TILES", 8)
    fast, plain = heads(**options)
    assert_same_values_and_gradients(
        fast.eval(), plain.eval(), pyramid(2, *size), lambda m, x: m(x)
    )


def test_training_equals_mmseg_and_keeps_the_same_statistics():
    fast, plain = heads()
    assert_same_values_and_gradients(fast, plain, pyramid(4, 20, 27), lambda m, x: m(x), 1e-3)
    for name, value in plain.state_dict().items():
        assert_close(fast.state_dict()[name], value)


def test_trains_on_one_image_where_mmseg_cannot():
    fast, plain = heads()
    maps = pyramid(1, 32, 32)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        plain(maps)
    plain.psp_modules[0][1].bn.eval()
    assert_same_values_and_gradients(fast, plain, maps, lambda m, x: m(x), 1e-3)


@on_device
def test_another_device_gives_the_same_without_the_pooling_that_mps_refuses():
    fast, plain = heads()
    fast.to(DEVICE)

    def run(head, maps):
        return head([x.to(head.conv_seg.weight.device) for x in maps]).cpu()

    with counting() as counts:
        assert_same_values_and_gradients(fast, plain, pyramid(2, 128, 100), run, 2e-3)
    assert counts.launches and not any("adaptive" in name for name in counts.launches)


def test_prediction_fuses_a_few_channels_at_a_time(monkeypatch):
    monkeypatch.setattr("swin_dense.openmmlab.seg.uper_head._CHANNELS_AT_ONCE", 3)
    maps = pyramid(2, 20, 27)
    with torch.no_grad():
        assert_close(*(head.eval()(maps) for head in heads()))


def test_runs_under_autocast():
    fast, plain = heads()
    maps = pyramid(2, 20, 27)
    with torch.autocast("cpu", torch.bfloat16):
        output = fast.eval()(maps)
    output.sum().backward()
    assert_close(output.float(), plain.eval()(maps), 5e-2)
    assert all(parameter.grad.isfinite().all() for parameter in fast.parameters())


@pytest.mark.gpu
def test_equals_mmseg_on_a_gpu():
    fast, plain = (head.cuda().double().eval() for head in heads())
    maps = [x.cuda().double() for x in pyramid(2, 37, 21)]
    assert_same_values_and_gradients(fast, plain, maps, lambda m, x: m(x))
