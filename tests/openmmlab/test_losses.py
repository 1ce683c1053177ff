"""Class weights for each task, and the Dice loss, against plain statements of them."""

import pytest
import torch
from mmdet.models import Shared2FCBBoxHead
from mmengine.registry import DefaultScope
from mmseg.registry import MODELS
from torch.nn import functional as F

from swin_dense.errors import ConfigError
from swin_dense.openmmlab.cls.classifier import PooledLinearHead

WEIGHTS = [0.5, 4.0, 1.0, 2.0]


def pixels(ignored):
    """Logits of four classes, and labels that lack the last."""
    torch.manual_seed(0)
    labels = torch.randint(3, (2, 5, 6))
    labels[torch.rand(labels.shape) < ignored] = 255
    return torch.randn(2, 4, 5, 6, requires_grad=True), labels


def segmentation_loss(logits, labels, **settings):
    return MODELS.build(settings)(logits, labels, weight=None, ignore_index=255)


@pytest.mark.parametrize("ignored", [0, 0.4])
def test_dice_is_the_mean_over_the_classes_present(ignored):
    logits, labels = pixels(ignored)
    kept = labels != 255
    probabilities, truth = logits.softmax(1).movedim(1, -1)[kept], labels[kept]
    scores = [
        2 * probabilities[truth == c, c].sum() / (probabilities[:, c].sum() + (truth == c).sum())
        for c in range(3)
    ]
    losses = (
        segmentation_loss(logits, labels, type="BatchDiceLoss", loss_weight=3.0),
        3 * sum(torch.log(1.05 / (score + 0.05)) for score in scores) / 3,
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


@pytest.mark.parametrize("ignored", [0, 0.4])
@pytest.mark.parametrize("avg_non_ignore", [True, False])
def test_a_segmentors_class_weights_skip_ignored_pixels(ignored, avg_non_ignore):
    logits, labels = pixels(ignored)
    settings = dict(type="CrossEntropyLoss", avg_non_ignore=avg_non_ignore)
    expected = F.cross_entropy(logits, labels, torch.tensor(WEIGHTS), ignore_index=255)
    share = 1 if avg_non_ignore else (labels != 255).float().mean()
    weighted = segmentation_loss(logits, labels, class_weight=WEIGHTS, **settings)
    torch.testing.assert_close(weighted, expected * share)
    equal = segmentation_loss(logits, labels, class_weight=[3.0] * 4, **settings)
    torch.testing.assert_close(equal, segmentation_loss(logits, labels, **settings))


@pytest.mark.parametrize(
    "settings", [dict(type="BatchDiceLoss"), dict(type="CrossEntropyLoss", class_weight=WEIGHTS)]
)
def test_a_crop_with_no_labelled_pixel_teaches_nothing(settings):
    logits, labels = pixels(ignored=1)
    loss = segmentation_loss(logits, labels, **settings)
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


def test_a_classifiers_class_weight_is_as_many_copies_of_the_image():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 2), torch.tensor([0, 1])
    plain, weighted = (PooledLinearHead(8, 2, 0.1, weights) for weights in (None, [0.5, 1.5]))
    expected = plain.loss(logits[[0, 1, 1, 1]], labels[[0, 1, 1, 1]])
    torch.testing.assert_close(weighted.loss(logits, labels), expected)
    torch.testing.assert_close(weighted.loss(logits, torch.eye(2)), expected)
    assert weighted.state_dict().keys() == plain.state_dict().keys()
    with pytest.raises(ConfigError, match="2 values for 3 classes"):
        PooledLinearHead(8, 3, class_weight=[1, 2])


def test_a_box_heads_class_weights_end_with_the_background():
    loss_cls = dict(type="CrossEntropyLoss", class_weight=WEIGHTS)
    with DefaultScope.overwrite_default_scope("mmdet"):
        head = Shared2FCBBoxHead(8, in_channels=1, num_classes=3, loss_cls=loss_cls)
    logits, labels = torch.randn(4, 4), torch.arange(4)
    loss = head.loss(logits, None, None, labels, torch.ones(4), None, None)["loss_cls"]
    expected = -(logits.log_softmax(1).diagonal() * torch.tensor(WEIGHTS)).mean()
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("ignored", [0, 0.4, 1])
def test_the_logged_pixel_accuracy_is_mmsegs(ignored):
    from mmseg.models.decode_heads.decode_head import accuracy

    each = (accuracy, accuracy.__wrapped__)
    torch.testing.assert_close(*(f(*pixels(ignored), ignore_index=255) for f in each))
