"""What `convert` writes loads strictly in the other library, and computes the same there."""

import pytest
import safetensors.torch
import torch

from swin_dense import UserError, load_weights
from swin_dense.backbone.weights.conversion import WRITABLE, convert
from swin_dense.checkpoints import write_checkpoint
from tests.backbone.nets import assert_same, images, randomise
from tests.weights import foreign, libraries
from tests.weights.foreign import CASCADE, CLASSES, MASK_RCNN, UPERNET, predictions
from tests.weights.libraries import ours

ODD, SQUARE = images(1, 67, 93), images(1, 224, 224)


@pytest.fixture
def converted(tmp_path):
    def write(model, target, name="out.pth"):
        torch.save(model.state_dict(), tmp_path / "source.pth")
        return convert(str(tmp_path / "source.pth"), tmp_path / name, target)

    return write


def from_pretrained(kind, folder):
    import transformers

    model, problems = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model.eval()


@pytest.mark.parametrize("name", ["out.pth", "out.safetensors"])
@pytest.mark.parametrize("target", ["timm", "torchvision"])
def test_a_classifier_for_timm_and_torchvision(target, name, converted):
    source, theirs = libraries.transformers_swin(), getattr(libraries, f"{target}_swin")(seed=1)
    load = torch.load if name.endswith(".pth") else safetensors.torch.load_file
    theirs.load_state_dict(load(converted(source, target, name)), strict=True)
    assert_same([theirs(SQUARE)], [source(SQUARE).logits])


def test_a_classifier_for_transformers(converted):
    source = libraries.timm_swin()
    folder = converted(source, "transformers", "folder").parent
    assert_same(
        [from_pretrained("SwinForImageClassification", folder)(SQUARE).logits], [source(SQUARE)]
    )


def test_a_classifier_for_the_official_code(converted):
    source = libraries.timm_swin()
    expected = libraries.official_classifier(source)
    del expected["layers.0.blocks.1.attn_mask"]
    torch.testing.assert_close(torch.load(converted(source, "official"))["model"], expected)


def test_a_backbone_for_the_official_detectors(converted):
    source = libraries.mmdet_swin()
    expected = libraries.official_backbone(source.state_dict())
    torch.testing.assert_close(torch.load(converted(source, "official"))["model"], expected)


@pytest.mark.parametrize("build", [libraries.mmdet_swin, libraries.mmseg_swin])
@pytest.mark.parametrize(
    "options", [dict(window_size=12), dict(use_abs_pos_embed=True, pretrain_img_size=(64, 96))]
)
def test_a_backbone_for_openmmlab(build, options, converted):
    from mmengine.config import ConfigDict

    source, x = randomise(ours(**options)), images(1, 64, 96)
    path = converted(source, "openmmlab")
    holder = torch.nn.ModuleDict({"backbone": build(seed=1, **options)})
    holder.load_state_dict(torch.load(path)["state_dict"], strict=True)
    assert_same(holder.backbone(x), source(x))

    if source.absolute_pos_embed is None:  # with one, upstream's init_weights fails
        theirs = build(seed=1, init_cfg=ConfigDict(checkpoint=str(path)), **options)
        theirs.init_weights()
        assert_same(theirs(x), source(x))


@pytest.mark.parametrize("options", [{}, dict(window_size=5, in_channels=4, out_indices=(1, 3))])
def test_a_backbone_for_transformers(options, converted):
    source = randomise(ours(**options))
    theirs = from_pretrained("SwinBackbone", converted(source, "transformers", "folder").parent)
    x = images(1, 67, 93, source.in_channels)
    assert_same(theirs(x).feature_maps, source(x))


def test_a_backbone_for_timm_and_torchvision(converted, caplog):
    source, x = randomise(ours()), images(1, 448, 448)
    pooled = source(x)[-1].mean(dim=(2, 3))
    timm = libraries.timm_swin(seed=1, num_classes=0, img_size=448)
    torchvision = libraries.torchvision_swin(seed=1)
    torchvision.head = torch.nn.Identity()
    for target, theirs in {"timm": timm, "torchvision": torchvision}.items():
        theirs.load_state_dict(torch.load(converted(source, target)), strict=True)
        assert_same([theirs(x)], [pooled])
        assert f"{target}'s Swin has no output norms but the last" in caplog.text


@pytest.mark.parametrize("target", WRITABLE)
def test_there_and_back_changes_no_bit(target, converted):
    source, net = randomise(ours()), ours()
    report = load_weights(net, converted(source, target))
    assert report.layout == target
    assert all(key.startswith("norm") for key in report.fresh)
    expected, actual = source.state_dict(), net.state_dict()
    assert all(torch.equal(actual[key], expected[key]) for key in report.loaded)


@pytest.mark.parametrize(
    ("name", "library"), [(MASK_RCNN, "mmdet"), (CASCADE, "mmdet"), (UPERNET, "mmseg")]
)
def test_a_whole_model(name, library, tmp_path):
    source, theirs = foreign.randomise_all(foreign.our_model(name), 1), foreign.their_model(name)
    task = "detection" if library == "mmdet" else "segmentation"
    record = dict(classes=CLASSES, task=task, config={})
    write_checkpoint(tmp_path / "iter_1.pth", state_dict=source.state_dict(), **record)

    content = torch.load(convert(str(tmp_path), tmp_path / "out.pth", library), weights_only=True)
    theirs.load_state_dict(content["state_dict"], strict=True)
    foreign.assert_same_predictions(predictions(theirs), predictions(source))
    dataset = content["meta"]["dataset_meta"]
    assert dataset["classes"] == tuple(CLASSES)
    assert len(dataset["palette"]) == len(CLASSES)


def test_transformers_upernet_for_mmseg(converted):
    source, theirs = foreign.transformers_upernet(), foreign.their_model(UPERNET, seed=1)
    theirs.load_state_dict(torch.load(converted(source, "mmseg"))["state_dict"], strict=True)
    expected = {"logits": source(images(1, 64, 96)).logits[0]}
    foreign.assert_same_predictions(predictions(theirs), expected)


@pytest.mark.parametrize(
    ("options", "target", "name", "cause"),
    [
        (dict(use_abs_pos_embed=True), "timm", "out.pth", "absolute position embedding"),
        (dict(patch_norm=False), "transformers", "out", "patch_norm=False"),
        ({}, "timm", "out", r"ends in \.pth or \.safetensors"),
        ({}, "timm", "source.pth", "the source itself"),
    ],
)
def test_refusals(options, target, name, cause, converted, tmp_path):
    with pytest.raises(UserError, match=cause):
        converted(ours(**options), target, name)
    assert [path.name for path in tmp_path.iterdir()] == ["source.pth"]


def test_only_its_own_earlier_output_is_replaced(converted, tmp_path):
    source = randomise(ours())
    converted(ours(), "timm")
    assert load_weights(ours(), converted(source, "official")).layout == "official"

    record = dict(classes=CLASSES, task="detection", config={})
    write_checkpoint(tmp_path / "out.pth", state_dict=source.state_dict(), **record)
    (tmp_path / "config.json").write_text("{}")
    for target, name, kept in [
        ("timm", "out.pth", "out.pth"),
        ("transformers", ".", "config.json"),
    ]:
        before = (tmp_path / kept).read_bytes()
        with pytest.raises(UserError, match=f"{kept} would be replaced"):
            converted(source, target, name)
        assert (tmp_path / kept).read_bytes() == before


def test_a_model_for_the_wrong_library(cli, tmp_path):
    state, record = foreign.our_model(UPERNET).state_dict(), dict(task="segmentation", config={})
    write_checkpoint(tmp_path / "a.pth", state_dict=state, classes=CLASSES, **record)
    refused = cli("convert", tmp_path / "a.pth", tmp_path / "b.pth", "--to", "mmdet", ok=False)
    assert "Use --to mmseg" in refused.stderr


def test_a_backbone_with_a_gap(converted):
    source = ours()
    source.stages[2].blocks[0] = torch.nn.Identity()
    with pytest.raises(UserError, match=r"missing weights for stages\.2\.blocks\.0\. "):
        converted(source, "timm")
