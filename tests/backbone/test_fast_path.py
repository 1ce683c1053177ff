"""backend="auto" against backend="reference", in outputs and every gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.backbone import block
from swin_dense.backbone.fast import fused
from tests.backbone.nets import assert_same, images, outputs_and_gradients, slim

TWO_STAGES = dict(depths=(2, 2))


@pytest.fixture(params=[100, 10**6], ids=["tiles", "whole"])
def tiling(request, monkeypatch):
    """Many tiles as on a CPU, or the single one of a GPU. Leaving the fast path is an error."""
    monkeypatch.setattr(fused, "_tile_tokens", lambda x: request.param)
    layer_by_layer = block.Block._layer_by_layer

    def only_for_the_reference(self, *args):
        assert self.backend == "reference"
        return layer_by_layer(self, *args)

    monkeypatch.setattr(block.Block, "_layer_by_layer", only_for_the_reference)


def check(x, **options):
    fast, plain = slim(**options), slim("reference", **options)
    expected = outputs_and_gradients(plain, x)
    assert_same(outputs_and_gradients(fast, x), expected)
    with torch.no_grad():
        torch.manual_seed(0)
        assert_same(fast(x), [value for name, value in expected.items() if "output" in name])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    size=st.tuples(st.integers(1, 3), st.integers(1, 130), st.integers(1, 130)),
    window=st.sampled_from([2, 3, 7, 12]),
    tile_tokens=st.sampled_from([60, 300, 10**6]),
)
def test_any_size_window_and_tiling(size, window, tile_tokens):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "_tile_tokens", lambda x: tile_tokens)
        check(images(*size), window_size=window, **TWO_STAGES)


@pytest.mark.parametrize(
    "options",
    [
        dict(drop_path_rate=0.6),
        dict(with_cp=True),
        dict(with_cp=True, drop_path_rate=0.6),
        dict(frozen_stages=1),
        dict(qkv_bias=False, qk_scale=0.7, mlp_ratio=1.5),
        dict(shift_small_maps=False, window_size=12),
        dict(norm_cfg=dict(type="LN", eps=0.1, requires_grad=False)),
        dict(use_abs_pos_embed=True, patch_norm=False),
    ],
    ids=str,
)
def test_options_stay_on_the_fast_path(tiling, options):
    check(images(3, 61, 75), **TWO_STAGES, **options)


@pytest.mark.parametrize("with_cp", [False, True])
@pytest.mark.parametrize("gates", [(0, 2), (2, 0), (0, 0)], ids=str)
def test_branches_that_are_dropped_for_every_image(tiling, monkeypatch, gates, with_cp):
    drawn = torch.tensor(gates).float()[:, None].expand(2, 3)
    monkeypatch.setattr(block.Block, "_draw_gates", lambda self, x: drawn)
    check(images(3, 61, 75), with_cp=with_cp, **TWO_STAGES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_accurate_as_the_reference_under_it(tiling, dtype):
    if dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch has no fp16 autocast on the CPU")
    x, options = images(2, 61, 75), dict(drop_path_rate=0.3, **TWO_STAGES)
    exact = outputs_and_gradients(slim("reference", **options), x)
    fast, plain = (
        outputs_and_gradients(slim(backend, **options), x, autocast=dtype)
        for backend in ("auto", "reference")
    )
    for name, value in exact.items():
        assert fast[name].dtype == plain[name].dtype
        error, usual = (fast[name] - value).norm(), (plain[name] - value).norm()
        assert error <= 2 * usual + 0.01 * value.norm(), name


def test_float64_agrees_to_its_own_precision(tiling):
    x = images(2, 45, 61).double()
    fast, plain = (slim(backend, **TWO_STAGES).double() for backend in ("auto", "reference"))
    assert_same(outputs_and_gradients(fast, x), outputs_and_gradients(plain, x), 1e-11)


def test_either_matmul_library(tiling, matmul_library):
    check(images(2, 45, 61), **TWO_STAGES)


def test_with_onednn_switched_off(tiling, matmul_library, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    check(images(2, 45, 61), **TWO_STAGES)
