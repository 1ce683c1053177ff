"""Swin V2's five layouts, read and written, and the pretrained window that none may lose."""

import json
import re

import pytest
import safetensors.torch
import torch

from swin_dense import SwinDense, UserError, load_weights
from swin_dense.backbone.weights.conversion import WRITABLE, convert
from swin_dense.backbone.weights.loading import backbone_arguments
from swin_dense.checkpoints import read_checkpoint
from tests.backbone.nets import assert_same, images, randomise
from tests.weights import libraries
from tests.weights.libraries import logits_of, ours

# As the authors' window16 models at 256 pixels, the last stage's window shrinks to its map.
IMAGE, USED, PRETRAINED = images(1, 64, 64), (4, 4, 4, 2), (6, 6, 6, 3)
WINDOWS = dict(window_sizes=USED, pretrained_window_sizes=PRETRAINED)


def trunk(**options):
    return libraries.our_classifier_trunk(**dict(variant="v2", window_size=4) | options)


def timm_v2(seed=0):
    import timm

    net = timm.create_model(
        "swinv2_tiny_window8_256",
        **dict(embed_dim=libraries.WIDTH, depths=libraries.DEPTHS, num_heads=libraries.HEADS),
        **dict(img_size=64, window_size=4, pretrained_window_sizes=PRETRAINED, num_classes=5),
    )
    return randomise(net, seed).eval()


def transformers_v2():
    return libraries.transformers_v2(
        window_size=4, image_size=64, pretrained_window_sizes=PRETRAINED
    )


def with_buffers(timm_net):
    return timm_net.state_dict() | {
        name: buffer for name, buffer in timm_net.named_buffers() if "relative" in name
    }


def official(timm_net):
    """Merging ends a stage."""
    state = {}
    for key, value in with_buffers(timm_net).items():
        key = re.sub(r"(\d)(?=\.downsample)", lambda stage: str(int(stage[1]) - 1), key)
        state[key.replace("head.fc", "head")] = value
    return state


def mmpretrain(timm_net):
    """Merging begins a stage, as in timm, and takes its inputs as nn.Unfold gives them."""
    names = {"layers.": "stages.", "attn.": "attn.w_msa.", "embed.proj": "embed.projection"}
    names |= {"mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1"}
    state = {}
    for key, value in with_buffers(timm_net).items():
        for old, new in names.items():
            key = key.replace(old, new)
        if "reduction" in key:
            top_left, bottom_left, top_right, bottom_right = value.chunk(4, dim=1)
            value = torch.stack([top_left, top_right, bottom_left, bottom_right], 2).flatten(1)
        key = re.sub(r"^norm\.", "norm3.", key)
        state[key if key.startswith("head.") else f"backbone.{key}"] = value
    return state


@pytest.fixture
def converted(tmp_path):
    def write(state, target, name="out.pth", **windows):
        torch.save(state, tmp_path / "source.pth")
        return convert(str(tmp_path / "source.pth"), tmp_path / name, target, **windows)

    return write


@pytest.mark.parametrize(("layout", "rename"), [("official", official), ("openmmlab", mmpretrain)])
def test_files_that_record_their_windows(layout, rename):
    theirs, net, plainly = timm_v2(), trunk(), trunk()
    report = load_weights(net, rename(theirs))
    assert (report.layout, report.fresh, report.adapted) == (layout, (), {})
    assert net.pretrained_window_sizes == PRETRAINED
    assert_same([logits_of(net, theirs.state_dict(), "head.fc", IMAGE)], [theirs(IMAGE)])

    plainly.load_state_dict(rename(theirs), strict=False)
    assert plainly.pretrained_window_sizes == PRETRAINED


@pytest.mark.parametrize(("build", "head"), [(timm_v2, "head.fc"), (transformers_v2, "classifier")])
def test_files_that_do_not_are_asked_for_them(build, head):
    theirs = build()
    state, expected = theirs.state_dict(), theirs(IMAGE)
    for net in trunk(), trunk(pretrained_window_sizes=(0, 0, 0, 0)):
        for load in (load_weights, SwinDense.load_state_dict):
            with pytest.raises(UserError, match="Build the backbone with pretrained_window_sizes"):
                load(net, state)
    net = trunk(pretrained_window_sizes=PRETRAINED)
    assert load_weights(net, state).fresh == ()
    assert_same([logits_of(net, state, head, IMAGE)], [getattr(expected, "logits", expected)])


def test_a_hub_folder_gives_them_unless_they_are_zeros(tmp_path):
    transformers_v2().save_pretrained(tmp_path)
    assert trunk(pretrained=tmp_path).pretrained_window_sizes == PRETRAINED
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_window_sizes": [0] * 4}))
    with pytest.raises(UserError, match="does not say which windows"):
        trunk(pretrained=tmp_path)


@pytest.mark.parametrize(
    ("folder", "windows"),
    [
        ("models--microsoft--swinv2-tiny-patch4-window16-256/snapshots/0a1b", (16, 16, 16, 8)),
        ("models--timm--swinv2_base_window12_192.ms_in22k/snapshots/0a1b", (12, 12, 12, 6)),
        ("swinv2-large-patch4-window12to24-192to384-22kto1k-ft", (12, 12, 12, 6)),
        ("swinv2_small_window8_256.ms_in1k", (8, 8, 8, 8)),
        ("models--someone--swinv2-tiny-patch4-window8-256/snapshots/0a1b", None),
        ("swinv2-tiny-patch4-window8-256-finetuned", None),
    ],
)
def test_published_weights_are_in_the_table(folder, windows, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    safetensors.torch.save_file(timm_v2().state_dict(), tmp_path / folder / "model.safetensors")
    if windows:
        assert trunk(pretrained=tmp_path / folder).pretrained_window_sizes == windows
    else:
        with pytest.raises(UserError, match="does not say which windows"):
            trunk(pretrained=tmp_path / folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_checkpoints_keep_them_at_any_window(dtype, tmp_path):
    source = randomise(trunk(pretrained_window_sizes=(24, 24, 23, 2))).to(dtype)
    torch.save(source.state_dict(), tmp_path / "v2.pth")
    rebuilt = SwinDense(**backbone_arguments(read_checkpoint(tmp_path / "v2.pth")))
    assert (rebuilt.variant, rebuilt.window_size) == ("v2", 4)
    wider, plainly = trunk(window_size=9), trunk(window_size=9)
    assert "redrawn from window 4 to 9" in str(load_weights(wider, tmp_path / "v2.pth"))
    plainly.load_state_dict(source.state_dict())
    assert {net.pretrained_window_sizes for net in (rebuilt, wider, plainly)} == {(24, 24, 23, 2)}
    with pytest.raises(UserError, match=r"\(24, 24, 23, 2\).*Give the weights' windows"):
        trunk(pretrained_window_sizes=8, pretrained=tmp_path / "v2.pth")


@pytest.mark.parametrize("load", [load_weights, SwinDense.load_state_dict])
def test_the_other_variant_is_refused_by_its_argument(load):
    with pytest.raises(UserError, match=r'holds Swin V2 weights.*variant="v2"'):
        load(ours(), timm_v2().state_dict())
    with pytest.raises(UserError, match=r'holds Swin V1 weights.*variant="v1"'):
        load(trunk(), libraries.timm_swin().state_dict())


def test_no_tensor_can_go_missing_unnoticed():
    state, net = libraries.torchvision_v2(window=4).state_dict(), trunk()
    for key in [key for key in state if key.startswith("features.3.1.") and "relative" not in key]:
        with pytest.raises(UserError, match="missing weights"):
            load_weights(net, {k: v for k, v in state.items() if k != key})


@pytest.mark.parametrize(("target", "rename"), [("official", official), ("openmmlab", mmpretrain)])
def test_converted_for_the_official_code_and_mmpretrain(target, rename, converted):
    source = timm_v2()
    content = torch.load(converted(source.state_dict(), target, **WINDOWS))
    written, expected = content.get("model") or content["state_dict"], rename(source)
    if target == "openmmlab":  # a backbone for dense tasks: no head, and fresh output norms
        written, expected = (
            {k: v for k, v in state.items() if not k.startswith(("head.", "backbone.norm"))}
            for state in (written, expected)
        )
    torch.testing.assert_close(written, expected)


def test_converted_for_timm_and_transformers(converted, caplog):
    import transformers

    source, theirs = transformers_v2(), timm_v2(seed=1)
    theirs.load_state_dict(torch.load(converted(source.state_dict(), "timm", **WINDOWS)))
    assert "pretrained_window_sizes=(6, 6, 6, 3)" in caplog.text
    folder = converted(official(theirs), "transformers", "folder").parent
    back, problems = transformers.AutoModelForImageClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(problems.values()), problems
    assert_same([theirs(IMAGE), back(IMAGE).logits], [source(IMAGE).logits] * 2)


def test_a_dense_backbone_converted_for_torchvision_and_transformers(converted):
    import transformers

    source = randomise(ours(variant="v2", window_size=4, pretrained_window_sizes=PRETRAINED))
    x, theirs = images(1, 164, 188), libraries.torchvision_v2(window=4)
    theirs.head = torch.nn.Identity()
    theirs.load_state_dict(torch.load(converted(source.state_dict(), "torchvision")))
    assert_same([theirs(x)], [source(x)[-1].mean(dim=(2, 3))])

    folder = converted(source.state_dict(), "transformers", "folder").parent
    tokens = transformers.AutoModel.from_pretrained(folder)(IMAGE).last_hidden_state
    assert_same([tokens], [source(IMAGE)[-1].flatten(2).mT])


@pytest.mark.parametrize("target", WRITABLE)
def test_there_and_back_changes_no_bit(target, converted):
    source = randomise(ours(variant="v2", pretrained_window_sizes=PRETRAINED))
    net = ours(variant="v2", pretrained_window_sizes=PRETRAINED)
    report = load_weights(net, converted(source.state_dict(), target))
    assert report.layout == target
    assert all(key.startswith("norm") for key in report.fresh)
    assert all(torch.equal(net.state_dict()[k], source.state_dict()[k]) for k in report.loaded)


def test_convert_asks_for_windows_that_it_cannot_know(cli, tmp_path):
    torch.save(timm_v2().state_dict(), tmp_path / "timm.pth")
    command = ["convert", tmp_path / "timm.pth", tmp_path / "out.pth", "--to", "official"]
    assert "--window-sizes and --pretrained-window-sizes" in cli(*command, ok=False).stderr
    cli(*command, "--window-sizes", *USED, "--pretrained-window-sizes", *PRETRAINED)
    assert trunk(pretrained=tmp_path / "out.pth").pretrained_window_sizes == PRETRAINED
