"""Without gradients the layers between blocks run in strips; with them, on whole maps."""

import pytest
import torch

from swin_dense.backbone import patches
from tests.backbone.nets import assert_same, images, slim


@pytest.fixture(params=[1, 3000], autouse=True)
def small_strips(request, monkeypatch):
    monkeypatch.setattr(patches, "STRIP_NUMBERS", request.param)


@pytest.mark.parametrize("size", [(1, 1, 90), (1, 61, 75), (3, 98, 33)], ids=str)
@pytest.mark.parametrize("options", [{}, dict(patch_size=3, patch_norm=False)], ids=str)
def test_strips_give_the_whole_maps_result(size, options):
    net, x = slim(**options), images(*size)
    with torch.no_grad():
        maps = net(x)
    assert_same(maps, net(x), 1e-5)
    assert all(level.is_contiguous() for level in maps)


def test_autocast_gives_the_same_types():
    net, x = slim(), images(1, 61, 75)
    with torch.autocast("cpu", torch.bfloat16):
        expected = [level.dtype for level in net(x)]
        with torch.no_grad():
            assert [level.dtype for level in net(x)] == expected


def test_a_hook_sees_the_whole_map_once():
    net, shapes = slim(), []
    for layer in net.patch_embed.proj, net.norm0, net.stages[0].downsample.reduction:
        layer.register_forward_hook(lambda _, inputs, out: shapes.append(out.shape))
    with torch.no_grad():
        net(images(1, 64, 80))
    assert shapes == [(1, 8, 16, 20), (1, 16, 20, 8), (1, 8, 10, 16)]


def test_a_trained_head_may_change_the_maps_in_place():
    with torch.no_grad():
        level = slim()(images(1, 64, 80))[0]
    offset = torch.zeros((), requires_grad=True)
    level.add_(offset).sum().backward()
    assert offset.grad == level.numel()


@pytest.mark.parametrize(
    "stem",
    [
        dict(kernel_size=7, stride=4, padding=3),
        dict(kernel_size=4, stride=2, padding=1),
        dict(kernel_size=4, stride=4, padding=2),
        dict(kernel_size=4, stride=4, dilation=2),
    ],
    ids=str,
)
def test_a_stem_that_reads_across_patches_gets_the_whole_image(stem):
    net, x = slim(), images(1, 64, 80)
    net.patch_embed.proj = torch.nn.Conv2d(3, 8, **stem)
    with torch.no_grad():
        maps = net(x)
    assert_same(maps, net(x), 1e-5)


def test_a_norm_over_the_whole_map_gets_it():
    net, x = slim(), images(1, 64, 80)
    net.norm0 = torch.nn.LayerNorm((16, 20, 8))
    with torch.no_grad():
        maps = net(x)
    assert_same(maps, net(x), 1e-5)
