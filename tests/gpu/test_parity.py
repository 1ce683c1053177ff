"""Parity on a CUDA device. Needs no OpenMMLab. The same checks run on the CPU, on smaller maps."""

import pytest
import torch

from swin_dense.backbone.kernels import window_attention
from tests.backbone.kernels.checks import (
    check_attention,
    check_backbone,
    check_deterministic,
    check_distributed,
    check_residual_adds,
)
from tests.backbone.kernels.oracle import assert_all_close, exact_results, random_inputs, results

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
NET = dict(embed_dims=64, depths=(2, 2, 2, 2), num_heads=(2, 4, 8, 16))
SIZES = [(2, 225, 331), (1, 33, 97), (3, 224, 224)]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16], ids=str)
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


@each_dtype
@pytest.mark.parametrize(
    ("window", "head_dim"), [(7, 32), (12, 32), (7, 16), (7, 64), (16, 64), (8, 32), (3, 16)]
)
def test_attention(dtype, window, head_dim):
    for size in [(2, 100, 167), (1, 2, 3), (1, 2 * window, window)]:
        for shift in (0, window // 2):
            check_attention(DEVICE, dtype, size, 3, head_dim, window, shift)


@each_dtype
@pytest.mark.parametrize("window", [8, 16])
def test_cosine_attention(dtype, window):
    check_attention(DEVICE, dtype, (2, 50, 83), 3, 32, window, window // 2, cosine=True)


@each_dtype
@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("width", [96, 1536])
def test_row_kernels(dtype, width, post_norm):
    check_residual_adds(DEVICE, dtype, torch.float32, width, post_norm)


def test_attention_in_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        check_attention(DEVICE, torch.float32, (2, 50, 83), 3, 32, 7, 3, tolerance=1e-2)
    finally:
        torch.set_float32_matmul_precision("highest")


@each_dtype
@pytest.mark.parametrize("window", [7, 12])
def test_the_same_bits_twice(dtype, window):
    check_deterministic(DEVICE, dtype, (2, 200, 336), 3, window)


def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")
    qkv, qkv_bias, table, grad_out = inputs = random_inputs(
        (1, 100, 167), 3, 32, 7, torch.half, DEVICE
    )
    copies = 2**31 // qkv.numel() + 2
    many = qkv.repeat(copies, 1, 1, 1), qkv_bias, table, grad_out.repeat(copies, 1, 1, 1)
    actual = results(window_attention, *many, 3, 7, 3, 0.2)
    for name, value in actual.items():
        actual[name] = value[-1:] if value.dim() == 4 else value / copies
    assert_all_close(actual, exact_results(inputs, 3, 7, 3, 0.2), 4e-3)


@each_backend
@each_dtype
@pytest.mark.parametrize(("variant", "window"), [("v1", 7), ("v1", 12), ("v2", 8)])
def test_backbone(backend, dtype, variant, window):
    options = dict(variant=variant, window_size=window, drop_path_rate=0.3)
    check_backbone(DEVICE, backend, dtype, SIZES, **options, **NET)


@each_backend
def test_backbone_with_checkpointing(backend):
    check_backbone(DEVICE, backend, torch.bfloat16, SIZES, with_cp=True, **NET)


@each_backend
def test_compiled_backbone(backend):
    check_backbone(DEVICE, backend, torch.bfloat16, SIZES[:1], torch.compile, **NET)


def test_distributed_data_parallel(tmp_path):
    check_distributed(DEVICE, tmp_path, SIZES, **NET)
