"""The kernels compile for real GPUs, ahead of time. Triton's cache makes a second run quick."""

import os
import re

import pytest
import torch

from tests.backbone.kernels.builds import build, build_network, spilled

triton = pytest.importorskip("triton", minversion="3.6")
pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET is set")

CONSUMER_SHARED_MEMORY = 99 * 1024
GPUS = 80, 89, 90, 120  # A100, RTX 40, H100, RTX 50
MOST_SPILLED = 32  # bytes for each thread
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SHIPPED = [("v1", 7, 96), ("v1", 12, 1536), ("v2", 8, 384), ("v2", 16, 128)]  # window, a width
EVERY = [(gpu, dtype, *model) for gpu in GPUS for dtype in DTYPES for model in SHIPPED]
SOME = [
    (80, torch.float16, *SHIPPED[0]),
    (90, torch.float32, *SHIPPED[0]),
    (89, torch.bfloat16, *SHIPPED[1]),
    (120, torch.bfloat16, *SHIPPED[2]),
]
SWEEP = os.environ.get("SWIN_DENSE_ALL_BUILDS")  # takes five minutes


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def check_fit(kernels):
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= CONSUMER_SHARED_MEMORY
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), "atomics add in no fixed order"


@pytest.mark.parametrize(
    ("capability", "dtype", "variant", "window", "width"), EVERY if SWEEP else SOME, ids=str
)
def test_every_kernel_of_a_training_step(capability, dtype, variant, window, width):
    size = dict(embed_dims=width, depths=(2,), num_heads=(width // 32,))
    kernels = build_network(capability, dtype, variant=variant, window_size=window, **size)
    assert len({kernel.name for kernel in kernels}) == 5
    check_fit(kernels)
    for kernel in kernels:
        assert spilled(kernel) <= MOST_SPILLED, kernel.name
        assert "ld.global.v4" in kernel.asm["ptx"], kernel.name
        # Tensor cores would round fp32 to TF32, which is off by default.
        multiplies = kernel.name in ("forward_kernel", "backward_kernel")
        assert ("mma." in kernel.asm["ptx"]) == (multiplies and dtype != torch.float32)


@pytest.mark.usefixtures("tf32")
def test_the_most_shared_memory_and_tf32():
    kernels = build(80, torch.float32, 16, 64)
    check_fit(kernels)
    assert all(".tf32" in kernel.asm["ptx"] for kernel in kernels)


def test_no_size_batch_stage_or_shift_builds_anew():
    """Triton specialises on integers that are 1 or multiples of 16 unless told not to."""
    model = dict(embed_dims=96, depths=(2,), num_heads=(3,))
    first = build_network(80, torch.float16, **model)
    for size in [(1, 1, 1), (16, 448, 896), (3, 100, 167), (64, 4000, 4000)]:
        assert build_network(80, torch.float16, size, **model) == first
    assert set(build(80, torch.float16, 7, 32, heads=16, shift=0)) < set(first)
