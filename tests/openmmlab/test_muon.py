"""MuonAdamW against torch's Muon and AdamW."""

import copy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, DefaultScope

from swin_dense.config.addons import use_muon
from swin_dense.config.files import load_config
from swin_dense.openmmlab.muon import MuonAdamW, orthogonalise

SETTINGS = dict(lr=0.1, weight_decay=0.3)
SHAPES = [(8, 4, 3, 3), (8, 4, 3, 3), (40, 8), (8, 40), (8,)]


def weights_and_optimizer(**settings):
    """The last of the weights is AdamW's."""
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in SHAPES]
    weights[1] = weights[1].contiguous(memory_format=torch.channels_last)
    groups = [dict(params=weights[:-1], muon=True), dict(params=weights[-1:])]
    return weights, MuonAdamW(groups, **SETTINGS, **settings)


def step(weights, optimizer, seed, factor=1.0):
    random = torch.Generator().manual_seed(seed)
    for weight in weights:
        weight.grad = factor * torch.randn(weight.shape, generator=random)
    optimizer.step()


@pytest.mark.parametrize("shape", [(3, 6, 20), (3, 20, 6)])
@pytest.mark.parametrize("size", [1e-8, 1e4])
def test_singular_values_come_near_one_and_the_vectors_stay(shape, size):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrices = left * torch.logspace(0, -2, 6) * size @ right
    core = left.mT @ orthogonalise(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.65 and values.max() < 1.25
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-3, rtol=0)


def test_a_tall_matrix_moves_as_its_blocks_would():
    torch.manual_seed(0)
    gradient, whole, blocks = torch.randn(512, 300), torch.zeros(512, 300), torch.zeros(2, 256, 300)
    weights = [whole, *blocks]
    for weight, its_own in zip(weights, [gradient, *gradient.split(256)], strict=True):
        weight.grad = its_own
    MuonAdamW([dict(params=weights, muon=True)], lr=1).step()
    torch.testing.assert_close(whole, blocks.flatten(0, 1))
    assert whole.square().mean().sqrt() == pytest.approx(0.6, rel=0.15)


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalise(torch.zeros(1, 4, 5)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_the_updates_are_torchs():
    weights, ours = weights_and_optimizer(muon_rms=0.2)
    start = copy.deepcopy(weights)
    flat = [weight.flatten(1).clone() for weight in weights[:-1]] + [weights[-1].clone()]
    muon = torch.optim.Muon(flat[:-1], momentum=0.9, adjust_lr_fn="match_rms_adamw", **SETTINGS)
    adamw = torch.optim.AdamW(flat[-1:], **SETTINGS)
    for seed in range(5):
        step(weights, ours, seed)
        step(flat, muon, seed)
        adamw.step()
    assert torch.equal(weights[-1], flat[-1])
    for weight, expected, first in zip(weights, flat, start, strict=True):
        moved = expected.view(weight.shape) - first * (1 - 0.1 * 0.3) ** 5  # less the decay
        assert (weight - expected.view(weight.shape)).norm() < 0.03 * moved.norm()  # theirs is bf16


@pytest.mark.skipif(torch.__version__ < "2.6", reason="the engine fuses from torch 2.6 on")
def test_a_skipped_step_and_a_reload_leave_no_trace():
    (expected, plain), (weights, optimizer) = (weights_and_optimizer(fused=True) for _ in range(2))
    for seed in range(3):
        step(expected, plain, seed)
        optimizer.found_inf = torch.ones(())
        step(weights, optimizer, seed, factor=torch.nan)
        state = copy.deepcopy(optimizer.state_dict())
        optimizer = MuonAdamW([dict(params=weights[:-1]), dict(params=weights[-1:])])
        optimizer.load_state_dict(state)
        optimizer.found_inf = torch.zeros(())
        step(weights, optimizer, seed)
    assert all(map(torch.equal, weights, expected))


@pytest.mark.parametrize(
    "name", ["mask_rcnn_lite_swin_t_coco", "cascade_mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"]
)
def test_the_backbone_and_the_output_layers_keep_adamw(tiny_config, name):
    cfg = load_config(tiny_config(name))
    use_muon(cfg)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build(cfg.model)
        groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    by_muon = {weight for group in groups if group["muon"] for weight in group["params"]}
    outputs = ("rpn_cls", "rpn_reg", "fc_cls", "fc_reg", "conv_logits", "conv_seg")
    for key, weight in model.named_parameters():
        is_hidden = not key.startswith("backbone") and key.split(".")[-2] not in outputs
        assert (weight in by_muon) == (is_hidden and weight.ndim > 1), key
