"""What the models after the backbone cost an accelerator. The backbone has its own counts."""

import pytest
import torch
from mmengine.structures import BaseDataElement

from benchmarks.gpu_models import count_the_rest
from tests.configs.models import build, slimmed
from tests.support.device import DEVICE, counting, on_device


@pytest.mark.parametrize("name", ["htcpp_swin_b_coco", "upernet_swin_t_ade20k"])
@on_device
def test_no_more_waits_than_upstream(name):
    for phase, (ours, upstream) in count_the_rest(slimmed(name), size=(64, 96)).items():
        assert ours.launches.total() > 30
        assert ours.waits.total() <= upstream.waits.total(), phase


@on_device
def test_a_classifiers_uploads_do_not_grow_with_its_batch():
    cfg = slimmed("swin_t_imagenet")
    cfg.model.train_cfg = None
    model = build(cfg).to(DEVICE).train()
    copies = []
    for count in (2, 2, 9):  # the first step may fill caches
        samples = [BaseDataElement(gt_label=torch.zeros(1).long()) for _ in range(count)]
        batch = dict(inputs=list(torch.zeros(count, 3, 32, 32).byte()), data_samples=samples)
        with counting() as counts:
            model(**model.data_preprocessor(batch, True), mode="loss")
        copies.append(counts.launches["copy"])
    assert 0 < copies[1] == copies[2]
