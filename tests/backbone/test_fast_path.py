"""Each form of the portable path against backend="reference", in outputs and every gradient."""

from contextlib import contextmanager
from functools import wraps
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.backbone import block
from swin_dense.backbone.fast import accelerator, cpu_attention, cpu_block, torch_steps
from tests.backbone.nets import assert_same, images, outputs_and_gradients, slim
from tests.support.device import DEVICE, on_device

TWO_STAGES = dict(depths=(2, 2))
FORMS = {"tiles": 100, "one tile": 10**6, "accelerator": None}  # the tokens in a tile
BACKENDS = "auto", "reference"
OPTIONS = [
    dict(drop_path_rate=0.6),
    dict(with_cp=True),
    dict(with_cp=True, drop_path_rate=0.6),
    dict(frozen_stages=1),
    dict(qkv_bias=False, qk_scale=0.7, mlp_ratio=1.5),
    dict(shift_small_maps=False, window_size=12),
    dict(norm_cfg=dict(type="LN", eps=0.1, requires_grad=False)),
    dict(use_abs_pos_embed=True, patch_norm=False),
    dict(embed_dims=6),
    dict(variant="v2", drop_path_rate=0.6),
    dict(variant="v2", with_cp=True, drop_path_rate=0.6, qkv_bias=False),
    dict(variant="v2", shift_small_maps=False, window_size=12, frozen_stages=1),
]


@contextmanager
def taking(form):
    """Leaving the fast path is an error. Only the second stage keeps its qkv."""
    layer_by_layer = block.Block._layer_by_layer

    def only_for_the_reference(self, *args):
        assert self.backend == "reference"
        return layer_by_layer(self, *args)

    with (
        mock.patch.object(block.Block, "_layer_by_layer", only_for_the_reference),
        mock.patch.object(cpu_block, "_tile_tokens", lambda dtype: FORMS[form]),
        mock.patch.object(accelerator, "NARROW", 8),
        mock.patch.object(cpu_block, "NARROW", 8),
    ):
        yield DEVICE if form == "accelerator" else "cpu"


def each_form(test):
    """Runs a test once in each form, and gives it that form's `device`."""

    @wraps(test)
    def in_form(device, **arguments):
        with taking(device) as name:
            (test if name == "cpu" else on_device(test))(device=name, **arguments)

    return pytest.mark.parametrize("device", FORMS)(in_form)


def check(x, device="cpu", change=lambda net: net, tolerance=1e-4, **options):
    """The reference always runs on the CPU."""
    fast, plain = (change(slim(backend, **TWO_STAGES, **options)) for backend in BACKENDS)
    fast, expected = fast.to(device), outputs_and_gradients(plain, x)
    assert_same(outputs_and_gradients(fast, x.to(device)), expected, tolerance)
    with torch.no_grad():
        torch.manual_seed(0)
        maps = [value for name, value in expected.items() if "output" in name]
        assert_same(fast(x.to(device)), maps, tolerance)


@each_form
def test_any_size_and_window(device):
    @settings(max_examples=10, derandomize=True, deadline=None, database=None)
    @given(
        size=st.tuples(st.integers(1, 3), st.integers(1, 130), st.integers(1, 130)),
        window=st.sampled_from([2, 3, 7, 12]),
        variant=st.sampled_from(["v1", "v2"]),
    )
    def run(size, window, variant):
        check(images(*size), device, window_size=window, variant=variant)

    run()


@each_form
def test_options_stay_on_the_fast_path(device):
    for options in OPTIONS:
        print(options)
        check(images(3, 45, 59), device, **options)


@each_form
def test_branches_that_are_dropped_for_every_image(device, monkeypatch):
    for factors in [(0, 2), (2, 0), (0, 0)]:
        mask = torch.tensor(factors).float()[:, None].expand(2, 3)
        monkeypatch.setattr(block.Block, "_draw_drop_path_mask", lambda _, x, m=mask: m.to(x))
        for options in [{}, dict(with_cp=True), dict(variant="v2")]:
            check(images(3, 45, 59), device, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_form
def test_autocast_is_as_accurate_as_the_reference_under_it(device, dtype):
    if dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch has no fp16 autocast on the CPU")
    for variant in ("v1", "v2"):
        x, options = images(2, 45, 59), dict(variant=variant, drop_path_rate=0.3, **TWO_STAGES)
        exact = outputs_and_gradients(slim("reference", **options), x)
        fast, plain = (
            outputs_and_gradients(slim(backend, **options).to(device), x.to(device), autocast=dtype)
            for backend in BACKENDS
        )
        for name, value in exact.items():
            assert fast[name].dtype == plain[name].dtype
            error, usual = ((each[name].cpu() - value).norm() for each in (fast, plain))
            assert error <= 2 * usual + 0.01 * value.norm(), name


@each_form
def test_float64_agrees_to_its_own_precision(device):
    for variant in ("v1", "v2"):
        check(images(2, 45, 61).double(), device, torch.nn.Module.double, 1e-11, variant=variant)


@pytest.mark.parametrize("form", ["tiles", "one tile"])
@pytest.mark.parametrize("offset", [-120, -30, 65, 120])
def test_scores_whose_exponentials_would_overflow_or_vanish(form, offset):
    """An offset on a head's whole table changes nothing in a true softmax."""

    def with_offset(net):
        for stage in net.stages:
            stage.blocks[1].attn.relative_position_bias_table.data[:, 0] += offset
        return net

    with taking(form):
        check(images(2, 45, 61), change=with_offset)


def test_a_score_that_outweighs_the_shifts_mask_still_counts():
    """The mask is -100 and not -inf, and V2's trained scores can span 216."""

    def favouring_far_pairs(net):
        table = net.stages[0].blocks[1].attn.relative_position_bias_table.data
        table.view(13, 13, -1)[[0, -1]] += 101
        return net

    check(images(1, 28, 28), change=favouring_far_pairs)


def test_softmax_is_not_needed_for_usual_scores(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "softmax", None)
    outputs_and_gradients(slim(), images(2, 45, 61))
    monkeypatch.setattr(cpu_attention, "SAFE_SUMS", (1, 1))
    with pytest.raises(TypeError):
        slim()(images(2, 45, 61))


@pytest.mark.parametrize("form", ["tiles", "one tile"])
@pytest.mark.parametrize("onednn", [True, False])
def test_either_matmul_library(form, matmul_library, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    with taking(form):
        check(images(2, 45, 61))


@each_form
def test_a_hook_may_change_a_blocks_output_in_place(device):
    def hooked(net):
        net.stages[0].blocks[0].register_forward_hook(lambda module, inputs, out: out.mul_(2))
        return net

    check(images(1, 20, 30), device, hooked)


@on_device
def test_an_accelerators_maps_are_channels_last():
    for level in slim().to(DEVICE)(images(2, 70, 90).to(DEVICE)):
        assert level.is_contiguous(memory_format=torch.channels_last)
        assert not level.is_contiguous()


@on_device
def test_an_accelerators_attention_avoids_cudnn_and_too_many_windows(monkeypatch):
    calls, attention = [], torch.nn.functional.scaled_dot_product_attention

    def watched(q, *args, **kwargs):
        calls.append((len(q), torch.backends.cuda.cudnn_sdp_enabled()))
        return attention(q, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch_steps, "MOST_WINDOWS", 5)
    with taking("accelerator"):
        check(images(2, 45, 59), DEVICE)
    assert {windows for windows, _ in calls} == {5, 2, 4}
    assert not any(allowed for _, allowed in calls) and torch.backends.cuda.cudnn_sdp_enabled()
