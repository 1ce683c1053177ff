"""Each form of the portable path against backend="reference", in outputs and every gradient."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.backbone import block
from swin_dense.backbone.fast import accelerator, cpu_block, torch_steps
from swin_dense.ops.modes import cpu_as_accelerator
from tests.backbone.nets import assert_same, images, outputs_and_gradients, slim

TWO_STAGES = dict(depths=(2, 2))
FORMS = {"tiles": 100, "one tile": 10**6, "accelerator": None}  # the tokens in a tile
each_variant = pytest.mark.parametrize("variant", ["v1", "v2"])


@contextmanager
def taking(form):
    """Leaving the fast path is an error. An accelerator keeps qkv in the second stage alone."""
    layer_by_layer = block.Block._layer_by_layer

    def only_for_the_reference(self, *args):
        assert self.backend == "reference"
        return layer_by_layer(self, *args)

    with (
        mock.patch.object(block.Block, "_layer_by_layer", only_for_the_reference),
        mock.patch.object(cpu_block, "_tile_tokens", lambda: FORMS[form]),
        mock.patch.object(accelerator, "NARROW", 8),
        cpu_as_accelerator() if form == "accelerator" else nullcontext(),
    ):
        yield


@pytest.fixture(params=FORMS)
def form(request):
    with taking(request.param):
        yield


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
    name=st.sampled_from(list(FORMS)),
    variant=st.sampled_from(["v1", "v2"]),
)
def test_any_size_window_and_form(size, window, name, variant):
    with taking(name):
        check(images(*size), window_size=window, variant=variant, **TWO_STAGES)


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
        dict(variant="v2", drop_path_rate=0.6),
        dict(variant="v2", with_cp=True, drop_path_rate=0.6, qkv_bias=False),
        dict(variant="v2", shift_small_maps=False, window_size=12, frozen_stages=1),
    ],
    ids=str,
)
def test_options_stay_on_the_fast_path(form, options):
    check(images(3, 45, 59), **TWO_STAGES, **options)


@pytest.mark.parametrize("options", [{}, dict(with_cp=True), dict(variant="v2")], ids=str)
@pytest.mark.parametrize("gates", [(0, 2), (2, 0), (0, 0)], ids=str)
def test_branches_that_are_dropped_for_every_image(form, monkeypatch, gates, options):
    drawn = torch.tensor(gates).float()[:, None].expand(2, 3)
    monkeypatch.setattr(block.Block, "_draw_gates", lambda self, x: drawn)
    check(images(3, 45, 59), **options, **TWO_STAGES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_variant
def test_autocast_is_as_accurate_as_the_reference_under_it(form, dtype, variant):
    if dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch has no fp16 autocast on the CPU")
    x, options = images(2, 45, 59), dict(variant=variant, drop_path_rate=0.3, **TWO_STAGES)
    exact = outputs_and_gradients(slim("reference", **options), x)
    fast, plain = (
        outputs_and_gradients(slim(backend, **options), x, autocast=dtype)
        for backend in ("auto", "reference")
    )
    for name, value in exact.items():
        assert fast[name].dtype == plain[name].dtype
        error, usual = (fast[name] - value).norm(), (plain[name] - value).norm()
        assert error <= 2 * usual + 0.01 * value.norm(), name


@each_variant
def test_float64_agrees_to_its_own_precision(form, variant):
    x = images(2, 45, 61).double()
    fast, plain = (
        slim(backend, variant=variant, **TWO_STAGES).double() for backend in ("auto", "reference")
    )
    assert_same(outputs_and_gradients(fast, x), outputs_and_gradients(plain, x), 1e-11)


def test_either_matmul_library(form, matmul_library):
    check(images(2, 45, 61), **TWO_STAGES)


def test_with_onednn_switched_off(form, matmul_library, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    check(images(2, 45, 61), **TWO_STAGES)


def test_a_hook_may_change_a_blocks_output_in_place(form):
    nets = slim(**TWO_STAGES), slim("reference", **TWO_STAGES)
    for net in nets:
        net.stages[0].blocks[0].register_forward_hook(lambda module, inputs, out: out.mul_(2))
    assert_same(*(outputs_and_gradients(net, images(1, 20, 30)) for net in nets))


@pytest.mark.skipif(torch.__version__ < "2.3", reason="SDPA has no cuDNN form yet")
def test_an_accelerators_attention_avoids_cudnn_and_too_many_windows(monkeypatch):
    calls, attention = [], torch.nn.functional.scaled_dot_product_attention

    def watched(q, *args, **kwargs):
        calls.append((len(q), torch.backends.cuda.cudnn_sdp_enabled()))
        return attention(q, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch_steps, "MOST_WINDOWS", 5)
    with taking("accelerator"):
        check(images(2, 45, 59), **TWO_STAGES)
    assert {windows for windows, _ in calls} == {5, 2, 4}
    assert not any(allowed for _, allowed in calls) and torch.backends.cuda.cudnn_sdp_enabled()
