"""Testing needs every weight. Fine-tuning resets what belongs to new classes, and no more."""

from functools import cache
from pathlib import Path

import pytest
import torch

from swin_dense.checkpoints import Checkpoint
from swin_dense.errors import CheckpointError
from swin_dense.openmmlab.cls.classifier import SwinClassifier
from swin_dense.plan.model_loading import load_model_weights
from tests.weights import libraries
from tests.weights.foreign import CLASSES, MASK_RCNN, UPERNET, our_model, randomise_all

BOX, MASK = "roi_head.bbox_head", "roi_head.mask_head"
CLASS_LAYERS = {
    MASK_RCNN: {f"{BOX}.fc_cls", f"{BOX}.fc_reg", f"{MASK}.conv_logits"},
    "htc_swin_t_coco": {
        layer for i in range(3) for layer in (f"{BOX}.{i}.fc_cls", f"{MASK}.{i}.conv_logits")
    },
    "atss_swin_t_coco": {"bbox_head.atss_cls"},
    "sparse_rcnn_swin_t_coco": {f"{BOX}.{i}.fc_cls" for i in range(6)},
    UPERNET: {"decode_head.conv_seg", "auxiliary_head.conv_seg"},
    "swin_t_imagenet": {"head.fc"},
}


@cache
def trained_state(name, **backbone):
    return randomise_all(our_model(name, **backbone)).state_dict()


def checkpoint_of(name, classes=CLASSES, without="nothing", **backbone):
    state = trained_state(name, **backbone)
    state = {key: value for key, value in state.items() if not key.startswith(without)}
    return Checkpoint(Path("model.pth"), state, classes, None, None, {}, {})


def copy_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def refused(model, checkpoint, cause, fine_tune=False, classes=CLASSES):
    before = copy_of(model)
    with pytest.raises(CheckpointError, match=cause):
        load_model_weights(model, checkpoint, fine_tune=fine_tune, classes=classes)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("name", "classes"),
    [*((name, list("abcd")) for name in CLASS_LAYERS), (MASK_RCNN, list("abc"))],
)
def test_other_classes_reset_only_their_layers(name, classes, caplog):
    checkpoint, model = checkpoint_of(name), our_model(name, len(classes))
    before = copy_of(model)
    load_model_weights(model, checkpoint, fine_tune=True, classes=classes)

    layers = CLASS_LAYERS[name]
    if name.startswith("htc") and not model.roi_head.bbox_head[0].reg_class_agnostic:
        layers = layers | {f"{BOX}.{i}.fc_reg" for i in range(3)}
    for key, value in model.state_dict().items():
        source = before if key.rpartition(".")[0] in layers else checkpoint.state_dict
        assert torch.equal(value, source[key]), key
    assert "these layers are reset" in caplog.text
    assert all(layer in caplog.text for layer in layers)


def test_a_classifier_with_default_backbone_arguments_takes_the_final_norm():
    source = libraries.timm_swin().state_dict()
    for given in (dict(pretrained=source), dict(init_cfg=dict(checkpoint=source)), {}):
        model = SwinClassifier(
            backbone=dict(type="SwinDense", **libraries.SIZE, **given),
            head=dict(type="PooledLinearHead", in_channels=64, num_classes=5),
        )
        model.backbone.init_weights()
        if not given:
            checkpoint = Checkpoint(Path("model.pth"), source, None, None, None, {}, {})
            load_model_weights(model, checkpoint, fine_tune=True)
        assert torch.equal(model.backbone.norm3.weight, source["norm.weight"])


def test_a_file_without_class_names_is_reset_by_its_shapes():
    model = our_model(MASK_RCNN, 5)
    report = load_model_weights(model, checkpoint_of(MASK_RCNN, None), fine_tune=True)
    assert {key.rpartition(".")[0] for key in report.reset} == CLASS_LAYERS[MASK_RCNN]


def test_the_same_classes_in_another_spelling_reset_nothing():
    classes = ["Cat ", "traffic_light", "dog"]
    model, checkpoint = our_model(MASK_RCNN), checkpoint_of(MASK_RCNN)
    assert load_model_weights(model, checkpoint, fine_tune=True, classes=classes).fresh == ()


def test_testing_on_other_classes(caplog):
    checkpoint = checkpoint_of(UPERNET)
    refused(our_model(UPERNET, 2), checkpoint, r"classes \(3, not 2\)", classes=["a", "b"])
    refused(our_model(UPERNET), checkpoint, "in another order", classes=CLASSES[::-1])
    load_model_weights(our_model(UPERNET), checkpoint, fine_tune=False, classes=["a", "b", "c"])
    assert "matched by position" in caplog.text


@pytest.mark.parametrize("part", [MASK, "neck", "backbone.norm2", "rpn_head.rpn_cls.bias"])
def test_missing_weights_stop_testing_but_not_fine_tuning(part, caplog):
    model, checkpoint = our_model(MASK_RCNN), checkpoint_of(MASK_RCNN, without=part)
    refused(model, checkpoint, f"missing weights for {part}, ")
    load_model_weights(model, checkpoint, fine_tune=True)
    assert f"no weights for {part}, which start fresh" in caplog.text


def test_testing_needs_no_auxiliary_head():
    checkpoint = checkpoint_of(UPERNET, without="auxiliary_head")
    report = load_model_weights(our_model(UPERNET), checkpoint, fine_tune=False)
    assert {key.partition(".")[0] for key in report.fresh} == {"auxiliary_head"}


def test_another_window_is_adapted_only_for_fine_tuning():
    model, checkpoint = our_model(UPERNET), checkpoint_of(UPERNET, window_size=5)
    refused(model, checkpoint, "would have to be resized from window 5 to 7")
    assert len(load_model_weights(model, checkpoint, fine_tune=True).adapted) == 5


@pytest.mark.parametrize("fine_tune", [False, True])
def test_another_model_is_refused(fine_tune):
    model = our_model(MASK_RCNN)
    holed = checkpoint_of(MASK_RCNN, without="backbone.stages.2.blocks.1")
    refused(model, holed, r"missing weights for stages\.2\.blocks\.1", fine_tune)
    refused(model, checkpoint_of(MASK_RCNN, depths=(1, 1, 3, 1)), "wrong size", fine_tune)

    checkpoint = checkpoint_of(MASK_RCNN)
    checkpoint.state_dict[f"{BOX}.fc_reg.weight"] = torch.zeros(4, 128)  # class-agnostic
    refused(model, checkpoint, r"another model: .*fc_reg\.weight is \(4, 128\)", fine_tune)
    checkpoint.state_dict[f"{BOX}.fc_reg.weight"] = torch.full((12, 128), torch.inf)
    refused(model, checkpoint, "NaN or infinite", fine_tune)
