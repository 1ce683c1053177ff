"""3x3 convolution by Winograd's F(4x4, 3x3), for float32 on the CPU (Lavin and Gray, 2016).

Each 4x4 tile of the output takes 36 multiplications per pair of channels instead of 144:

    output tile = A' [(G weight G') * (B' input tile B)] A

Summed over channels, the product in brackets is 36 matrix multiplications, or one 1x1 convolution
with 36 groups. The map is handled in bands, so that the transformed tiles stay in cache.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.utils.weak import WeakTensorKeyDictionary

from .matmul import suits_onednn

TILE = 4
_SPAN = TILE + 2  # the side of an input tile
_POINTS = _SPAN**2
_BAND_TILES = 256
_KEPT_FROM = 512 * 512 * 9  # weights, whose transform takes 35 ms and 38 MB
# Below these, the direct form gives the weights' gradient sooner.
_MIN_CHANNELS_FOR_GRADIENT, _MIN_PIXELS_FOR_GRADIENT = 128, 1024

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
_Mixer = Callable[[Tensor], Tensor]
_kept_mixers = WeakTensorKeyDictionary()
_Terms = tuple[Tensor, Tensor, Tensor]  # each term's row and weight, and each sum's first term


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


def _as_terms(rows: Tensor, weights: Tensor) -> _Terms:
    """From (sums, terms) tables, without the terms that have no weight or the row -1."""
    used = (weights != 0) & (rows >= 0)
    counts = used.sum(1)
    return rows[used].int(), weights[used], (counts.cumsum(0) - counts).int()


def _sums(terms: _Terms, table: Tensor) -> Tensor:
    """An embedding bag reads a tile's pixels where they lie, and skips a matrix's zeros."""
    rows, weights, starts = terms
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


@lru_cache(maxsize=48)  # a map's bands have three or four shapes; an entry is 1.4 MB at most
def _terms_to_points(matrix: Tensor, shape: torch.Size, padding: tuple[int, ...]) -> _Terms:
    side = math.isqrt(matrix.shape[1])
    pixels = F.pad(
        torch.arange(shape.numel(), dtype=torch.int32, device="cpu").view(shape), padding, value=-1
    )
    tiles = pixels.unfold(1, side, TILE).unfold(2, side, TILE).reshape(-1, 1, side * side)
    rows, weights = torch.broadcast_tensors(tiles, matrix)
    return _as_terms(rows.flatten(0, 1), weights.flatten(0, 1))


@lru_cache(maxsize=48)
def _terms_to_pixels(shape: torch.Size) -> _Terms:
    image, y, x = (
        axis.flatten()
        for axis in torch.meshgrid([torch.arange(n, device="cpu") for n in shape], indexing="ij")
    )
    tile = (image * tiles_along(shape[1]) + y // TILE) * tiles_along(shape[2]) + x // TILE
    rows = tile[:, None] * _POINTS + torch.arange(_POINTS, device="cpu")
    return _as_terms(rows, _OUTPUT[y % TILE * TILE + x % TILE])


def _points(matrix: Tensor, x: Tensor, images: slice, rows: slice) -> Tensor:
    """`matrix` times each tile of a band of an NHWC map: (tiles, 36, channels)."""
    _, height, width, channels = x.shape
    halo = (math.isqrt(matrix.shape[1]) - TILE) // 2
    top, bottom = rows.start - halo, tiles_along(rows.stop) * TILE + halo
    right = tiles_along(width) * TILE + halo - width
    padding = (halo, right, max(-top, 0), max(bottom - height, 0))
    band = x[images, max(top, 0) : bottom]
    terms = _terms_to_points(matrix, band.shape[:3], padding)
    return _sums(terms, band.flatten(0, 2)).view(-1, _POINTS, channels)


def _mixer(weight: Tensor, bias: Tensor | None) -> _Mixer:
    """The function that takes the points of input tiles to those of output tiles."""
    c_out, c_in = weight.shape[:2]
    kernel = (_KERNEL @ weight.reshape(-1, 9).T).view(_POINTS, c_out, c_in)
    biases = kernel.new_zeros(_POINTS, c_out)
    if bias is not None:
        biases[_SPAN + 1] = bias  # the point (1, 1) adds to every pixel of its tile
    if not suits_onednn(weight):
        return lambda x: torch.baddbmm(biases[:, None], x.transpose(0, 1), kernel.mT).transpose(
            0, 1
        )
    # Packed once for all bands, which `F.conv2d` cannot do. It is twice as fast as 36 products.
    settings = [0, 0], [1, 1], [1, 1], _POINTS  # padding, stride, dilation and groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        kernel.view(-1, c_in, 1, 1), *settings, [1, _POINTS * c_in, 1, _BAND_TILES]
    )

    def mix(points: Tensor) -> Tensor:
        row = points.view(1, 1, len(points), -1).permute(0, 3, 1, 2)  # a pixel for each tile
        return torch.ops.mkldnn._convolution_pointwise(
            row, packed, biases.flatten(), *settings, "none", [], ""
        ).permute(0, 2, 3, 1)

    return mix


def _kept_mixer(weight: Tensor, bias: Tensor | None) -> _Mixer:
    """`_mixer`, kept from one prediction to the next for as long as the weight's values stay.

    The values are compared, since a write through `.data` leaves a tensor's version unchanged.
    """
    slices = _kept_mixers.setdefault(weight if weight._base is None else weight._base, {})
    sources = [x.detach() for x in (weight, bias) if x is not None]
    key = weight.storage_offset(), weight.shape, len(sources)
    if key not in slices or not all(map(torch.equal, slices[key][0], sources)):
        slices[key] = [x.clone() for x in sources], _mixer(weight, bias)
    return slices[key][1]


def _convolve(x: Tensor, mix: _Mixer, c_out: int) -> Tensor:
    """NHWC in, NHWC out."""
    out = x.new_empty(*x.shape[:3], c_out)
    for images, rows in _bands(x):
        points, target = mix(_points(_INPUT, x, images, rows)), out[images, rows]
        pixels = _sums(_terms_to_pixels(target.shape[:3]), points.reshape(-1, c_out))
        target.copy_(pixels.view_as(target))
    return out


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    c_in, c_out = x.shape[-1], grad.shape[-1]
    narrow = min(c_in, c_out) < _MIN_CHANNELS_FOR_GRADIENT
    if narrow or x.shape[1] * x.shape[2] < _MIN_PIXELS_FOR_GRADIENT:
        x, grad = x.permute(0, 3, 1, 2), grad.permute(0, 3, 1, 2)
        return conv2d_weight(x, (c_out, c_in, 3, 3), grad, padding=1)
    total = x.new_zeros(_POINTS, c_out, c_in)
    for images, rows in _bands(x):
        points = _points(_INPUT, x, images, rows)
        grad_points = _points(_OUTPUT_GRADIENT, grad, images, rows)
        total.baddbmm_(grad_points.permute(1, 2, 0), points.transpose(0, 1))
    return (total.flatten(1).T @ _KERNEL).view(c_out, c_in, 3, 3)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = _convolve(x.detach().permute(0, 2, 3, 1), _mixer(weight, bias), len(weight))
        # Detached, so that autograd does not take it for a view and forbid an in-place ReLU.
        return out.permute(0, 3, 1, 2).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (saved.detach() for saved in ctx.saved_tensors)
        grad = grad.permute(0, 2, 3, 1).contiguous()
        grad_x = grad_weight = grad_bias = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                mirrored = weight.transpose(0, 1).flip(2, 3)
                grad_x = _convolve(grad, _mixer(mirrored, None), len(mirrored)).permute(0, 3, 1, 2)
            if ctx.needs_input_grad[1]:
                grad_weight = _weight_gradient(x.permute(0, 2, 3, 1), grad)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum((0, 1, 2))
        return grad_x, grad_weight, grad_bias


def winograd_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, with a channels-last result."""
    x = x.contiguous(memory_format=torch.channels_last)
    if torch.is_grad_enabled() or weight.numel() < _KEPT_FROM:
        return _Convolution.apply(x, weight, bias)
    out = _convolve(x.detach().permute(0, 2, 3, 1), _kept_mixer(weight, bias), len(weight))
    return out.permute(0, 3, 1, 2)
