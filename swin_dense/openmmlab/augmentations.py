"""The pipeline steps behind `--augment`, for images of any depth and number of channels.

Upstream's own fall short of that. mmdet's Mosaic leaves masks and stuff maps behind, its CopyPaste
needs images of one size and drops objects without an outline, its Rotate loosens every box, and
mmseg's RandomRotFlip always mirrors. The steps here keep no state, so a resumed run repeats them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.registry import TRANSFORMS

from ..errors import ConfigError

Results = dict[str, Any]

_IGNORED = 255
_LEAST_VISIBLE = 0.2  # An object of which less remains is marked as ignored.
_NO_MASK = np.zeros((0, 0), bool)


@dataclass(frozen=True)
class _Object:
    """`mask` covers only the object's surroundings, from (x, y) on. It is empty for a plain box."""

    box: np.ndarray  # xyxy
    label: int
    ignored: bool
    x: int
    y: int
    mask: np.ndarray

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.mask.shape
        return np.s_[self.y : self.y + height, self.x : self.x + width]

    def moved(self, right: int, down: int) -> "_Object":
        box = self.box + np.tile([right, down], 2)
        return replace(self, box=box, x=self.x + right, y=self.y + down)

    def with_mask(self, x: int, y: int, mask: np.ndarray) -> "_Object | None":
        """The object with this mask and the box around it, or None if the mask is empty."""
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8)) if mask.size else [0] * 4
        if not width:
            return None
        x, y, mask = x + left, y + top, mask[top : top + height, left : left + width]
        return replace(self, box=np.array([x, y, x + width, y + height]), x=x, y=y, mask=mask)

    def cut_to(self, left: int, top: int, right: int, bottom: int) -> "_Object | None":
        """What is seen of the object through a window, in the window's coordinates."""
        box = self.box.clip([left, top] * 2, [right, bottom] * 2)
        if self.mask.size:
            x, y = max(left, self.x), max(top, self.y)
            columns = slice(x - self.x, max(0, right - self.x))
            seen = self.mask[y - self.y : max(0, bottom - self.y), columns]
            part = self._reduced_to(x, y, seen, box)
        else:
            part = replace(self, box=box)._if_visible(_area(box) / max(_area(self.box), 1e-6))
        return part and part.moved(-left, -top)

    def behind(self, covered: np.ndarray) -> "_Object | None":
        """What is seen of the object once these pixels of its image are painted over."""
        if self.mask.size:
            return self._reduced_to(self.x, self.y, self.mask & ~covered[self.window], self.box)
        left, top, right, bottom = self.box.round().astype(int).clip(min=0)
        under = covered[top:bottom, left:right]
        return self._if_visible(1 - under.mean() if under.size else 1)

    def _reduced_to(self, x: int, y: int, seen: np.ndarray, box: np.ndarray) -> "_Object | None":
        share = np.count_nonzero(seen) / np.count_nonzero(self.mask)
        if share == 1:  # the labelled box stays, though it may be looser than the mask
            return replace(self, box=box, x=x, y=y, mask=seen)
        part = self.with_mask(x, y, seen)
        return part and part._if_visible(share)

    def _if_visible(self, share: float) -> "_Object | None":
        return replace(self, ignored=self.ignored or share < _LEAST_VISIBLE) if share else None


@dataclass
class _Sample:
    """An image with its labels, in one form for all tasks."""

    image: np.ndarray  # height x width x channels
    maps: dict[str, np.ndarray]  # label maps and stuff maps, under their keys in the results
    objects: list[_Object]

    @classmethod
    def of(cls, results: Results) -> "_Sample":
        image = np.atleast_3d(results["img"])
        keys = {*results.get("seg_fields", ()), "gt_seg_map"}
        maps = {key: results[key] for key in keys if results.get(key) is not None}
        if any(labels.shape != image.shape[:2] for labels in maps.values()):
            raise ConfigError(
                "The training pipeline gives label maps another size than their images, so they "
                "cannot be augmented together. Remove the step that rescales them."
            )
        if (boxes := results.get("gt_bboxes")) is None:
            return cls(image, maps, [])
        boxes = np.asarray(getattr(boxes, "tensor", boxes))
        ignored = results.get("gt_ignore_flags", np.zeros(len(boxes), bool))
        masks = results.get("gt_masks")
        outlines = [(0, 0, _NO_MASK)] * len(boxes) if masks is None else _cropped_masks(masks)
        rows = zip(boxes, results["gt_bboxes_labels"], ignored, outlines, strict=True)
        objects = [_Object(box, label, flag, *outline) for box, label, flag, outline in rows]
        return cls(image, maps, objects)

    def store(self, results: Results) -> Results:
        height, width = shape = self.image.shape[:2]
        results.update(self.maps, img=np.ascontiguousarray(self.image), img_shape=shape)
        results.pop("homography_matrix", None)  # it no longer leads back to the original
        if (old := results.get("gt_bboxes")) is None:
            return results
        boxes = np.array([each.box for each in self.objects], np.float32).reshape(-1, 4)
        results.update(
            gt_bboxes=boxes if isinstance(old, np.ndarray) else type(old)(boxes),
            gt_bboxes_labels=np.array([each.label for each in self.objects], np.int64),
            gt_ignore_flags=np.array([each.ignored for each in self.objects], bool),
        )
        if results.get("gt_masks") is not None:
            from ..images.rle import Patch  # on use: registering needs only mmengine
            from .det.loading import LazyMasks

            patches = [Patch(each.x, each.y, each.mask) for each in self.objects]
            results["gt_masks"] = LazyMasks.of(patches, np.arange(height), np.arange(width))
        return results

    def blank(self) -> "_Sample":
        """A sample of this size in the image's mean colour, whose pixels are all ignored."""
        image = np.full(self.image.shape, _mean_colour(self.image), self.image.dtype)
        return _Sample(image, {k: np.full_like(v, _IGNORED) for k, v in self.maps.items()}, [])


def _cropped_masks(masks: Any) -> list[tuple[int, int, np.ndarray]]:
    """Each mask's corner and pixels. Masks that are not drawn yet stay so."""
    from .det.loading import LazyMasks

    if isinstance(masks, LazyMasks) and "masks" not in vars(masks):
        parts = [(each.x, each.y, each.pixels) for each in masks._resampled_patches()]
    else:
        bitmaps = masks.to_ndarray().astype(np.uint8, copy=False)
        bounds = zip(bitmaps, map(cv2.boundingRect, bitmaps), strict=True)
        parts = [(x, y, each[y : y + h, x : x + w] > 0) for each, (x, y, w, h) in bounds]
    return [part if part[2].any() else (0, 0, _NO_MASK) for part in parts]


def _area(box: np.ndarray) -> float:
    return float(np.prod(box[2:] - box[:2]))


def _mean_colour(image: np.ndarray) -> np.ndarray:
    return image[::8, ::8].mean(axis=(0, 1))


@TRANSFORMS.register_module()
class RandomQuarterTurn:
    """Turns the sample by 0, 90, 180 or 270 degrees. It never mirrors."""

    def __call__(self, results: Results) -> Results:
        sample = _Sample.of(results)
        for _ in range(np.random.randint(4)):
            sample = _Sample(
                np.rot90(sample.image),
                {key: np.ascontiguousarray(np.rot90(each)) for key, each in sample.maps.items()},
                [self._turned(each, sample.image.shape[1]) for each in sample.objects],
            )
        return sample.store(results)

    @staticmethod
    def _turned(thing: _Object, width: int) -> _Object:
        left, top, right, bottom = thing.box
        box, y = np.array([top, width - right, bottom, width - left]), width - thing.window[1].stop
        return replace(thing, box=box, x=thing.y, y=y, mask=np.rot90(thing.mask))


@TRANSFORMS.register_module()
@dataclass
class RandomTilt:
    """Rotates the sample about its centre, by up to `degrees` either way.

    A box is fitted to its rotated mask. Without a mask, it is fitted to the rotated ellipse that
    filled it: around the rotated corners, a square box would gain 64% of area at 20 degrees.
    """

    degrees: float = 20.0
    prob: float = 0.5

    def __call__(self, results: Results) -> Results:
        if np.random.random() >= self.prob:
            return results
        sample = _Sample.of(results)
        height, width, channels = sample.image.shape
        angle = np.random.uniform(-self.degrees, self.degrees)
        # OpenCV counts from the centre of the first pixel, and boxes from its corner.
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1)

        def warp(pixels: np.ndarray, flags: int, fill: list[float]) -> np.ndarray:
            pixels = np.ascontiguousarray(pixels)
            return cv2.warpAffine(pixels, matrix, (width, height), flags=flags, borderValue=fill)

        colour = _mean_colour(sample.image).tolist()
        bands = [slice(start, start + 4) for start in range(0, channels, 4)]  # OpenCV's limit
        image = np.dstack([warp(sample.image[..., b], cv2.INTER_LINEAR, colour[b]) for b in bands])
        maps = {key: warp(each, cv2.INTER_NEAREST, [_IGNORED]) for key, each in sample.maps.items()}
        rotated = filter(None, (self._rotated(each, matrix) for each in sample.objects))
        objects = filter(None, (each.cut_to(0, 0, width, height) for each in rotated))
        return _Sample(image, maps, list(objects)).store(results)

    @staticmethod
    def _rotated(thing: _Object, matrix: np.ndarray) -> _Object | None:
        turn, shift = matrix[:, :2], matrix[:, 2]
        if not thing.mask.size:
            centre = turn @ ((thing.box[:2] + thing.box[2:]) / 2 - 0.5) + shift + 0.5
            half = np.linalg.norm(turn * (thing.box[2:] - thing.box[:2]) / 2, axis=1)
            return replace(thing, box=np.concatenate([centre - half, centre + half]))
        corner, sides = np.array([thing.x, thing.y]), np.array(thing.mask.shape[::-1])
        size = np.ceil(np.abs(turn) @ sides).astype(int) + 2
        start = np.floor(turn @ (corner + (sides - 1) / 2) + shift - (size - 1) / 2).astype(int)
        local = np.column_stack([turn, turn @ corner + shift - start])
        pixels = np.ascontiguousarray(thing.mask, np.uint8)
        mask = cv2.warpAffine(pixels, local, size.tolist(), flags=cv2.INTER_NEAREST)
        return thing.with_mask(int(start[0]), int(start[1]), mask > 0)


@TRANSFORMS.register_module()
@dataclass
class RandomColour:
    """torchvision's ColorJitter for 8-bit colour. Other images vary in brightness and contrast.

    Their range is unknown, so each band changes in proportion to its own spread.
    """

    strength: float = 0.3
    hue: float = 0.04

    def __call__(self, results: Results) -> Results:
        image = np.atleast_3d(results["img"])
        if image.dtype == np.uint8 and image.shape[2] == 3:
            from torchvision.transforms import v2

            rgb = torch.from_numpy(np.ascontiguousarray(image.transpose(2, 0, 1)[::-1]))
            rgb = v2.ColorJitter(*[self.strength] * 3, self.hue)(rgb)
            results["img"] = rgb.flip(0).permute(1, 2, 0).contiguous().numpy()
            return results
        contrast, brightness = np.random.uniform(-self.strength, self.strength, 2).tolist()
        values = image.astype(np.float32)
        mean, spread = (each(values[::2, ::2], axis=(0, 1)) for each in (np.mean, np.std))
        values += contrast * (values - mean) + brightness * spread
        is_8_bit = image.dtype == np.uint8
        results["img"] = values.round().clip(0, 255).astype(np.uint8) if is_8_bit else values
        return results


@dataclass
class _Mixing:
    """A step of upstream's MultiImageMixDataset, which loads the other samples that it asks for."""

    prob: float = 0.5
    others = 1

    def get_indexes(self, dataset: Any) -> list[int]:
        count = self.others if np.random.random() < self.prob else 0
        return np.random.randint(len(dataset), size=count).tolist()

    get_indices = get_indexes  # mmseg's spelling

    def __call__(self, results: Results) -> Results:
        if not (others := results.pop("mix_results")):
            return results
        return self.mix(*map(_Sample.of, (results, *others))).store(results)

    def mix(self, own: _Sample, *others: _Sample) -> _Sample:
        raise NotImplementedError


@TRANSFORMS.register_module()
class RandomFourCorners(_Mixing):
    """A mosaic: each corner of the image shows a random window of one of four samples.

    Nothing is resized, so objects keep the sizes that the anchors were fitted to.
    """

    others = 3

    def mix(self, own: _Sample, *others: _Sample) -> _Sample:
        mosaic, size = own.blank(), np.array(own.image.shape[:2])
        row, column = (size * np.random.uniform(0.3, 0.7, 2)).astype(int).tolist()
        rows, columns = ((0, row), (row, size[0])), ((0, column), (column, size[1]))
        corners = [(*down, *across) for down in rows for across in columns]
        for sample, (top, bottom, left, right) in zip((own, *others), corners, strict=True):
            whole = np.array(sample.image.shape[:2])
            height, width = sides = np.minimum(whole, (bottom - top, right - left))
            y, x = np.random.randint(whole - sides + 1).tolist()
            source = np.s_[y : y + height, x : x + width]
            target = np.s_[top : top + height, left : left + width]
            mosaic.image[target] = sample.image[source]
            for key in mosaic.maps.keys() & sample.maps:
                mosaic.maps[key][target] = sample.maps[key][source]
            parts = (each.cut_to(x, y, x + width, y + height) for each in sample.objects)
            mosaic.objects += [part.moved(left, top) for part in parts if part]
        return mosaic


@TRANSFORMS.register_module()
@dataclass
class RandomPaste(_Mixing):
    """Copy-paste: half of another sample's outlined objects, where they lay in it.

    With `regions`, it takes half of a label map's classes, but never the one that covers the most.
    """

    regions: bool = False

    def mix(self, own: _Sample, *others: _Sample) -> _Sample:
        (donor,) = others
        height, width = np.minimum(own.image.shape[:2], donor.image.shape[:2]).tolist()
        shared, covered = np.s_[:height, :width], np.zeros(own.image.shape[:2], bool)
        parts = (each.cut_to(0, 0, width, height) for each in donor.objects if each.mask.size)
        pasted = _random_half([part for part in parts if part and not part.ignored])
        for each in pasted:
            covered[each.window] |= each.mask
        if self.regions:
            labels = donor.maps["gt_seg_map"][shared]
            classes, counts = np.unique(labels[labels != _IGNORED], return_counts=True)
            covered[shared] = np.isin(labels, _random_half([*classes[counts.argsort()[:-1]]]))

        def paste(target: np.ndarray, source: np.ndarray) -> np.ndarray:
            target = target.copy()
            target[covered] = source[shared][covered[shared]]
            return target

        maps = {key: paste(labels, donor.maps[key]) for key, labels in own.maps.items()}
        remaining = filter(None, (each.behind(covered) for each in own.objects))
        return _Sample(paste(own.image, donor.image), maps, [*remaining, *pasted])


def _random_half(items: list) -> list:
    chosen = np.random.permutation(len(items))[: math.ceil(len(items) / 2)]
    return [items[index] for index in chosen]
