"""No model's heads cost an accelerator more than upstream's. The backbone has its own counts."""

import pytest
import torch
from mmengine.structures import BaseDataElement

from benchmarks import gpu_counter, gpu_models
from tests.configs.models import build, slimmed


# Between them, these have every class of ours that a shipped model is made of.
@pytest.mark.parametrize(
    "name",
    [
        "mask_rcnn_swin_t_coco",
        "htcpp_swin_b_coco",
        "mask2former_swin_t_coco",
        "upernet_swin_t_ade20k",
    ],
)
def test_no_more_launches_bytes_syncs_or_uploads(name):
    for phase, (ours, upstream) in gpu_models.count_the_rest(slimmed(name)).items():
        assert ours.launches > 30
        for measure in gpu_models.MEASURES:
            assert getattr(ours, measure) <= getattr(upstream, measure), (phase, measure)


def test_a_classifiers_uploads_do_not_grow_with_its_batch():
    cfg = slimmed("swin_t_imagenet")
    cfg.model.train_cfg = None
    model = build(cfg).to("meta").train()
    uploads = []
    for count in (2, 2, 9):  # the first step may fill caches
        samples = [BaseDataElement(gt_label=torch.zeros(1).long()) for _ in range(count)]
        batch = dict(inputs=list(torch.zeros(count, 3, 32, 32).byte()), data_samples=samples)
        with gpu_counter.counting(model) as counts:
            model(**model.data_preprocessor(batch, True), mode="loss")
        uploads.append(counts.uploads)
    assert 0 < uploads[1] == uploads[2]
