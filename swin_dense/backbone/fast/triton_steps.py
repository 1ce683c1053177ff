"""The steps of an accelerator's block by the Triton kernels. Importing this imports Triton."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..kernels import launch, op, rows, support
from . import Settings, Weights
from .accelerator import Norm, ResidualGradients

TILE_NUMBERS = 2048  # 16 for each thread
FEWEST_ROWS = 16  # for each program that writes partial sums, or those would outweigh the rows


class TritonSteps:
    """The kernels are launched directly: the registered op would cost the host as much again."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        support.check_device(device)
        self.programs = launch.most_programs(device)

    def split_mask(self, drop_path_mask: Tensor) -> tuple[Tensor, ...]:
        return drop_path_mask.unbind()

    def residual_add(
        self, x: Tensor, branch: Any, mask: Any, norm: Norm | None
    ) -> tuple[Tensor, Any]:
        if branch is None and norm is None:
            return x, None
        weight, bias, eps = norm or (None, None, 0.0)
        shapes = ("x", x, x.shape), ("a branch", branch, x.shape), ("a norm", weight, x.shape[1:])
        for name, tensor, shape in shapes:
            if tensor is not None:
                support.check_tensor(name, tensor, shape, x.device)
        stream = None if branch is None else torch.empty_like(x)
        normed = self._matmul_input_like(x) if norm and not self.settings.post_norm else None
        tile = _tile(x.shape[1])
        launch.run(
            rows.residual_add_kernel,
            (-(-x.shape[0] // tile["ROWS"]), 1, 1),
            (x, branch, mask, weight, bias, stream, normed),
            dict(tile, **self._residual_arguments(x, eps)),
        )
        return x if stream is None else stream, normed

    def residual_add_backward(
        self, grad: Tensor, grad_input: Any, norm_input: Any, mask: Any, norm: Any, branch: bool
    ) -> ResidualGradients:
        if norm is None and not branch:
            return ResidualGradients(grad + grad_input, None, None, None, None, None)
        weight, bias, eps = norm or (None, None, 0.0)
        of_stream = None if grad_input is None else torch.empty_like(grad)
        of_branch = self._matmul_input_like(grad) if branch else None
        normed = self._matmul_input_like(grad) if norm and not self.settings.post_norm else None
        tile = _tile(grad.shape[1])
        programs = self._summing_programs(grad.shape[0], tile["ROWS"], 1)
        sums = grad.new_empty((programs, 3, grad.shape[1]), dtype=torch.float32)
        launch.run(
            rows.residual_add_backward_kernel,
            (programs, 1, 1),
            (grad, grad_input, norm_input, mask, weight, bias, of_stream, of_branch, normed, sums),
            dict(tile, **self._residual_arguments(grad, eps)),
        )
        stream = grad if of_stream is None else of_stream
        of_branch_bias, of_weight, of_bias = sums.sum(0).unbind()
        return ResidualGradients(stream, of_branch, of_branch_bias, of_weight, of_bias, normed)

    def gelu_backward(self, grad: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, width), columns = hidden.shape, 128
        across, tile_rows = -(-width // columns), TILE_NUMBERS // columns
        programs = self._summing_programs(tokens, tile_rows, across)
        activation = torch.empty_like(hidden)
        sums = grad.new_empty((programs, width), dtype=torch.float32)
        launch.run(
            rows.gelu_backward_kernel,
            (programs, across, 1),
            (grad, hidden, grad, activation, sums),
            dict(tokens=tokens, channels=width, ROWS=tile_rows, COLUMNS=columns),
        )
        return grad, sums.sum(0), activation

    def to_windows(self, tokens: Tensor) -> Tensor:
        """The attention kernels find the windows themselves."""
        return tokens

    from_windows = to_windows

    def attend(self, qkv: Tensor, weights: Weights) -> tuple[Tensor, tuple[Tensor, ...]]:
        arguments = self._attention_arguments(qkv, weights)
        support.check_call(*arguments)
        out, log_sums = launch.forward(*arguments)
        return out.view(qkv.shape[0], -1), (out, log_sums)

    def attend_backward(self, grad: Tensor, qkv: Tensor, weights: Weights, *kept: Tensor) -> Any:
        out, log_sums = kept
        arguments = self._attention_arguments(qkv, weights)
        grad_qkv, table, logit_scales = launch.backward(grad, out, log_sums, *arguments)
        grad_qkv = grad_qkv.view(qkv.shape)
        qkv_bias = op.bias_gradient(grad_qkv, grad)
        return out.view(grad.shape), grad_qkv, qkv_bias, table, logit_scales

    def _attention_arguments(self, qkv: Tensor, w: Weights) -> tuple:
        s = self.settings
        geometry = s.heads, s.window, s.shift, s.scale
        return qkv.view(*s.shape, -1), w.qkv_bias, w.table, *geometry, w.logit_scales

    def _residual_arguments(self, x: Tensor, eps: float) -> dict[str, Any]:
        (_, height, width), post_norm = self.settings.shape, self.settings.post_norm
        return dict(tokens=x.shape[0], per_image=height * width, eps=eps, POST_NORM=post_norm)

    def _matmul_input_like(self, x: Tensor) -> Tensor:
        return torch.empty_like(x, dtype=self.settings.dtype)

    def _summing_programs(self, tokens: int, tile_rows: int, across: int) -> int:
        return max(1, min(-(-tokens // max(tile_rows, FEWEST_ROWS)), self.programs // across))


@cache
def _tile(width: int) -> dict[str, int]:
    """The kernels' constants for a tile of whole rows, which a norm needs."""
    columns = 1 << (width - 1).bit_length()
    warps = min(max(4, 4 * columns // TILE_NUMBERS), 32)
    tile_rows = max(1, TILE_NUMBERS // columns)
    return dict(WIDTH=width, COLUMNS=columns, ROWS=tile_rows, **launch.threads(warps))
