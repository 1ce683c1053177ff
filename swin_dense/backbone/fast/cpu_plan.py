"""For the CPU: padding, shift and partition worked out once per size, as indices."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from ..reference import partition, relative_index, round_up, shift_mask

CACHED_PLANS = 64  # eight input sizes, at two plans for each of four stages
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Tile:
    """Whole windows that are computed together: first those without a mask, then those with one.

    A window has window ** 2 slots, each holding a token of the map or padding.
    """

    rows: Tensor | None  # each token's row in the flattened batch; None: all rows, in order
    unmasked: int  # number of windows that need no mask
    mask_kinds: Tensor  # for each other window, its index into Plan.masks
    # These three are None where the tokens fill the slots in order.
    sources: Tensor | None  # slot -> token (any, for padding)
    slots: Tensor | None  # token -> slot
    padding: Tensor | None  # the slots without a token

    def take(self, tokens: Tensor) -> Tensor:
        return tokens if self.rows is None else tokens.index_select(0, self.rows)

    def put(self, tokens: Tensor, values: Tensor) -> None:
        if self.rows is None:
            tokens.copy_(values)
        else:
            tokens.index_copy_(0, self.rows, values)


@dataclass(frozen=True)
class Plan:
    tiles: tuple[Tile, ...]
    relative_index: Tensor  # (slots, slots)
    masks: Tensor  # (3, 1, slots, slots): right edge, bottom edge, corner


@lru_cache(maxsize=CACHED_PLANS)
def window_plan(shape: tuple[int, int, int], window: int, shift: int, tile_tokens: int) -> Plan:
    """Cuts a (B, H, W) batch into tiles of about `tile_tokens` tokens."""
    # Tensors made in inference mode could not be saved for a later backward pass.
    with torch.inference_mode(False):
        rows, kinds = _windows(shape, window, shift)
        count = min(-(-rows.numel() // tile_tokens), len(rows))
        if count == 1:
            tiles = [_whole_batch(rows, kinds)]
        else:
            parts = zip(rows.tensor_split(count), kinds.tensor_split(count), strict=True)
            tiles = [_tile(*part) for part in parts]
        masks = shift_mask(2 * window, 2 * window, window, shift, _CPU)[1:, None]
        return Plan(tuple(tiles), relative_index(window, _CPU), masks)


def _windows(shape: tuple[int, int, int], window: int, shift: int) -> tuple[Tensor, Tensor]:
    """Each window's rows (-1 for padding) and kind of mask (-1 for none), the plainest first."""
    batch, height, width = shape
    bottom, right = round_up(height, window), round_up(width, window)
    rows = torch.arange(batch * height * width, device=_CPU).view(shape)
    rows = F.pad(rows, (0, right - width, 0, bottom - height), value=-1)
    rows = partition(rows.roll((-shift, -shift), (1, 2))[..., None], window).flatten(0, 1)[..., 0]

    kinds = torch.full((batch, bottom // window, right // window), -1, device=_CPU)
    if shift:
        kinds[:, :, -1] += 1
        kinds[:, -1, :] += 2
    kinds = kinds.flatten()
    order = (2 * (kinds >= 0) + (rows.amin(1) < 0)).argsort(stable=True)
    return rows.index_select(0, order), kinds[order]


def _tile(rows: Tensor, kinds: Tensor) -> Tile:
    rows, mask_kinds = rows.flatten(), kinds[kinds >= 0]
    sources = slots = padding = None
    if rows.min() < 0:
        real = rows >= 0
        sources = (real.cumsum(0) - 1).clamp_min(0)
        slots, padding = real.nonzero()[:, 0], (~real).nonzero()[:, 0]
        rows = rows[real]
    unmasked = len(kinds) - len(mask_kinds)
    return Tile(rows, unmasked, mask_kinds, sources, slots, padding)


def _whole_batch(rows: Tensor, kinds: Tensor) -> Tile:
    """The tokens stay in the map's order, and only attention gathers them."""
    rows, mask_kinds = rows.flatten(), kinds[kinds >= 0]
    padding = (rows < 0).nonzero()[:, 0]
    slots = rows.new_empty(len(rows) - len(padding) + 1)  # the spare entry takes the padding's -1
    slots[rows] = torch.arange(len(rows), device=_CPU)
    unmasked = len(kinds) - len(mask_kinds)
    return Tile(None, unmasked, mask_kinds, rows.clamp_min(0), slots[:-1], padding)
