"""What a training step would cost on a GPU, beside mmdet's, and the rules of the count."""

from functools import cache

import pytest
import torch
from torch import nn

from benchmarks import backbone_counts, gpu_counter
from swin_dense import SwinDense

SHAPE = 2, 768, 1152
LIMITS = {  # of mmdet's
    "torch": dict(launches=0.85, bytes=0.85, kept=0.6),
    "triton": dict(launches=0.5, bytes=0.55, kept=0.5),
}


@cache
def nets():
    pytest.importorskip("mmdet")
    return backbone_counts.contenders(torch.device("meta"))


@cache
def counted(name, dtype):
    if name not in nets():
        pytest.skip("needs Triton")
    return backbone_counts.count(nets()[name], SHAPE, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", LIMITS)
def test_swin_t_beside_mmdet(backend, dtype):
    ours, theirs = counted(backend, dtype), counted("mmdet", dtype)
    for figure, limit in LIMITS[backend].items():
        assert 0 < getattr(ours, figure) <= limit * getattr(theirs, figure), figure
    assert ours.uploads == 0
    assert all(parameter.grad is not None for parameter in nets()[backend].parameters())


@pytest.mark.parametrize("backend", LIMITS)
def test_v2_never_waits_either(backend):
    if backend == "triton":
        pytest.importorskip("triton", minversion="3.6")
    size = dict(embed_dims=16, depths=(2,), num_heads=(1,))
    net = SwinDense(variant="v2", backend=backend, **size).to("meta")
    counts = backbone_counts.count(net, (2, 50, 70), torch.float16)
    assert counts.launches and counts.uploads == 0


def test_launches_bytes_and_memory_of_a_step_worked_by_hand():
    layer, x = nn.Linear(4, 8, device="meta"), torch.empty(10, 4, device="meta")
    with gpu_counter.counting(layer) as counts:
        layer(x).relu().t()
    assert counts.by_operation() == [("addmm", 1, 4 * (8 + 40 + 32 + 80)), ("relu", 1, 4 * 160)]
    assert (counts.kept, counts.peak) == (4 * (40 + 80), 4 * 160)


@pytest.mark.parametrize(
    "upload", [lambda x: torch.ones(3).to(x.device), lambda x: x[torch.arange(1)]]
)
def test_an_upload_is_counted_and_a_wait_raises(upload):
    x = torch.ones(3, device="meta")
    with gpu_counter.counting(nn.Identity()) as counts:
        upload(x)
        with pytest.raises((RuntimeError, NotImplementedError)):
            x.sum().item()
    assert counts.uploads == 1


def test_a_registered_op_counts_as_all_of_its_launches():
    pytest.importorskip("triton", minversion="3.6")
    from swin_dense.backbone.kernels import window_attention

    qkv = torch.empty(1, 24, 24, 96, device="meta", requires_grad=True)
    with gpu_counter.counting(nn.Identity()) as counts:
        out = window_attention(qkv, None, qkv.new_empty(23**2, 1), 1, 12, 6, 1.0)
        out.backward(out.detach())
    launches = {name: count for name, count, _ in counts.by_operation()}
    assert (launches["forward_kernel"], launches["backward_kernel"]) == (1, 3)
