from unittest import mock

import pytest
import torch
from torch import nn

from swin_dense.openmmlab.conv import FastConv2d
from swin_dense.ops import conv, winograd
from tests.openmmlab.agreement import assert_close, assert_same_values_and_gradients


@pytest.fixture
def always_winograd(monkeypatch):
    monkeypatch.setattr(conv, "_MIN_CHANNELS", 1)
    monkeypatch.setattr(conv, "_MIN_TILES", 1)
    monkeypatch.setattr(winograd, "_MIN_CHANNELS_FOR_GRADIENT", 1)
    monkeypatch.setattr(winograd, "_MIN_PIXELS_FOR_GRADIENT", 20)  # the smallest maps stay below


def pair(*args, **kwargs):
    torch.manual_seed(0)
    fast, plain = FastConv2d(*args, **kwargs), nn.Conv2d(*args, **kwargs)
    fast.load_state_dict(plain.state_dict())
    return fast, plain


def operators(module, x):
    with torch.profiler.profile() as profile:
        module(x)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("band_tiles", [1, 10, 1000])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 4, 8), (2, 13, 18), (7, 5, 3), (1, 2, 41)])
def test_winograd_equals_convolution(
    always_winograd, monkeypatch, matmul_library, shape, band_tiles
):
    monkeypatch.setattr(winograd, "_BAND_TILES", band_tiles)
    x = torch.randn(shape[0], 5, *shape[1:])
    modules = pair(5, 7, 3, padding=1)
    assert_same_values_and_gradients(*modules, [x], lambda m, xs: m(xs[0]).mul_(2), 1e-5)


def test_kept_kernels_follow_their_weights(always_winograd, monkeypatch, matmul_library):
    monkeypatch.setattr(winograd, "_KEPT_FROM", 1)
    (fast, plain), x = pair(5, 7, 3, padding=1), torch.randn(1, 5, 6, 9)
    with torch.no_grad(), mock.patch.object(winograd, "_mixer", wraps=winograd._mixer) as made:
        for name in ("weight", "bias", "weight"):
            for module in (fast, plain):
                getattr(module, name).data += 1  # as averaging does, unseen by autograd
            assert_close(fast(x), plain(x))
            assert_close(fast(x), plain(x))
    assert made.call_count == 3


def test_a_wide_convolution_takes_winograd_and_keeps_five_digits(matmul_library):
    fast, plain = pair(256, 256, 3, padding=1, bias=False)
    x = torch.randn(1, 256, 45, 47).relu()
    assert "aten::conv2d" not in operators(fast, x)
    assert_same_values_and_gradients(fast, plain, [x], lambda m, xs: m(xs[0]), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        dict(kernel_size=1),
        dict(kernel_size=1, bias=False),
        dict(kernel_size=1, stride=2),
        dict(kernel_size=1, padding=1),
        dict(kernel_size=3),
        dict(kernel_size=3, padding="same"),
        dict(kernel_size=3, padding=1, stride=2),
        dict(kernel_size=3, padding=1, dilation=2),
        dict(kernel_size=3, padding=1, groups=2),
        dict(kernel_size=3, padding=1, padding_mode="reflect"),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_other_convolution_keeps_its_meaning(always_winograd, options, layout):
    x = torch.randn(2, 4, 9, 6).contiguous(memory_format=layout)
    assert_same_values_and_gradients(*pair(4, 6, **options), [x], lambda m, xs: m(xs[0]).mul_(2))


def test_empty_batches_and_single_images(always_winograd):
    fast, plain = pair(4, 6, 3, padding=1)
    for x in (torch.randn(0, 4, 7, 7), torch.randn(4, 7, 7)):
        assert_close(fast(x), plain(x))


def test_autocast_and_tracing_get_the_plain_convolution(always_winograd):
    fast, plain = pair(4, 6, 3, padding=1)
    x = torch.randn(1, 4, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fast(x), plain(x))
    larger = torch.randn(2, 4, 13, 9)
    assert_close(torch.jit.trace(fast, x, check_trace=False)(larger), plain(larger))


def test_a_strided_map_of_one_column_has_its_gradient_in_bf16():
    fast, plain = pair(32, 32, 3, stride=2, padding=1)
    x = torch.randn(2, 32, 3, 1).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = fast(x)
    y.sum().backward()
    plain(x.float()).sum().backward()
    torch.testing.assert_close(fast.weight.grad, plain.weight.grad)
