"""From a segmentor's scores to a label map, never holding every class at full size.

150 classes on an 8000x4000 photo would be 19 GB. The arithmetic is mmseg's.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..results import label_dtype
from ..tiles.grid import Tiling

WHOLE_VALUES = 1 << 27  # scores up to this many (512 MB) are resized in one piece
STRIP_VALUES = 1 << 22
MAX_FADE = 64


def class_scores(model: nn.Module, packed: dict[str, Any], size: tuple[int, int]) -> Tensor:
    """Classes x h x w scores for what a test pipeline made of an image of `size`.

    They are the logits at the network's size. With test-time augmentation they are the views'
    mean probabilities: at `size`, or at the largest view's size where `size` would not fit.
    """
    head: Any = model.decode_head
    binary = head.out_channels == 1
    if not isinstance(packed["inputs"], list):
        logits = _logits(model, packed["inputs"], packed["data_samples"])
        return _against(logits.sigmoid(), head.threshold) if binary else logits

    if head.out_channels * size[0] * size[1] > WHOLE_VALUES:
        size = min(size, max(view.shape[1:] for view in packed["inputs"]))
    total = torch.zeros(head.out_channels, *size, device=next(model.parameters()).device)
    for view, sample in zip(packed["inputs"], packed["data_samples"], strict=True):
        logits = resized(_logits(model, view, sample), size, head.align_corners)
        total += logits.sigmoid() if binary else logits.softmax(dim=0)
    total /= len(packed["inputs"])
    return _against(total, head.threshold) if binary else total


def best_classes(scores: Tensor, size: tuple[int, int], align_corners: bool) -> np.ndarray:
    """The arg max of the scores after bilinear resizing to `size`."""
    classes, (height, width) = len(scores), size
    labels = np.empty(size, label_dtype(classes))
    if classes * height * width <= WHOLE_VALUES:
        labels[:] = _arg_max(resized(scores, size, align_corners))
        return labels

    source_rows = torch.arange(scores.shape[1], dtype=scores.dtype, device=scores.device)
    places = resized(source_rows.view(1, -1, 1), (height, 1), align_corners).view(-1)
    above = places.long()
    below = (above + 1).clamp(max=scores.shape[1] - 1)
    step = max(1, STRIP_VALUES // (classes * width))
    for top in range(0, height, step):
        rows = slice(top, top + step)
        weight = (places[rows] - above[rows]).view(1, -1, 1)
        strip = torch.lerp(scores[:, above[rows]], scores[:, below[rows]], weight)
        labels[rows] = _arg_max(resized(strip, (strip.shape[1], width), align_corners))
    return labels


def blended_classes(
    tile_scores: Callable[[slice, slice], Tensor],
    size: tuple[int, int],
    tiling: Tiling,
    classes: int,
) -> np.ndarray:
    """The arg max of the tiles' scores, cross-faded in a band along the middle of each overlap.

    Beyond that band a tile has too little context and is not used. Only the bands wait in memory
    for the next tile or row of tiles; every other pixel gets its label at once.
    """
    fade = min(tiling.overlap // 2, MAX_FADE)
    labels = np.empty(size, label_dtype(classes))
    from_above: dict[int, Tensor] = {}
    from_left = None
    for rows, used_rows in _used_parts(tiling.spans(size[0]), fade):
        for column, (columns, used_columns) in enumerate(_used_parts(tiling.spans(size[1]), fade)):
            scores = tile_scores(rows, columns)
            scores = scores[:, _inside(used_rows, rows), _inside(used_columns, columns)]
            if used_columns.start > 0:
                _fade_in(scores, from_left, dim=2)
            if used_columns.stop < size[1]:
                scores, from_left = scores[:, :, :-fade], scores[:, :, -fade:].clone()
            if used_rows.start > 0:
                _fade_in(scores, from_above.pop(column), dim=1)
            if used_rows.stop < size[0]:
                scores, from_above[column] = scores[:, :-fade], scores[:, -fade:].clone()
            top, left = used_rows.start, used_columns.start
            labels[top : top + scores.shape[1], left : left + scores.shape[2]] = _arg_max(scores)
            del scores  # before the next tile's are made
    return labels


def _used_parts(spans: list[slice], fade: int) -> list[tuple[slice, slice]]:
    """Each span, and its part from the start of the band before it to the end of the next."""
    bands = [(after.start + before.stop - fade) // 2 for before, after in pairwise(spans)]
    stops = [*(band + fade for band in bands), spans[-1].stop]
    return list(zip(spans, map(slice, [0, *bands], stops), strict=True))


def _inside(part: slice, span: slice) -> slice:
    return slice(part.start - span.start, part.stop - span.start)


def _fade_in(scores: Tensor, earlier: Any, dim: int) -> None:
    fade = earlier.shape[dim]
    weight = 1 - (torch.arange(fade, device=scores.device) + 0.5) / fade
    scores.narrow(dim, 0, fade).lerp_(earlier, weight.view(-1, 1) if dim == 1 else weight)


def _logits(model: Any, view: Tensor, sample: Any) -> Tensor:
    batch = model.data_preprocessor({"inputs": [view], "data_samples": [sample]}, False)
    meta = batch["data_samples"][0].metainfo
    logits = model.inference(batch["inputs"], [dict(meta)])[0]
    left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
    logits = logits[:, top : logits.shape[1] - bottom, left : logits.shape[2] - right]
    if meta.get("flip"):
        logits = logits.flip(2 if meta["flip_direction"] == "horizontal" else 1)
    return logits


def _against(probability: Tensor, threshold: float) -> Tensor:
    """A one-channel head as two classes, of which the second wins above the threshold."""
    return torch.cat([torch.full_like(probability, threshold), probability])


def resized(scores: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    if scores.shape[1:] == size:
        return scores
    batch = functional.interpolate(scores[None], size, mode="bilinear", align_corners=align_corners)
    return batch[0]


def _arg_max(scores: Tensor) -> np.ndarray:
    return scores.max(dim=0).indices.cpu().numpy()  # on the CPU, several times argmax's speed
