"""Reshaping trained tensors for another window, image size or number of channels."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .architecture import window_of
from .layouts import TABLE


def adapt(key: str, tensor: Tensor, shape: torch.Size) -> tuple[Tensor, str] | None:
    """`tensor` in `shape` with a note on what changed, or None if it cannot be adapted."""
    if tensor.ndim != len(shape) or not tensor.numel():
        return None
    tensor = tensor.float()
    if key.endswith(TABLE) and tensor.shape[1] == shape[1] and _is_table(tensor):
        resized = resize_table(tensor, math.isqrt(shape[0]))
        return resized, f"resized from window {window_of(tensor)} to {window_of(resized)}"
    if key == "absolute_pos_embed" and tensor.shape[:2] == shape[:2]:
        note = "resized from {}x{} to {}x{}".format(*tensor.shape[2:], *shape[2:])
        return F.interpolate(tensor, size=shape[2:], mode="bicubic"), note
    if key == "patch_embed.proj.weight" and (len(tensor), *tensor.shape[2:]) == (
        shape[0],
        *shape[2:],
    ):
        return adapt_stem(tensor, shape[1]), f"spread from {tensor.shape[1]} to {shape[1]} channels"
    return None


def resize_table(table: Tensor, side: int) -> Tensor:
    """Bicubic, as in the official fine-tuning code: ((2M-1)^2, heads) -> (side^2, heads)."""
    grid = table.T.unflatten(1, (math.isqrt(len(table)), -1))
    return F.interpolate(grid[None], size=(side, side), mode="bicubic")[0].flatten(1).T.contiguous()


def adapt_stem(weight: Tensor, channels: int) -> Tensor:
    """Filters for `channels` channels whose response to a grey image is unchanged.

    The first channels keep their own filters. Added ones get the mean filter, and the filters of
    dropped ones are shared among the rest.
    """
    trained = weight.shape[1]
    if channels < trained:
        return weight[:, :channels] + weight[:, channels:].sum(1, keepdim=True) / channels
    added = weight.mean(1, keepdim=True).expand(-1, channels - trained, -1, -1)
    return torch.cat([weight, added], dim=1) * (trained / channels)


def embedding_as_grid(embedding: Tensor, shape: torch.Size) -> Tensor:
    """(1, H*W, C) -> (1, C, H, W): the model's grid if it has as many cells, or else a square."""
    if embedding.ndim != 3:
        return embedding
    cells = embedding.shape[1]
    for height, width in (shape[2:], (math.isqrt(cells),) * 2):
        if height * width == cells:
            return embedding.transpose(1, 2).unflatten(2, (height, width))
    return embedding


def _is_table(tensor: Tensor) -> bool:
    return (2 * window_of(tensor) - 1) ** 2 == len(tensor)
