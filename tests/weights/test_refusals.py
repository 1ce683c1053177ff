"""Weights that do not fit are an error that names the cause, and the model stays as it was."""

import inspect

import pytest
import torch

from swin_dense import SwinDense, UserError, load_weights
from swin_dense.errors import WeightsError
from tests.weights import libraries
from tests.weights.libraries import mmdet_swin, ours

STATES = {
    "openmmlab": lambda: mmdet_swin().state_dict(),
    "official": lambda: libraries.official_classifier(libraries.timm_swin()),
    "timm": lambda: libraries.timm_swin().state_dict(),
    "torchvision": lambda: libraries.torchvision_swin().state_dict(),
    "transformers": lambda: libraries.transformers_swin().state_dict(),
}


def refused(source, cause, net=None):
    net = net or ours()
    before = {key: value.clone() for key, value in net.state_dict().items()}
    with pytest.raises(WeightsError, match=cause):
        load_weights(net, source)
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())


@pytest.mark.parametrize("layout", STATES)
def test_no_tensor_can_go_missing_unnoticed(layout):
    state, net = STATES[layout](), ours()
    unused = load_weights(net, state).unused
    needed = [key for key in state if not key.endswith((*unused, "_index", "attn_mask"))]
    needed += [key for key in state if key.endswith(("embed.norm.bias", "downsample.norm.bias"))]
    assert len(needed) > 100
    for key in needed[:20] + needed[20::7]:
        with pytest.raises(WeightsError, match="missing weights"):
            load_weights(net, {k: v for k, v in state.items() if k != key})


@pytest.mark.parametrize(
    ("gone", "named"),
    [
        ("stages.2.blocks.0.", r"stages\.2\.blocks\.0\. "),
        ("stages.2.blocks.1.", r"stages\.2\.blocks\.1\. "),
        ("stages.1.downsample.", r"stages\.1\.downsample\. "),
        ("stages.3.", r"stages\.3\. "),
        ("patch_embed.", r"patch_embed\. "),
    ],
)
def test_missing_parts_are_named(gone, named):
    state = {k: v for k, v in mmdet_swin().state_dict().items() if not k.startswith(gone)}
    refused(state, f"missing weights for {named}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(embed_dims=16), "wrong size.*embed_dims=16"),
        (dict(depths=(2, 2, 4, 2)), r"wrong size.*depths=\(2, 2, 4, 2\)"),
        (dict(num_heads=(2, 2, 2, 4)), r"wrong size.*num_heads=\(2, 2, 2, 4\)"),
        (dict(mlp_ratio=2), r"mlp\.fc1\.weight is \(16, 8\) there and \(32, 8\) here"),
        (dict(patch_size=2), r"patch_embed\.proj\.weight is \(8, 3, 2, 2\) there"),
        (dict(qkv_bias=False), "qkv_bias=False"),
        (dict(patch_norm=False), "patch_norm=False"),
        (dict(use_abs_pos_embed=True), "use_abs_pos_embed=True"),
    ],
)
def test_other_architectures(options, cause):
    refused(ours(**options).state_dict(), cause)


@pytest.mark.parametrize(("theirs", "wanted"), [("small", "tiny"), ("tiny", "small")])
def test_the_papers_sizes_are_named(theirs, wanted):
    with torch.device("meta"):
        state, net = SwinDense(theirs).state_dict(), SwinDense(wanted)
    with pytest.raises(WeightsError, match=f'model is Swin-{wanted[0].upper()}.*arch="{theirs}"'):
        load_weights(net, state)


def test_timms_rewrite_of_v2():
    import timm

    size = dict(embed_dim=8, depths=[1, 1, 1, 1], num_heads=[1, 2, 2, 4])
    refused(timm.create_model("swinv2_cr_tiny_224", **size).state_dict(), "swinv2_cr")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("stages.0.blocks.0.gamma", torch.ones(8), "variant of Swin.*gamma"),
        ("stages.0.blocks.0.attn.qkv.weight", torch.ones(24, 8), "mixes the .* layouts"),
        ("stages.1.blocks.0.norm1.bias", torch.full((16,), torch.nan), "NaN or infinite"),
        ("stages.1.blocks.0.norm1.bias", torch.ones(16, dtype=torch.int8), "quantised"),
        ("stages.1.blocks.0.norm1.bias", torch.ones(16, device="meta"), "no values"),
        ("stages.1.blocks.0.norm1.bias", torch.tensor(1.0), r"is \(\) there"),
        ("stages.0.downsample.norm.bias", torch.ones(7), "a shape that no Swin has"),
        ("stages.0.blocks.0.attn.w_msa.relative_position_bias_table", torch.ones(50, 1), "not fit"),
    ],
)
def test_edited_weights(key, value, cause):
    refused({**mmdet_swin().state_dict(), key: value}, cause)


def test_two_backbones():
    state = ours().state_dict()
    both = {f"{who}.{k}": v for who in ("teacher", "student") for k, v in state.items()}
    refused(both, "several Swin backbones, under 'teacher.' and 'student.'")


def test_what_is_not_a_swin():
    refused(torch.nn.Conv2d(3, 8, 1).state_dict(), "no Swin Transformer.*weight, bias")
    refused({}, "no tensors")
    refused({"weights": ours().state_dict()}, r"Its keys are \['weights'\]")
    refused(ours(), r"pass its state_dict\(\)")
    refused(ours().state_dict(), "pass the backbone inside it", torch.nn.Sequential(ours()))


@pytest.mark.parametrize("wrong", [5, 1.5, b"tiny", ["tiny"], object()])
def test_arguments_of_a_wrong_type_are_the_users_error(wrong):
    with pytest.raises(UserError):
        load_weights(wrong, ours().state_dict())
    with pytest.raises(UserError):
        load_weights(ours(), wrong)
    names = set(inspect.signature(SwinDense).parameters) - {"unknown"}
    for name in names if type(wrong) in (list, object) else ("arch", "variant", "pretrained"):
        with pytest.raises(UserError):
            ours(**{name: wrong})
