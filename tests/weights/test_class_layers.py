"""Classes that a checkpoint knows give the same outputs after it is loaded for other classes."""

import logging
import math
from pathlib import Path

import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.registry import MODELS, DefaultScope
from torch import nn

import swin_dense.openmmlab  # noqa: F401
from swin_dense.checkpoints import Checkpoint
from swin_dense.plan.class_layers import match_classes
from swin_dense.plan.model_loading import load_model_weights
from tests.weights.foreign import CASCADE, CLASSES, our_model, randomise_all

torch.manual_seed(0)
CROPS, MAP = torch.randn(2, 8, 7, 7), torch.randn(1, 8, 5, 6)
SMALL = dict(in_channels=8, feat_channels=8, stacked_convs=1)


def box_outputs(head, count, crops=CROPS):
    scores, boxes = head(crops)
    return [scores[:, :count].T, boxes.view(len(crops), count, 4).transpose(0, 1), scores[:, count]]


def dense_outputs(head, count):
    """As mmdet reads a dense head's map."""
    return [head([MAP] * 5)[0][0][0].permute(1, 2, 0).reshape(-1, count).T, torch.zeros(1)]


def by_channel(run):
    return lambda head, _: [run(head).transpose(0, 1), torch.zeros(1)]


# The part's name, its settings, and its outputs: those with the class first, then one without.
HEADS = {
    "box": (
        "roi_head.bbox_head",
        dict(type="mmdet.Shared2FCBBoxHead", in_channels=8, fc_out_channels=8),
        box_outputs,
    ),
    "mask": (
        "roi_head.mask_head",
        dict(type="mmdet.FCNMaskHead", in_channels=8, conv_out_channels=8, num_convs=1),
        by_channel(lambda head: head(CROPS)),
    ),
    "nine anchors": ("bbox_head", dict(type="mmdet.RetinaHead", **SMALL), dense_outputs),
    "no anchors": ("bbox_head", dict(type="mmdet.FCOSHead", norm_cfg=None, **SMALL), dense_outputs),
    "segmentation": (
        "decode_head",
        dict(type="mmseg.FCNHead", in_channels=8, channels=8),
        by_channel(lambda head: head([MAP])),
    ),
    "classifier": (
        "head",
        dict(type="PooledLinearHead", in_channels=8),
        by_channel(lambda head: head([MAP])),
    ),
}
NEW_CLASSES = {"added": [*CLASSES, "fox"], "mixed": ["Dog", "fox", "cat"], "fewer": ["dog", "cat"]}


def holder(path, head):
    for name in reversed(path.split(".")):
        head = nn.ModuleDict({name: head})
    return head.eval()


def load(model, trained, classes):
    checkpoint = Checkpoint(Path("old.pth"), trained.state_dict(), CLASSES, None, None, {}, {})
    return load_model_weights(model, checkpoint, fine_tune=True, classes=classes)


def assert_kept(after, trained, before, classes, first_are_scores):
    """A new class's score starts a hundred times less likely than the known ones' best."""
    for index, name in enumerate(classes):
        for new, old, fresh in zip(after[:-1], trained[:-1], before[:-1], strict=True):
            if name.lower() in CLASSES:
                torch.testing.assert_close(new[index], old[CLASSES.index(name.lower())])
            elif new is after[0] and first_are_scores:
                best = old.amax(0) if len(after) < 3 else trained[-1]  # or the background
                assert (new[index] <= best - math.log(100) + 1e-4).all()
            else:
                torch.testing.assert_close(new[index], fresh[index])
    torch.testing.assert_close(after[-1], trained[-1])


@pytest.mark.parametrize("classes", NEW_CLASSES.values(), ids=NEW_CLASSES)
@pytest.mark.parametrize("kind", HEADS)
def test_known_classes_keep_their_outputs(kind, classes):
    path, settings, outputs = HEADS[kind]
    with DefaultScope.overwrite_default_scope(settings["type"].rpartition(".")[0] or "mmengine"):
        old, new, fresh = (
            randomise_all(MODELS.build(ConfigDict(settings, num_classes=len(names))), seed).eval()
            for names, seed in ((CLASSES, 0), (classes, 1), (classes, 1))
        )
    report = load(holder(path, new), holder(path, old), classes)
    assert (report.reset, report.fresh) == ((), ())
    by_class = {key.removeprefix(f"{path}.") for key in report.adapted}
    fresh.load_state_dict({k: v for k, v in old.state_dict().items() if k not in by_class}, False)

    count = len(classes)
    assert_kept(
        outputs(new, count), outputs(old, 3), outputs(fresh, count), classes, kind != "mask"
    )


def test_every_stage_of_a_cascade(caplog):
    caplog.set_level(logging.INFO, "swin_dense")
    old, new = randomise_all(our_model(CASCADE)), our_model(CASCADE, 2)
    assert load(new, old, ["fox", "dog"]).fresh == ()
    crops = torch.randn(2, 32, 7, 7)
    for ours, theirs in zip(new.roi_head.bbox_head, old.roi_head.bbox_head, strict=True):
        (*after, background), trained = box_outputs(ours, 2, crops), box_outputs(theirs, 3, crops)
        expected = [trained[0][2], trained[1][2], trained[2]]
        torch.testing.assert_close([after[0][1], after[1][1], background], expected)
    for ours, theirs in zip(new.roi_head.mask_head, old.roi_head.mask_head, strict=True):
        torch.testing.assert_close(ours(crops)[:, 1], theirs(crops)[:, 2])
    assert "keep their weights from old.pth: dog. These start fresh: fox." in caplog.text


@pytest.mark.parametrize(
    ("name", "layers", "no_object"),
    [
        ("dino_swin_t_coco", ("cls_branches", "label_embedding"), False),
        ("mask2former_swin_t_coco", ("cls_embed",), True),
        ("mask2former_swin_t_ade20k", ("cls_embed",), True),
    ],
)
def test_query_based_heads(name, layers, no_object):
    old, new = randomise_all(our_model(name)), our_model(name, 2)
    report = load(new, old, ["fox", "dog"])
    trained, state = old.state_dict(), new.state_dict()
    assert report.fresh == ()
    assert set(report.adapted) == {key for key in state if any(name in key for name in layers)}
    for key in report.adapted:
        assert len(state[key]) == 2 + no_object
        assert torch.equal(state[key][1:], trained[key][2:])


@pytest.mark.parametrize(
    ("theirs", "ours", "matches"),
    [
        (["traffic_light", "bed "], ["Bed", "traffic light", "lamp"], {0: 1, 1: 0}),
        (["tabby, tabby cat", "crane", "crane"], ["crane", "tabby cat"], {1: 0}),
        (["Cat", "CAT", "dog, cat"], ["CAT", "cat", "dog"], {0: 1, 2: 2}),
    ],
)
def test_a_name_is_matched_only_where_it_is_unambiguous(theirs, ours, matches):
    assert match_classes(theirs, ours) == matches
