import copy
from math import ceil

import pytest
import torch

from swin_dense import SwinDense
from swin_dense.backbone.fast.cpu_attention import CACHED_PLANS, plan_tiles
from swin_dense.errors import ConfigError
from tests.backbone.nets import assert_same, images, outputs_and_gradients, slim
from tests.support.command import run_python


@pytest.mark.parametrize(
    ("arch", "window", "count"),
    [
        ("tiny", 7, 27_520_698),
        ("small", 7, 48_838_602),
        ("base", 12, 86_880_376),
        ("large", 12, 195_201_204),
    ],
)
def test_parameter_counts(arch, window, count):
    with torch.device("meta"):
        net = SwinDense(arch, window_size=window)
    assert sum(parameter.numel() for parameter in net.parameters()) == count


@pytest.mark.parametrize(("height", "width"), [(1, 1), (5, 333), (64, 96)])
def test_the_pyramid(height, width):
    net = slim()
    assert (net.strides, net.channels) == ((4, 8, 16, 32), (8, 16, 32, 64))
    for level, stride, channels in zip(
        net(images(2, height, width)), net.strides, net.channels, strict=True
    ):
        assert level.shape == (2, channels, ceil(height / stride), ceil(width / stride))
        assert level.is_contiguous()


@pytest.mark.parametrize(
    "options",
    [
        dict(arch="huge"),
        dict(backend="cuda"),
        dict(strides=(4, 2, 2, 1)),
        dict(norm_cfg=dict(type="BN")),
        dict(num_heads=(5, 6, 12, 24)),
        dict(out_indices=(4,)),
        dict(with_cp="false"),
        dict(depth=50),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        SwinDense(**options)


def test_feature_info_answers_as_timms_does():
    features = pytest.importorskip("timm.models")
    net = copy.deepcopy(slim(out_indices=(1, 3)))
    ours, theirs = net.feature_info, features.FeatureInfo(net.feature_info.info, (1, 3))
    assert (ours.channels(), ours.reduction()) == ([16, 64], [8, 32])
    for idx in (None, 0, (0, 2)):
        for method in ("channels", "reduction", "module_name", "get_dicts"):
            assert getattr(ours, method)(idx=idx) == getattr(theirs, method)(idx=idx)
    assert [net.get_submodule(level["module"]) for level in ours] == list(net.stages)


def test_freezing_is_reported_in_one_line(caplog):
    net = slim(frozen_stages=1)
    with caplog.at_level("INFO", "swin_dense"):
        net.init_weights()
    frozen = [net.patch_embed, net.stages[0], net.norm0]
    count = sum(parameter.numel() for part in frozen for parameter in part.parameters())
    assert caplog.messages == [
        f"The backbone's stem and 1 of its 4 stages are frozen: {count:,} parameters."
    ]


def test_plans_are_bounded_and_survive_inference_mode():
    plan_tiles.cache_clear()
    net, x = slim(depths=(2,)), images(1, 37, 45)
    with torch.inference_mode():
        for width in range(CACHED_PLANS):
            net(images(1, 4, 4 * width + 1))
        net(x)
    assert plan_tiles.cache_info().currsize == CACHED_PLANS
    expected = outputs_and_gradients(slim("reference", depths=(2,)), x)
    assert_same(outputs_and_gradients(copy.deepcopy(net), x), expected)


def test_hooks_on_inner_layers_are_called():
    net, seen = slim(), []
    net.stages[0].blocks[1].mlp.fc1.register_forward_hook(lambda *arguments: seen.append(1))
    assert_same(net(images(1, 30, 30)), slim()(images(1, 30, 30)))
    assert seen == [1]


def test_training_keeps_half_of_what_the_textbook_form_does():
    def kept(backend, **options):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            maps = slim(backend, embed_dims=32, **options)(images(1, 448, 448))
        assert maps
        return sum(sizes.values())

    assert kept("auto", with_cp=True) < 0.5 * kept("auto") < 0.3 * kept("reference")


def test_compiles_as_one_graph():
    options = dict(depths=(2, 1))
    compiled = torch.compile(slim(**options), backend="aot_eager", fullgraph=True)
    x = images(2, 45, 61)
    assert_same(outputs_and_gradients(compiled, x), outputs_and_gradients(slim(**options), x))


def test_works_without_openmmlab_or_triton():
    program = """
import sys
sys.modules.update(dict.fromkeys(["mmengine", "mmcv", "mmdet", "mmseg"]))
import swin_dense
assert "torch" not in sys.modules
import torch
net = swin_dense.SwinDense(embed_dims=8, num_heads=(1, 1, 1, 1))
swin_dense.load_weights(net, net.state_dict())
print(len(net(torch.zeros(1, 3, 9, 9))), "triton" in sys.modules)
"""
    assert run_python("-c", program).stdout.split() == ["4", "False"]
