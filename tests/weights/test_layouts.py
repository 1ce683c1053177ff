"""Weights from each library give that library's outputs."""

import pytest
import safetensors.torch
import torch

from swin_dense import SwinDense, load_weights
from tests.backbone.nets import assert_same, images, randomise
from tests.weights import libraries
from tests.weights.libraries import logits_of, mmdet_swin, our_classifier_trunk, ours

ODD = images(1, 67, 93)
SQUARE = images(1, 224, 224)
OUTPUT_NORMS = tuple(f"norm{i}.{kind}" for i in range(4) for kind in ("weight", "bias"))


@pytest.mark.parametrize("build", [libraries.mmdet_swin, libraries.mmseg_swin])
@pytest.mark.parametrize(
    "options", [{}, dict(window_size=12), dict(patch_norm=False, qkv_bias=False, mlp_ratio=2)]
)
def test_openmmlab(build, options):
    theirs, net = build(**options), ours(**options)
    report = load_weights(net, theirs.state_dict())
    assert (report.layout, report.fresh, report.unused, report.adapted) == ("openmmlab", (), (), {})
    assert_same(net(ODD), theirs(ODD))


def test_official_detector_backbone():
    theirs, net = mmdet_swin(), ours()
    state = libraries.official_backbone(theirs.state_dict())
    assert load_weights(net, state).layout == "official"
    assert_same(net(ODD), theirs(ODD))


def test_official_classifier_loads_as_in_mmdet(tmp_path):
    from mmengine.config import ConfigDict

    path = str(tmp_path / "swin.pth")
    torch.save({"model": libraries.official_classifier(libraries.timm_swin())}, path)
    theirs = mmdet_swin(convert_weights=True, init_cfg=ConfigDict(checkpoint=path))
    for i in range(4):
        getattr(theirs, f"norm{i}").reset_parameters()
    theirs.init_weights()

    net = ours()
    report = load_weights(net, path)
    assert (report.layout, report.fresh) == ("official", OUTPUT_NORMS)
    assert set(report.unused) == {"norm.weight", "norm.bias", "head.weight", "head.bias"}
    assert_same(net(ODD), theirs(ODD))


@pytest.mark.parametrize(
    ("layout", "head"),
    [("timm", "head.fc"), ("torchvision", "head"), ("transformers", "classifier")],
)
def test_classifiers(layout, head):
    theirs, trunk = getattr(libraries, f"{layout}_swin")(), our_classifier_trunk()
    state = theirs.state_dict()
    report = load_weights(trunk, state)
    assert (report.layout, report.fresh) == (layout, ())
    expected = theirs(SQUARE)
    assert_same([logits_of(trunk, state, head, SQUARE)], [getattr(expected, "logits", expected)])


def test_timm_features_only():
    theirs, net = libraries.timm_swin(features_only=True, always_partition=True), ours()
    assert load_weights(net, theirs.state_dict()).layout == "timm"
    normed = [torch.layer_norm(x, x.shape[-1:]).permute(0, 3, 1, 2) for x in theirs(SQUARE)]
    assert_same(net(SQUARE), normed)


@pytest.mark.parametrize("saved", [False, True])
def test_transformers_backbone(saved, tmp_path):
    theirs, net = libraries.transformers_swin("SwinBackbone"), ours()
    if saved:  # under other names than in memory
        theirs.save_pretrained(tmp_path)
    assert load_weights(net, tmp_path if saved else theirs.state_dict()).fresh == ()
    assert_same(net(ODD), theirs(ODD).feature_maps)


@pytest.mark.hub
@pytest.mark.parametrize("arch", ["tiny", "base"])
def test_real_weights_give_transformers_features(arch):
    from transformers import SwinBackbone

    name, stages = f"microsoft/swin-{arch}-patch4-window7-224", [1, 2, 3, 4]
    theirs = SwinBackbone.from_pretrained(name, out_indices=stages).eval()
    net, x = SwinDense(arch, pretrained=True).eval(), images(1, 131, 250)
    net.init_weights()  # as mmengine's Runner does
    assert_same(net(x), theirs(x).feature_maps)


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model", "model_state_dict", "module"])
@pytest.mark.parametrize("prefix", ["", "module.backbone.", "encoder.", "_orig_mod.backbone.body."])
def test_wrappers_and_prefixes(wrapper, prefix):
    expected, net = randomise(ours()).state_dict(), ours()
    state = {prefix + key: value for key, value in expected.items()}
    load_weights(net, {wrapper: state, "epoch": 3} if wrapper else state)
    torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)


def test_moby_gives_its_online_encoder():
    online, momentum = mmdet_swin(0), mmdet_swin(1)
    state = {
        prefix + key: value
        for prefix, encoder in (("encoder_k.", momentum), ("encoder.", online))
        for key, value in libraries.official_backbone(encoder.state_dict()).items()
    }
    net = ours()
    load_weights(net, {"model": state})
    assert_same(net(ODD), online(ODD))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_files_are_known_by_their_content(save, dtype, tmp_path):
    state, net = randomise(ours()).to(dtype).state_dict(), ours()
    save(state, tmp_path / "poids d'été")
    load_weights(net, tmp_path / "poids d'été")
    torch.testing.assert_close(net.state_dict(), {k: v.float() for k, v in state.items()})


def test_the_source_is_left_as_it_was():
    state = mmdet_swin().state_dict()
    before = {key: value.clone() for key, value in state.items()}
    load_weights(ours(window_size=5, in_channels=1), state)
    ours().load_state_dict(state)
    torch.testing.assert_close(dict(state), before, rtol=0, atol=0)


def test_a_shorter_pyramid_takes_what_it_has_room_for():
    theirs, net = mmdet_swin(), ours(depths=(2, 2, 2), out_indices=(1, 2))
    report = load_weights(net, theirs.state_dict())
    assert {"norm0.weight", "stages.3.blocks.0.norm1.bias"} < set(report.unused)
    assert_same(net(ODD), theirs(ODD)[1:3])


def test_a_whole_model_loses_its_heads_with_a_warning(caplog):
    state = {f"backbone.{key}": value for key, value in mmdet_swin().state_dict().items()}
    load_weights(ours(), state | {"roi_head.bbox_head.fc_cls.bias": torch.zeros(81)})
    assert "heads (roi_head) are dropped" in caplog.text
    assert "`load_from`" in caplog.text


@pytest.mark.parametrize("layout", ["openmmlab", "official", "transformers"])
def test_plain_load_state_dict_is_strict_and_right(layout):
    if layout == "transformers":
        theirs = libraries.transformers_swin("SwinBackbone")
        state, expected = theirs.state_dict(), theirs(ODD).feature_maps
    else:
        theirs = mmdet_swin()
        state, expected = theirs.state_dict(), theirs(ODD)
        state = libraries.official_backbone(state) if layout == "official" else state
    net = ours()
    net.load_state_dict(state)
    assert_same(net(ODD), expected)

    with pytest.raises(RuntimeError, match=r"Unexpected.*adapter"):
        net.load_state_dict({**state, "adapter.weight": torch.zeros(1)})
    with pytest.raises(RuntimeError, match=r"Missing.*stages\.2\.blocks\.1"):
        net.load_state_dict({k: v for k, v in state.items() if "2.blocks.1" not in k})
