"""The op alone, in the interpreter, against the long way in float64."""

from unittest import mock

import pytest
import torch

from swin_dense.backbone.kernels import attention_backward, attention_forward, window_attention
from tests.backbone.kernels.checks import check_attention, check_deterministic
from tests.backbone.kernels.interpreter import interpreted
from tests.backbone.kernels.oracle import assert_all_close, exact_results, random_inputs, results

pytest.importorskip("triton", minversion="3.6")


@pytest.mark.parametrize(
    ("dtype", "size", "heads", "head_dim", "window", "shift"),
    [
        (torch.float16, (2, 15, 16), 2, 32, 7, 3),  # inner windows; padding in two rows of windows
        (torch.float16, (1, 7, 14), 1, 32, 7, 3),  # a mask without padding
        (torch.bfloat16, (1, 9, 5), 1, 32, 7, 0),
        (torch.float16, (1, 13, 11), 1, 32, 12, 6),
        (torch.float16, (1, 15, 13), 1, 16, 16, 8),
        (torch.float16, (1, 8, 9), 1, 16, 8, 4),  # the window fills its tile
        (torch.float32, (1, 7, 5), 2, 64, 6, 5),
        (torch.float32, (3, 1, 1), 3, 16, 5, 2),
        (torch.float32, (1, 3, 2), 1, 16, 1, 0),
    ],
    ids=str,
)
@interpreted
def test_output_and_gradients(dtype, size, heads, head_dim, window, shift):
    check_attention("cpu", dtype, size, heads, head_dim, window, shift)


@interpreted
def test_programs_that_sweep_tiles_and_several_windows():
    with mock.patch.dict("swin_dense.backbone.kernels.launch.PROCESSORS", cpu=1):
        check_attention("cpu", torch.float32, (3, 5, 4), 1, 64, 6, 3)


@pytest.mark.parametrize(("head_dim", "window"), [(16, 4), (64, 6)], ids=["one tile", "two"])
@interpreted
def test_cosine_attention(head_dim, window):
    check_attention("cpu", torch.float32, (1, 6, 5), 2, head_dim, window, 2, cosine=True)


@interpreted
def test_without_a_qkv_bias_and_with_strided_inputs():
    qkv, _, table, grad_out = random_inputs((1, 4, 5), 2, 16, 3)
    inputs = qkv.transpose(1, 2), None, table.T.contiguous().T, grad_out.transpose(1, 2)
    actual = results(window_attention, *inputs, 2, 3, 1, 0.25)
    assert_all_close(actual, exact_results(inputs, 2, 3, 1, 0.25), 2e-5)


@interpreted
def test_scores_large_enough_to_cross_the_mask():
    """They would overflow a plain exp, and tell a mask of -100 from one of -inf."""
    inputs = random_inputs((1, 6, 6), 1, 16, 6)
    actual = results(window_attention, *inputs, 1, 6, 3, 20.0)
    assert_all_close(actual, exact_results(inputs, 1, 6, 3, 20.0), 2e-4)


@interpreted
def test_an_empty_batch():
    actual = results(window_attention, *random_inputs((0, 4, 5), 2, 16, 3), 2, 3, 1, 0.25)
    assert actual["out"].shape == (0, 4, 5, 32)
    assert not actual["table"].any() and not actual["qkv_bias"].any()


@interpreted
def test_the_same_bits_twice():
    check_deterministic("cpu", torch.float16, (1, 5, 6), 1, 4)


@interpreted
def test_offsets_past_two_to_the_31(tmp_path):
    """Runs only the last window of a batch whose tensors are sparse files, and compares it."""
    batch = 2**31 // (4 * 4 * 16) + 2  # the output passes 2^31 elements too
    qkv, qkv_bias, table, grad_out = inputs = random_inputs((1, 4, 4), 1, 16, 4, torch.float16)
    geometry = 1, 4, 2, 0.25
    new_empty = torch.Tensor.new_empty

    def new_sparse(like, shape, dtype=None, **options):
        if not shape or shape[0] != batch:
            return new_empty(like, shape, dtype=dtype, **options)
        path = tmp_path / "tensor"
        size, dtype = torch.Size(shape).numel(), dtype or like.dtype
        tensor = torch.from_file(str(path), shared=True, size=size, dtype=dtype)
        path.unlink()
        return tensor.view(shape)

    def as_last_image(x):
        whole = new_sparse(x, (batch, *x.shape[1:]))
        whole[-1:] = x
        return whole

    def last_window_only(*bounds):
        return [bounds[1] - 1] if len(bounds) == 3 else range(*bounds)

    arguments = as_last_image(qkv), qkv_bias, table, *geometry
    package = "swin_dense.backbone.kernels"
    with (
        mock.patch.object(torch.Tensor, "new_empty", new_sparse),
        mock.patch(f"{package}.forward.range", last_window_only, create=True),
        mock.patch(f"{package}.backward.range", last_window_only, create=True),
    ):
        out, log_sums = attention_forward(*arguments)
        grad_qkv, *_ = attention_backward(as_last_image(grad_out), out, log_sums, *arguments)
    expected = exact_results(inputs, *geometry)
    actual = {"out": out[-1:], "qkv": grad_qkv[-1:]}
    assert_all_close(actual, {name: expected[name] for name in actual}, 4e-3)


@interpreted
def test_the_op_is_registered_as_torch_requires():
    inputs = [x.requires_grad_() for x in random_inputs((1, 3, 2), 1, 16, 3, torch.float16)[:3]]
    torch.library.opcheck(torch.ops.swin_dense.window_attention, (*inputs, 1, 3, 1, 0.25))
