"""3x3 convolution by Winograd's F(4x4, 3x3), for float32 on the CPU (Lavin and Gray, 2016).

Each 4x4 tile of the output takes 36 multiplications per pair of channels instead of 144:

    output tile = A' [(G weight G') * (B' input tile B)] A

Summed over channels, the product in brackets is 36 matrix multiplications. The map is handled in
bands, so that the transformed tiles stay in cache.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import product

TILE = 4
_SPAN = TILE + 2  # the side of an input tile
_BAND_TILES = 192

# Evaluation at 0, 1, -1, 1/2, -2 and infinity, which rounds less than the usual 0, +-1, +-2.
_B = [
    [1, -1.5, -2, 1.5, 1, 0],
    [0, -1, 0.5, 2.5, 1, 0],
    [0, 1, -2.5, 0.5, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 0.5, -1, -0.5, 1, 0],
    [0, 1, -1.5, -2, 1.5, 1],
]
_G = [
    [1, 0, 0],
    [1 / 3, 1 / 3, 1 / 3],
    [-1 / 3, 1 / 3, -1 / 3],
    [-16 / 15, -8 / 15, -4 / 15],
    [1 / 15, -2 / 15, 4 / 15],
    [0, 0, 1],
]
_A = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 0.5, -2, 0],
    [0, 1, 1, 0.25, 4, 0],
    [0, 1, -1, 0.125, -8, 1],
]


def _on_both_axes(rows: list[Any]) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
        return torch.kron(matrix, matrix).float()


_INPUT = _on_both_axes(_B)  # (36, 36)
_KERNEL = _on_both_axes(_G)  # (36, 9)
_OUTPUT = _on_both_axes(_A)  # (16, 36)
_OUTPUT_GRADIENT = _OUTPUT.T


def tiles_along(pixels: int) -> int:
    return -(-pixels // TILE)


def _even_slices(length: int, at_most: int) -> list[slice]:
    parts = -(-length // max(at_most, 1))
    return [slice(length * i // parts, length * (i + 1) // parts) for i in range(parts)]


def _bands(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut an NHWC map into (images, rows): several small images, or part of a large one."""
    count, height, width, _ = x.shape
    tile_rows = _BAND_TILES // tiles_along(width)
    for images in _even_slices(count, tile_rows // tiles_along(height)):
        for rows in _even_slices(tiles_along(height), tile_rows):
            yield images, slice(rows.start * TILE, min(rows.stop * TILE, height))


def _padded(x: Tensor, images: slice, rows: slice, halo: int) -> Tensor:
    """A band, filled up to whole tiles, with `halo` pixels around it."""
    _, height, width, _ = x.shape
    top = rows.start - halo
    bottom = tiles_along(rows.stop) * TILE + halo
    right = tiles_along(width) * TILE + halo - width
    band = x[images, max(top, 0) : bottom]
    return F.pad(band, (0, 0, halo, right, max(-top, 0), max(bottom - height, 0)))


@lru_cache(maxsize=32)  # a map's bands have one or two shapes; an entry is about 1 MB
def _terms(matrix: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """`_transform` as sums of pixels: each term's pixel and weight, and each sum's first term."""
    side = math.isqrt(matrix.shape[1])
    pixels = torch.arange(shape.numel(), dtype=torch.int32, device="cpu").view(shape)
    tiles = pixels.unfold(1, side, TILE).unfold(2, side, TILE).reshape(-1, side * side)
    outputs, inputs = matrix.nonzero(as_tuple=True)
    counts = matrix.count_nonzero(dim=1).repeat(len(tiles))
    weights = matrix[outputs, inputs].repeat(len(tiles))
    return tiles[:, inputs].flatten(), weights, (counts.cumsum(0) - counts).int()


def _transform(matrix: Tensor, band: Tensor) -> Tensor:
    """`matrix` times each tile of an NHWC band: (tiles, len(matrix), channels).

    An embedding bag reads the tiles where they lie and skips the matrix's zeros.
    """
    pixels, weights, starts = _terms(matrix, band.shape[:3])
    table = band.flatten(0, 2)
    sums = F.embedding_bag(pixels, table, starts, mode="sum", per_sample_weights=weights)
    return sums.view(-1, len(matrix), table.shape[1])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """NHWC in, NHWC out."""
    count, height, width, _ = x.shape
    c_out, c_in = weight.shape[:2]
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    kernel = product(_KERNEL, taps).view(-1, c_in, c_out)
    out = x.new_empty(count, height, width, c_out)
    for images, rows in _bands(x):
        spectrum = _transform(_INPUT, _padded(x, images, rows, halo=1))
        # Each point's product replaces its input, which is still in cache.
        points = spectrum if c_in == c_out else x.new_empty(len(spectrum), _SPAN**2, c_out)
        for point, matrix in enumerate(kernel):
            # The point (1, 1) adds to every pixel of its tile, so it takes the bias.
            points[:, point] = product(
                spectrum[:, point], matrix, bias if point == _SPAN + 1 else None
            )
        target = out[images, rows]
        tiles = _transform(_OUTPUT, points.view(-1, _SPAN, _SPAN, c_out))
        tiles = tiles.view(len(target), -1, tiles_along(width), TILE, TILE, c_out)
        band = tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        target.copy_(band[:, : target.shape[1], :width])
    return out


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    c_in, c_out = x.shape[-1], grad.shape[-1]
    total = x.new_zeros(_SPAN**2, c_out, c_in)
    for images, rows in _bands(x):
        spectrum = _transform(_INPUT, _padded(x, images, rows, halo=1))
        grad_points = _transform(_OUTPUT_GRADIENT, _padded(grad, images, rows, halo=0))
        for point, subtotal in enumerate(total):
            subtotal += product(grad_points[:, point].T, spectrum[:, point])
    return (total.flatten(1).T @ _KERNEL).view(c_out, c_in, 3, 3)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Detached, so that autograd does not take it for a view and forbid an in-place ReLU.
        return _convolve(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.permute(0, 2, 3, 1).contiguous()
        grad_x = grad_weight = grad_bias = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                mirrored = weight.transpose(0, 1).flip(2, 3)
                grad_x = _convolve(grad, mirrored, None).permute(0, 3, 1, 2)
            if ctx.needs_input_grad[1]:
                grad_weight = _weight_gradient(x.permute(0, 2, 3, 1), grad)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum((0, 1, 2))
        return grad_x, grad_weight, grad_bias


def winograd_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, with a channels-last result."""
    return _Convolution.apply(x.contiguous(memory_format=torch.channels_last), weight, bias)
