"""Swin V2 against transformers and torchvision."""

import math

import pytest
import torch
from torch import nn

from swin_dense import SwinDense, load_weights
from swin_dense.backbone.weights.parsing import parse
from swin_dense.errors import ConfigError
from tests.backbone.nets import assert_same, images, outputs_and_gradients, randomise, slim
from tests.weights import libraries
from tests.weights.libraries import ours

BACKENDS = ["reference", "auto"]


class Pyramid(nn.Module):
    """transformers' backbone, which has no output norms, with fresh ones."""

    def __init__(self, window, pretrained):
        super().__init__()
        self.net = libraries.transformers_v2(
            "Swinv2Backbone",
            window_size=window,
            image_size=32 * (window + 1),  # or it never shifts the last stage
            pretrained_window_sizes=pretrained,
        )

    def forward(self, x):
        maps = (level.permute(0, 2, 3, 1) for level in self.net(x).feature_maps)
        return [torch.layer_norm(m, m.shape[-1:]).permute(0, 3, 1, 2) for m in maps]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("window", "pretrained", "size"),
    [
        (8, (8, 8, 8, 8), (2, 67, 93)),
        (8, (12, 12, 12, 6), (1, 5, 3)),
        (7, (16, 16, 16, 8), (1, 9, 261)),
        (16, (12, 12, 12, 6), (1, 128, 70)),
    ],
)
def test_values_and_gradients_equal_transformers(window, pretrained, size, backend):
    theirs = Pyramid(window, pretrained)
    net = ours(
        variant="v2", window_size=window, pretrained_window_sizes=pretrained, backend=backend
    )
    load_weights(net, theirs.state_dict())

    expected = outputs_and_gradients(theirs, images(*size))
    results = {name: value for name, value in expected.items() if not name.startswith("net.")}
    expected = results | parse(expected, "gradients").backbone
    actual = outputs_and_gradients(net, images(*size))
    assert_same({k: v for k, v in actual.items() if not k.startswith("norm")}, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_values_equal_torchvision_with_a_scale_beyond_its_cap(backend):
    theirs, x = libraries.torchvision_v2(window=4), images(1, 164, 188)
    theirs.features[1][1].attn.logit_scale.fill_(math.log(300))
    net = ours(variant="v2", window_size=4, out_indices=(3,), backend=backend)
    net.feeds_classifier = True
    load_weights(net, theirs.state_dict())
    assert_same(net(x), [theirs.permute(theirs.norm(theirs.features(x)))])


@pytest.mark.parametrize("backend", BACKENDS)
def test_float16_is_finite_on_padded_windows(backend):
    net, x = slim(backend, variant="v2"), images(1, 33, 45)
    results = outputs_and_gradients(net, x, autocast=torch.float16)
    assert [name for name, value in results.items() if not value.isfinite().all()] == []
    with torch.no_grad():
        expected = net(x)
        assert_same(net.half()(x.half()), expected, tolerance=0.1)


def test_a_new_block_is_the_identity():
    block, x = (
        SwinDense(variant="v2", **libraries.SIZE).stages[0].blocks[1],
        torch.randn(1, 9, 5, 8),
    )
    assert torch.equal(block.eval()(x), x)


@pytest.mark.parametrize(
    ("arch", "count"),  # of timm's classifiers
    dict(tiny=28_347_154, small=49_728_418, base=87_918_816, large=196_739_932).items(),
)
def test_parameter_counts(arch, count):
    with torch.device("meta"):
        net = SwinDense(arch, variant="v2", out_indices=(3,))
    assert sum(p.numel() for p in net.parameters()) + (net.channels[0] + 1) * 1000 == count


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pretrained_window_sizes", dict(pretrained_window_sizes=(8, 8, 8, 8))),
        ("pretrained_window_sizes", dict(variant="v2", pretrained_window_sizes=(8, 8))),
        ("pretrained_window_sizes", dict(variant="v2", pretrained_window_sizes="8888")),
        ("qk_scale", dict(variant="v2", qk_scale=0.1)),
        ("variant", dict(variant="V2")),
    ],
)
def test_arguments_that_cannot_be_honoured(name, options):
    with pytest.raises(ConfigError, match=f"cannot honour {name}"):
        ours(**options)


def test_a_zero_stands_for_the_window_itself():
    source = randomise(ours(variant="v2", window_size=6, pretrained_window_sizes=(0, 0, 9, 0)))
    assert source.pretrained_window_sizes == (6, 6, 9, 6)
