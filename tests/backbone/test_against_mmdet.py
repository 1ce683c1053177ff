"""Both paths against mmdet's SwinTransformer, in outputs and every gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense import SwinDense
from tests.backbone.nets import SLIM, assert_same, images, outputs_and_gradients, randomise

pytest.importorskip("mmdet")


def upstream(**options):
    import swin_dense.openmmlab  # noqa: F401

    # isort: split
    from mmdet.models.backbones import SwinTransformer

    return randomise(SwinTransformer(**{**SLIM, **options}))


def check(x, **options):
    theirs = upstream(**options)
    expected = outputs_and_gradients(theirs, x)
    # Gradients have the layout of weights, so loading them puts them under our names.
    gradients = SwinDense(**{**SLIM, **options})
    gradients.load_state_dict({k: expected.pop(k, 0 * v) for k, v in theirs.state_dict().items()})
    for backend in ("reference", "auto"):
        ours = SwinDense(backend=backend, **{**SLIM, **options})
        ours.load_state_dict(theirs.state_dict())
        actual = outputs_and_gradients(ours, x)
        assert len(actual) - len(expected) == sum(p.grad is not None for p in theirs.parameters())
        named = {name: value for name, value in gradients.state_dict().items() if name in actual}
        assert_same(actual, {**expected, **named})


@pytest.mark.parametrize("window", [7, 12])
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (33, 97), (9, 400), (225, 131)], ids=str)
def test_odd_tiny_and_oblong(window, size):
    check(images(2, *size), window_size=window)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(height=st.integers(1, 160), width=st.integers(1, 160), window=st.sampled_from([4, 7, 12]))
def test_any_size(height, width, window):
    check(images(1, height, width), window_size=window)


@pytest.mark.parametrize(
    "options",
    [
        dict(out_indices=(1, 2)),
        dict(frozen_stages=2),
        dict(qkv_bias=False, qk_scale=0.3, mlp_ratio=2),
        dict(patch_norm=False, act_cfg=dict(type="ReLU")),
        dict(use_abs_pos_embed=True, pretrain_img_size=64),
        dict(in_channels=5),
    ],
    ids=str,
)
def test_upstreams_arguments_keep_their_meaning(options):
    theirs = upstream(**options)
    theirs.train()
    ours = SwinDense(**{**SLIM, **options})
    ours.load_state_dict(theirs.state_dict())
    x = images(2, 64, 64, options.get("in_channels", 3))
    assert_same(ours(x), theirs(x))
    frozen = [
        sum(p.numel() for p in net.parameters() if not p.requires_grad) for net in (ours, theirs)
    ]
    assert frozen[0] == frozen[1]


def test_drop_path_rates():
    theirs, ours = upstream(drop_path_rate=0.3), SwinDense(**{**SLIM, "drop_path_rate": 0.3})
    rates = [block.attn.drop.drop_prob for stage in theirs.stages for block in stage.blocks]
    assert [b.drop_path for stage in ours.stages for b in stage.blocks] == pytest.approx(rates)
    mask = ours.stages[-1].blocks[-1]._draw_drop_path_mask(torch.zeros(4000, 1))
    assert mask.mean() == pytest.approx(1, abs=0.05) and not torch.equal(*mask)
