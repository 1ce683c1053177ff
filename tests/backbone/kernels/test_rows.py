"""The kernels between the matmuls, in the interpreter."""

from unittest import mock

import pytest
import torch

from tests.backbone.kernels.checks import check_residual_adds
from tests.backbone.kernels.interpreter import interpreted

pytest.importorskip("triton", minversion="3.6")


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stream_dtype", "width"),
    [
        (torch.float32, torch.float32, 160),  # several tiles for each program
        (torch.float16, torch.float32, 96),
        (torch.bfloat16, torch.bfloat16, 32),
    ],
    ids=str,
)
@interpreted
def test_values_and_gradients(dtype, stream_dtype, width, post_norm):
    with mock.patch("swin_dense.backbone.kernels.launch.most_programs", lambda device: 2):
        check_residual_adds("cpu", dtype, stream_dtype, width, post_norm)
