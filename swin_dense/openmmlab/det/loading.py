"""Faster forms of mmdet's loading steps, whose output is the same, pixel for pixel.

Upstream flips, resizes, crops, pads and pickles an image-sized array for each object, and copies it
twice more at each of those steps. The engine puts these steps in place of upstream's.

`AlignedResize` alone differs from upstream, so only a config that names it gets it.
"""

from functools import cached_property, wraps
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmdet.datasets import transforms
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import TRANSFORMS

from ...images import rle

_PADDING = -1


def _unless_drawn(method: Any) -> Any:
    """Once `masks` has been read, it may have been edited, so upstream's method takes over."""

    @wraps(method)
    def choose(self: "LazyMasks", *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if "masks" in vars(self) else method(self, *args, **kwargs)
        if result is NotImplemented:
            return getattr(BitmapMasks, method.__name__)(self, *args, **kwargs)
        return result

    return choose


class LazyMasks(BitmapMasks):
    """`BitmapMasks` that keep each object's bounding-box patch, and draw the bitmaps on first use.

    Flips, crops, padding and nearest-neighbour resizing only choose rows and columns. So they act
    on two arrays, which give the source row of each row and the source column of each column.
    """

    _patches: list[rle.Patch]
    _rows: np.ndarray
    _columns: np.ndarray

    @classmethod
    def of(cls, patches: list[rle.Patch], rows: np.ndarray, columns: np.ndarray) -> "LazyMasks":
        masks = cls.__new__(cls)
        masks._patches, masks._rows, masks._columns = patches, rows, columns
        masks.height, masks.width = len(rows), len(columns)
        return masks

    @cached_property
    def masks(self) -> np.ndarray:
        masks = np.zeros((len(self._patches), self.height, self.width), np.uint8)
        for mask, patch in zip(masks, self._resampled_patches(), strict=True):
            left, top, right, bottom = patch.box
            mask[top:bottom, left:right] = patch.pixels
        return masks

    def _resampled_patches(self) -> list[rle.Patch]:
        patches = []
        for patch in self._patches:
            left, top, right, bottom = patch.box
            x, pixels = _take_lines(patch.pixels, self._columns, left, right, axis=1)
            y, pixels = _take_lines(pixels, self._rows, top, bottom, axis=0)
            patches.append(rle.Patch(x, y, pixels))
        return patches

    def __reduce__(self) -> tuple:
        """A loader worker resamples the patches, so that the main process only pastes them."""
        if "masks" in vars(self):
            return BitmapMasks, (self.masks, self.height, self.width)
        return self.of, (self._resampled_patches(), np.arange(self.height), np.arange(self.width))

    @_unless_drawn
    def __len__(self) -> int:
        return len(self._patches)

    @_unless_drawn
    def __getitem__(self, index: Any) -> BitmapMasks:
        chosen = np.arange(len(self))[index].reshape(-1)
        return self.of([self._patches[i] for i in chosen], self._rows, self._columns)

    @_unless_drawn
    def flip(self, flip_direction: str = "horizontal") -> BitmapMasks:
        down, across = dict(horizontal=(1, -1), vertical=(-1, 1), diagonal=(-1, -1))[flip_direction]
        return self.of(self._patches, self._rows[::down], self._columns[::across])

    @_unless_drawn
    def resize(self, out_shape: tuple[int, int], interpolation: str = "nearest") -> BitmapMasks:
        if interpolation != "nearest":
            return NotImplemented
        return self.of(self._patches, *map(_resize_lines, (self._rows, self._columns), out_shape))

    def rescale(self, scale: Any, interpolation: str = "nearest") -> BitmapMasks:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1], interpolation)

    @_unless_drawn
    def crop(self, bbox: np.ndarray) -> BitmapMasks:
        left, top, right, bottom = bbox.clip(0, [self.width, self.height] * 2)
        if left >= right or top >= bottom:
            return NotImplemented
        return self.of(self._patches, self._rows[top:bottom], self._columns[left:right])

    @_unless_drawn
    def pad(self, out_shape: tuple[int, int], pad_val: int = 0) -> BitmapMasks:
        if pad_val or out_shape[0] < self.height or out_shape[1] < self.width:
            return NotImplemented
        rows, columns = (
            np.append(lines, np.full(length - len(lines), _PADDING))
            for lines, length in zip((self._rows, self._columns), out_shape, strict=True)
        )
        return self.of(self._patches, rows, columns)

    @classmethod
    def cat(cls, masks: list[BitmapMasks]) -> BitmapMasks:
        return BitmapMasks.cat(masks)


def _resize_lines(lines: np.ndarray, length: int) -> np.ndarray:
    """OpenCV chooses them, so that they are the lines that it would take from a bitmap."""
    row = lines.astype(np.float32)[None]
    return cv2.resize(row, (int(length), 1), interpolation=cv2.INTER_NEAREST)[0].astype(np.int64)


def _take_lines(
    pixels: np.ndarray, lines: np.ndarray, start: int, stop: int, axis: int
) -> tuple[int, np.ndarray]:
    """Where a patch that covers the source lines `start:stop` now begins, and its pixels there."""
    places = np.flatnonzero((lines >= start) & (lines < stop))  # always one unbroken run
    wanted = lines[places] - start
    if not np.array_equal(wanted, np.arange(stop - start)):
        pixels = pixels.take(wanted, axis)
    return int(places[0]) if len(places) else 0, pixels


class LoadAnnotations(transforms.LoadAnnotations):
    def _load_masks(self, results: dict[str, Any]) -> None:
        if self.poly2mask:
            height, width = results["ori_shape"]
            rles = [rle.to_rle(mask, height, width) for mask in self._process_masks(results)]
            if all(each["size"] == [height, width] for each in rles):
                patches = [rle.Patch.from_rle(each) for each in rles]
                results["gt_masks"] = LazyMasks.of(patches, np.arange(height), np.arange(width))
                return
        super()._load_masks(results)


@TRANSFORMS.register_module()
class AlignedResize(transforms.Resize):
    """A Resize whose masks stay on their objects.

    Upstream samples the image at the centre of each new pixel and the masks at its corner. That
    moves every mask half a pixel right and down, and a mask head learns the shift.
    """

    def _resize_masks(self, results: dict[str, Any]) -> None:
        if not isinstance(masks := results.get("gt_masks"), BitmapMasks):
            return super()._resize_masks(results)
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip((masks.height, masks.width), results["img_shape"], strict=True)
        )
        if isinstance(masks, LazyMasks) and "masks" not in vars(masks):
            results["gt_masks"] = masks.of(
                masks._patches, masks._rows[rows], masks._columns[columns]
            )
        else:
            pixels = masks.masks.take(rows, axis=1).take(columns, axis=2)
            results["gt_masks"] = BitmapMasks(pixels, len(rows), len(columns))


def _is_photo(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2:] == (3,)


class RandomFlip(transforms.RandomFlip):
    """Upstream leaves a reversed view, which the next step copies one byte at a time."""

    def _flip(self, results: dict[str, Any]) -> None:
        image = results["img"]
        super()._flip(results)
        if results["flip_direction"] == "horizontal" and _is_photo(image):
            results["img"] = cv2.flip(image, 1)


class PackDetInputs(transforms.PackDetInputs):
    """OpenCV separates the channels several times faster than torch's transposed copy."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if "img" not in results or not _is_photo(image := results["img"]):
            return super().transform(results)
        planes = np.empty((3, *image.shape[:2]), np.uint8)
        cv2.split(image, list(planes))
        packed = super().transform({key: results[key] for key in results if key != "img"})
        return dict(inputs=torch.from_numpy(planes), **packed)


FASTER_STEPS = {step.__name__: step for step in (LoadAnnotations, RandomFlip, PackDetInputs)}
