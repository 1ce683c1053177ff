"""COCO's run-length masks: to and from text, arrays, polygons and bounding-box patches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

Rle = dict[str, Any]  # {"size": [height, width], "counts": text}


def to_rle(mask: Mapping[str, Any] | Sequence[Sequence[float]], height: int, width: int) -> Rle:
    """Any COCO `segmentation` as compressed RLE. Polygons that enclose nothing are skipped."""
    if isinstance(mask, Mapping):
        if isinstance(mask["counts"], list):
            return _from_runs(mask["counts"], *mask["size"])
        return _as_text(mask)
    polygons = [list(points) for points in mask if len(points) >= 6 and len(points) % 2 == 0]
    if not polygons:
        return _from_runs([height * width], height, width)
    return _as_text(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))


def encode(mask: np.ndarray) -> Rle:
    return _as_text(coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8)))


def encode_each(values: np.ndarray) -> dict[int, Rle]:
    """The mask of each value in an HxW array, in one pass over it."""
    flat = values.ravel(order="F")
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    spans = np.stack([starts, np.append(starts[1:], flat.size)], axis=1)
    order = np.argsort(flat[starts], kind="stable")
    found, firsts = np.unique(flat[starts][order], return_index=True)
    masks = {}
    for value, own in zip(found, np.split(spans[order], firsts[1:]), strict=True):
        runs = np.diff(own.ravel(), prepend=0, append=flat.size).tolist()
        masks[int(value)] = _from_runs(runs if runs[-1] else runs[:-1], *values.shape)
    return masks


def decode(rle: Mapping[str, Any]) -> np.ndarray:
    """HxW booleans."""
    runs = run_lengths(rle["counts"])
    height, width = rle["size"]
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def area(rle: Rle) -> float:
    return float(coco_mask.area(rle))


def bounds(rle: Rle) -> list[float]:
    """x, y, width, height."""
    return coco_mask.toBbox(rle).tolist()


def validated(size: Sequence[float], counts: Any) -> Rle:
    """A user's RLE, compressed. Raises ValueError for runs on which pycocotools would crash."""
    if len(size) != 2 or min(size) < 1:
        raise ValueError("the RLE's size is not [height, width]")
    height, width = map(int, size)
    if isinstance(counts, str) and counts.startswith("b'") and counts.endswith("'"):
        counts = counts[2:-1].replace("\\\\", "\\")  # str() of the bytes that pycocotools returns
    runs = run_lengths(counts) if isinstance(counts, str) else np.array(counts, np.float64)
    if runs.ndim != 1 or runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"the RLE's counts do not add up to {height}x{width} pixels")
    if isinstance(counts, str):
        return {"size": [height, width], "counts": counts}
    return _from_runs(runs.astype(np.int64).tolist(), height, width)


@dataclass(frozen=True)
class Patch:
    """A mask cropped to its bounding box, so that no image-sized array is needed."""

    x: int
    y: int
    pixels: np.ndarray  # bool, rows x columns

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.pixels.shape[1], self.y + self.pixels.shape[0]

    def within(self, x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
        """The mask as seen through a window of the image."""
        seen = np.zeros((y1 - y0, x1 - x0), bool)
        left, top, right, bottom = self.box
        left, top, right, bottom = max(left, x0), max(top, y0), min(right, x1), min(bottom, y1)
        if left < right and top < bottom:
            seen[top - y0 : bottom - y0, left - x0 : right - x0] = self.pixels[
                top - self.y : bottom - self.y, left - self.x : right - self.x
            ]
        return seen

    @classmethod
    def from_rle(cls, rle: Mapping[str, Any]) -> "Patch":
        height = rle["size"][0]
        edges = np.cumsum(run_lengths(rle["counts"]))  # in column-major order
        stops = edges[1::2]
        starts = edges[::2][: len(stops)]
        starts, stops = starts[stops > starts], stops[stops > starts]
        if len(starts) == 0:
            return cls(0, 0, np.zeros((0, 0), bool))
        columns, rows = np.divmod(starts, height)
        bottom = int((rows + stops - starts).max())
        # A run that goes on into the next column touches both the bottom and the top.
        top, bottom = (int(rows.min()), bottom) if bottom <= height else (0, height)
        left, right = int(columns[0]), int(stops[-1] - 1) // height + 1
        inner_starts = (columns - left) * (bottom - top) + rows - top
        inner_edges = np.stack([inner_starts, inner_starts + stops - starts], axis=1).ravel()
        lengths = np.diff(inner_edges, prepend=0, append=(right - left) * (bottom - top))
        pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        return cls(left, top, pixels.reshape(right - left, bottom - top).T)

    def to_rle(self, height: int, width: int) -> Rle:
        """The compressed RLE of the mask in an image of this size, with `counts` as text."""
        padded = np.pad(self.pixels.T, ((0, 0), (1, 1)))
        columns, rows = np.nonzero(padded[:, 1:] != padded[:, :-1])
        edges, times = np.unique((columns + self.x) * height + rows + self.y, return_counts=True)
        # Where one column's run ends and the next one's starts, there is no edge.
        edges = edges[(times == 1) & (edges < height * width)]
        return _from_runs(np.diff(edges, prepend=0, append=height * width).tolist(), height, width)


def run_lengths(counts: str | bytes | list[int]) -> np.ndarray:
    """The runs down the columns, zeros first, from any form of `counts`.

    COCO's text holds signed numbers, five bits a character, lowest first, offset by 48.
    Bit 5 marks a character that is not its number's last. From the fourth on, a number is the
    difference from the run before last.
    """
    if not isinstance(counts, str | bytes) or not counts:
        return np.array(list(counts), np.int64)
    text = counts.encode() if isinstance(counts, str) else counts
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if codes.min() < 0 or codes.max() > 63 or codes[-1] > 31:
        raise ValueError("the RLE's counts are not in COCO's encoding")
    lasts = np.flatnonzero(codes & 32 == 0)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    widths = lasts - firsts + 1
    places = np.arange(len(codes)) - np.repeat(firsts, widths)
    numbers = np.add.reduceat((codes & 31) << (5 * places), firsts)
    numbers -= (codes[lasts] >> 4 & 1) << (5 * widths)
    numbers[1::2] = np.cumsum(numbers[1::2])
    numbers[2::2] = np.cumsum(numbers[2::2])
    return numbers


def _from_runs(runs: list[int], height: int, width: int) -> Rle:
    return _as_text(coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width))


def _as_text(rle: Mapping[str, Any]) -> Rle:
    counts = rle["counts"]
    text = counts.decode() if isinstance(counts, bytes) else counts
    return {"size": [int(side) for side in rle["size"]], "counts": text}
