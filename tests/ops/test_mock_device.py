"""The suite's own device must be strict, or the tests that run on it prove nothing."""

import copy

import pytest
import torch
from torch import nn
from torchvision.ops import nms, roi_align

from tests.support.device import DEVICE, counting, on_device


@on_device
def test_it_trains_as_the_cpu_does_and_keeps_cudas_rules():
    torch.manual_seed(0)
    images = torch.rand(2, 3, 8, 8)
    on_cpu = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Linear(6, 2))
    moved = copy.deepcopy(copy.deepcopy(on_cpu).to(DEVICE))
    for model, device in (on_cpu, "cpu"), (moved, DEVICE):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        (model(images.to(device)) * 2).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(moved[3].weight.cpu(), on_cpu[3].weight)

    x = images.to(DEVICE)
    with pytest.raises(RuntimeError, match="one device"):
        x + images
    with pytest.raises(TypeError):
        x.numpy()
    with torch.autocast(DEVICE, torch.float16):
        assert moved(x).dtype == torch.float16
        assert moved(x).softmax(0).dtype == torch.float32
    moved(x).sum().backward()

    boxes = torch.tensor([[0.0, 0, 0, 4, 4]]).to(DEVICE)
    with counting() as counts:
        x[x > 0.5] = 0
        roi_align(x, boxes, 2)
        images.to(DEVICE, non_blocking=True)
    assert not counts.waits and counts.launches["roi_align"] == 1
    for waits in (
        lambda: x.sum().item(),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: x.new_tensor([1, 2]),
        lambda: nms(boxes[:, 1:], boxes[:, 0], 0.5),
        x.nonzero,
        x.cpu,
    ):
        with counting() as counts:
            waits()
        assert counts.waits.total() == 1
