"""Mask2Former and DINO against upstream's, with the same weights."""

import numpy as np
import pytest
import torch

from benchmarks.model_pairs import pair_of
from swin_dense.config.pipelines import set_image_size
from swin_dense.openmmlab.det import mask2former
from tests.configs.models import batch_of, build, slimmed
from tests.openmmlab.agreement import assert_close


def pair(name):
    cfg = slimmed(name)
    set_image_size(cfg, 64)
    found = pair_of(cfg, (75, 100), torch.device("cpu"), images=2)
    for sample in found.batch["data_samples"]:
        sample.set_metainfo(dict(ori_shape=(120, 160), scale_factor=(0.625, 0.625)))
    return found


def assert_same_loss(models):
    losses = []
    for model in (models.ours, models.upstream):
        torch.manual_seed(0)
        losses.append(models.train_step(model.train()))
    assert_close(*losses)


def test_mask2former_finds_upstreams_instances(monkeypatch):
    monkeypatch.setattr(mask2former, "_PIXELS_AT_ONCE", 50_000)
    models = pair("mask2former_swin_t_coco")
    ours, theirs = (models.predict(m).pred_instances for m in (models.ours, models.upstream))
    theirs = theirs[theirs.scores.argsort(descending=True)]
    assert 0.05 < theirs.masks.float().mean() < 0.95
    assert_close(ours.scores, theirs.scores)
    assert torch.equal(ours.labels, theirs.labels)
    assert (ours.masks.numpy() != theirs.masks.numpy()).mean() < 1e-4
    assert (ours.bboxes - theirs.bboxes).abs().max() <= 1
    assert_same_loss(models)


def test_mask2former_draws_no_mask_whose_class_is_below_the_threshold():
    models = pair("mask2former_swin_t_coco")
    every = models.predict(models.ours).pred_instances
    models.ours.test_cfg["score_thr"] = lowest = every.scores[5].item()
    found = models.predict(models.ours).pred_instances
    assert torch.equal(found.scores[found.scores >= lowest], every.scores[every.scores >= lowest])
    models.ours.test_cfg["score_thr"] = 1.0
    assert models.predict(models.ours).pred_instances.masks.shape == (0, 120, 160)


def test_mask2former_gives_upstreams_label_map():
    models = pair("mask2former_swin_t_ade20k")
    assert_close(*(models.predict(m).seg_logits.data for m in (models.ours, models.upstream)))


def test_dino_finds_upstreams_boxes():
    models = pair("dino_swin_l_coco")
    ours, theirs = (models.predict(m).pred_instances for m in (models.ours, models.upstream))
    assert_close(ours.scores, theirs.scores)
    assert_close(ours.bboxes, theirs.bboxes)
    assert torch.equal(ours.labels, theirs.labels)
    assert_same_loss(models)


@pytest.mark.parametrize("shape", [(1, 5000), (9, 9)])
@pytest.mark.parametrize("name", ["dino_swin_t_coco", "mask2former_swin_t_coco"])
def test_an_image_may_have_fewer_tokens_than_there_are_queries(name, shape):
    cfg = slimmed(name)
    set_image_size(cfg, 24)
    item = dict(img=np.zeros((*shape, 3), np.uint8), instances=[])
    with torch.no_grad():
        (sample,) = build(cfg).test_step(batch_of(cfg, cfg.test_pipeline, [item]))
    found = sample.pred_instances
    assert len(found) == 30 and found.bboxes.isfinite().all() and found.scores.isfinite().all()
