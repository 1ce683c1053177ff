"""Swin-Mixer against a token-by-token statement of the authors' model."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from swin_dense import SwinDense, UserError, load_weights
from swin_dense.backbone.weights.conversion import convert
from tests.backbone.nets import assert_same, images, outputs_and_gradients, randomise

WINDOW, WIDTH, HEADS = 3, 8, (2, 4)
SIZE = dict(variant="mixer", embed_dims=WIDTH, depths=(2, 2), num_heads=HEADS, window_size=WINDOW)


def official_state():
    """The keys and shapes of the authors' classifier."""
    shapes = {"patch_embed.proj": (WIDTH, 3, 4, 4), "patch_embed.norm": (WIDTH,)}
    for stage, block in itertools.product(range(2), range(2)):
        width, name = WIDTH << stage, f"layers.{stage}.blocks.{block}"
        shapes[f"{name}.spatial_mlp"] = (HEADS[stage] * WINDOW**2, WINDOW**2, 1)
        shapes[f"{name}.norm1"] = shapes[f"{name}.norm2"] = (width,)
        shapes |= {f"{name}.mlp.fc1": (4 * width, width), f"{name}.mlp.fc2": (width, 4 * width)}
    shapes |= {"layers.0.downsample.norm": (4 * WIDTH,), "norm": (2 * WIDTH,)}
    shapes["head"] = (5, 2 * WIDTH)
    torch.manual_seed(0)
    state = {"layers.0.downsample.reduction.weight": torch.randn(2 * WIDTH, 4 * WIDTH) / 4}
    for name, shape in shapes.items():
        state[f"{name}.weight"] = torch.randn(shape) / 4 + (len(shape) == 1)
        state[f"{name}.bias"] = torch.randn(shape[0]) / 4
    return state


def mix(x, weight, bias, shift):
    """(H, W, C). A token takes from those that share its window of the grid, moved by `shift`."""
    cells = list(itertools.product(range(x.shape[0]), range(x.shape[1])))
    heads = len(weight) // WINDOW**2

    def window_and_place(cell):
        (top, row), (left, column) = (divmod(index - shift, WINDOW) for index in cell)
        return (top, left), row * WINDOW + column

    mixed = []
    for window, place in map(window_and_place, cells):
        rows = torch.arange(heads) * WINDOW**2 + place
        others = [cell for cell in cells if window_and_place(cell)[0] == window]
        factors = weight[rows][:, [window_and_place(cell)[1] for cell in others], 0]
        tokens = torch.stack([x[cell] for cell in others]).unflatten(1, (heads, -1))
        mixed.append(torch.einsum("ht,thc->hc", factors, tokens) + bias[rows, None])
    return torch.stack(mixed).view(x.shape)


def official_features(state, image, shift_small_maps):
    def affine(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], *affine(name))

    x = F.conv2d(image, *affine("patch_embed.proj"), stride=4)[0].permute(1, 2, 0)
    x = norm(x, "patch_embed.norm")
    for stage, block in itertools.product(range(2), range(2)):
        name = f"layers.{stage}.blocks.{block}"
        if (stage, block) == (1, 0):
            x = torch.cat([x[0::2, 0::2], x[1::2, 0::2], x[0::2, 1::2], x[1::2, 1::2]], -1)
            x = (
                norm(x, "layers.0.downsample.norm")
                @ state["layers.0.downsample.reduction.weight"].T
            )
        shifts = block == 1 and (shift_small_maps or min(x.shape[:2]) > WINDOW)
        x = x + mix(norm(x, f"{name}.norm1"), *affine(f"{name}.spatial_mlp"), shifts * WINDOW // 2)
        hidden = F.gelu(F.linear(norm(x, f"{name}.norm2"), *affine(f"{name}.mlp.fc1")))
        x = x + F.linear(hidden, *affine(f"{name}.mlp.fc2"))
    return norm(x, "norm").permute(2, 0, 1)[None]


@pytest.mark.parametrize(
    ("size", "shift_small_maps"),
    [((24, 24), False), ((8, 16), False), ((8, 8), True), ((16, 56), True)],
    ids=["the authors' own size", "below it", "tiny", "oblong"],
)
def test_it_equals_the_official_form(size, shift_small_maps):
    state, x = official_state(), images(1, *size).requires_grad_()
    net = SwinDense(**SIZE, out_indices=(1,), shift_small_maps=shift_small_maps).eval()
    net.feeds_classifier = True
    report = load_weights(net, {"model": state})
    assert (report.layout, report.fresh) == ("official", ())
    assert report.unused == ("head.weight", "head.bias")

    (actual,), expected = net(x), official_features(state, x, shift_small_maps)
    gradients = [torch.autograd.grad(out.sin().sum(), x)[0] for out in (actual, expected)]
    assert_same([actual, gradients[0]], [expected, gradients[1]])


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 5, 3), (2, 37, 70)])
def test_any_size_gives_every_parameter_a_gradient(size):
    net = randomise(SwinDense(**SIZE)).eval()
    results = outputs_and_gradients(net, images(*size))
    assert results["output 1"].shape == (size[0], 16, -(-size[1] // 8), -(-size[2] // 8))
    assert all(results[name].any() for name, _ in net.named_parameters())
    assert_same([results["output 1"][-1:]], [net(images(*size)[-1:])[1]])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (dict(window_size=8), 20_386_632),
        (dict(window_size=8, num_heads=(8, 16, 32, 64)), 21_152_072),
        (dict(window_size=8, num_heads=(16, 32, 64, 128)), 22_682_952),
        (dict(arch="base"), 60_659_416),
    ],
)
def test_the_published_models_have_their_parameter_counts(options, count):
    with torch.device("meta"):
        net = SwinDense(variant="mixer", out_indices=(3,), **options)
    head = (net.channels[0] + 1) * 1000
    assert sum(parameter.numel() for parameter in net.parameters()) + head == count


def test_convert_gives_back_the_official_file(tmp_path):
    torch.save({"model": official_state()}, tmp_path / "mixer.pth")
    written = convert(str(tmp_path / "mixer.pth"), tmp_path / "out.pth", "official")
    torch.testing.assert_close(torch.load(written)["model"], official_state(), rtol=0, atol=0)
    with pytest.raises(UserError, match="Swin-Mixer, which timm lacks"):
        convert(str(written), tmp_path / "timm.pth", "timm")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(window_size=4), "window_size=3, not 4"),
        (dict(num_heads=(4, 4)), r"num_heads=\(2, 4\)"),
        (dict(variant="v1"), 'variant="mixer"'),
        (dict(backend="triton"), "cannot honour backend"),
        (dict(attn_drop_rate=0.1), "cannot honour attn_drop_rate"),
        (dict(pretrained=True), "tiny with window_size=8"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(UserError, match=cause):
        SwinDense(**SIZE | dict(pretrained=official_state()) | options)
