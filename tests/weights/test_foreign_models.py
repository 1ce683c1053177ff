"""Other programs' detectors and segmentors predict here what they predict there."""

import pytest
import torch

from swin_dense.checkpoints import read_checkpoint
from swin_dense.plan.model_loading import load_model_weights
from tests.backbone.nets import images
from tests.weights import foreign
from tests.weights.foreign import CASCADE, CLASSES, MASK_RCNN, UPERNET, predictions
from tests.weights.libraries import official_backbone


def save_as_official(state, path):
    state = {f"module.{k}": v for k, v in official_backbone(state, "backbone.").items()}
    meta = {"CLASSES": tuple(CLASSES), "config": "raise SystemExit"}
    content = {"state_dict": state, "meta": meta, "amp": {"loss_scaler0": {"loss_scale": 1.0}}}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.parametrize("save", [foreign.save_as_mmengine, save_as_official])
@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE, UPERNET])
def test_openmmlab_and_official(name, save, tmp_path):
    theirs, ours = foreign.their_model(name), foreign.our_model(name)
    checkpoint = read_checkpoint(save(theirs.state_dict(), tmp_path / "model.pth"))
    assert checkpoint.classes == CLASSES
    assert (checkpoint.task, checkpoint.config) == (None, None)
    assert "config" not in checkpoint.meta

    report = load_model_weights(ours, checkpoint, fine_tune=False, classes=CLASSES)
    assert (report.fresh, report.unused) == ((), ())
    foreign.assert_same_predictions(predictions(ours), predictions(theirs))


def test_transformers_upernet(tmp_path):
    theirs, ours = foreign.transformers_upernet(), foreign.our_model(UPERNET)
    theirs.save_pretrained(tmp_path)
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint.classes == CLASSES

    assert load_model_weights(ours, checkpoint, fine_tune=False).fresh == ()
    with torch.no_grad():
        expected = {"logits": theirs(images(1, 64, 96)).logits[0]}
    foreign.assert_same_predictions(predictions(ours), expected)


def test_a_model_with_upstreams_backbone_takes_its_own_file(tmp_path):
    theirs, other = foreign.their_model(UPERNET), foreign.their_model(UPERNET, seed=1)
    path = foreign.save_as_mmengine(theirs.state_dict(), tmp_path / "model.pth")
    load_model_weights(other, read_checkpoint(path), fine_tune=False)
    foreign.assert_same_predictions(predictions(other), predictions(theirs))
