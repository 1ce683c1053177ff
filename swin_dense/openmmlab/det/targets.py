"""The training targets of an R-CNN, for a whole batch at once.

Ground truth is padded to the fullest image, and every image gets the same number of samples, so no
shape depends on a tensor's values and the host never waits for the device. The rules are those of
mmdet's MaxIoUAssigner, RandomSampler and `mask_target`.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.models.task_modules import BboxOverlaps2D, MaxIoUAssigner, RandomSampler
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmdet.structures.mask import BitmapMasks
from torch import Tensor
from torch.nn import functional as F

from ...ops.modes import on_accelerator
from ...ops.roi_align import Pooling, roi_align
from .boxes import area, upload

# Crowded images are handled a few objects at a time. An accelerator takes as many as fit in about
# 1 GB, and the CPU as many as fit in its cache.
_PAIRS_AT_ONCE, _PAIRS_IN_CACHE = 2**26, 2**17
_MASK_PIXELS_AT_ONCE, _MASK_PIXELS_IN_CACHE = 2**26, 2**20


def pad_batch(rows: Sequence[Tensor]) -> Tensor:
    """Each image's (n, ...) rows as one (images, most n, ...) tensor, padded with zeros.

    There is at least one row.
    """
    most = max(1, *map(len, rows))
    zeros = rows[0].new_zeros(most, *rows[0].shape[1:])
    parts = [part for some in rows for part in (some, zeros[len(some) :])]
    return torch.cat(parts).unflatten(0, (len(rows), most))


def real_rows(rows: Sequence[Tensor]) -> Tensor:
    """(images, most n): which rows of `pad_batch` are not padding."""
    counts = np.array([len(some) for some in rows])
    return upload(np.arange(max(1, *counts)) < counts[:, None], rows[0].device)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """(images, n, 4) and (images, k) to (images, k, 4)."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))


class GroundTruth(NamedTuple):
    boxes: Tensor  # (images, objects, 4)
    real: Tensor  # (images, objects)
    samples: Sequence[DetDataSample]

    @classmethod
    def of(cls, samples: Sequence[DetDataSample]) -> "GroundTruth":
        boxes = [get_box_tensor(sample.gt_instances.bboxes) for sample in samples]
        return cls(pad_batch(boxes), real_rows(boxes), samples)

    def ignored_boxes(self) -> Tensor:
        none = self.boxes[0, :0]
        regions = [sample.get("ignored_instances") for sample in self.samples]
        return pad_batch([none if x is None else get_box_tensor(x.bboxes) for x in regions])


def is_plain_sampling(assigner: Any, sampler: Any) -> bool:
    """Whether `draw_samples` does what this assigner and this sampler do."""
    return (
        type(assigner) is MaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and assigner.iou_calculator.dtype is None
        and isinstance(assigner.neg_iou_thr, float)
        and min(assigner.neg_iou_thr, assigner.pos_iou_thr) > 0
        and assigner.gt_max_assign_all
        and assigner.ignore_wrt_candidates
        and assigner.perm_repeat_gt_cfg is None
        and type(sampler) is RandomSampler
    )


class Samples(NamedTuple):
    """Each field is (images, slots). An image's positives come first, and its unused slots last."""

    candidates: Tensor  # which box each slot holds; the ground truth is numbered first, if added
    boxes: Tensor  # (images, slots, 4)
    objects: Tensor  # the object of each positive
    positive: Tensor
    real: Tensor

    def class_weights(self, train_cfg: Any) -> Tensor:
        """The weight of each slot in the classification loss."""
        weight = train_cfg["pos_weight"]
        return self.real + self.positive * (weight - 1) if weight > 0 else self.real


def most_positives(sampler: Any) -> int:
    return int(sampler.num * sampler.pos_fraction)


@torch.no_grad()
def draw_samples(
    assigner: Any, sampler: Any, boxes: Tensor, usable: Tensor, truth: GroundTruth
) -> Samples:
    """Assigns the usable ones of (images, n, 4) boxes to objects, and draws at random from them."""
    objects, positive, negative = assign(assigner, boxes, usable, truth)
    kinds = torch.stack([positive, negative])
    if sampler.add_gt_as_proposals:
        own = torch.arange(truth.real.shape[1], device=boxes.device).expand_as(truth.real)
        boxes, objects = torch.cat([truth.boxes, boxes], dim=1), torch.cat([own, objects], dim=1)
        kinds = torch.cat([F.pad(truth.real[None], (0, 0, 0, 0, 0, 1)), kinds], dim=2)

    # The candidates of a kind with the highest random keys are a uniform draw without replacement.
    keys, places = (random_keys(objects) * kinds).topk(min(sampler.num, kinds.shape[2]))
    positive, negative = keys > 0
    positive[:, most_positives(sampler) :].zero_()
    positives = positive.sum(1, keepdim=True)
    rank = (torch.arange(keys.shape[2], device=boxes.device) - positives).relu_()  # as a negative
    negative = negative.gather(1, rank)
    if sampler.neg_pos_ub >= 0:
        negative &= rank + 1 <= sampler.neg_pos_ub * positives.clamp(min=1)
    chosen, real = places[0].where(positive, places[1].gather(1, rank)), positive | negative
    boxes = take(boxes, chosen) * real[..., None]
    return Samples(chosen, boxes, objects.gather(1, chosen), positive, real)


def random_keys(like: Tensor) -> Tensor:
    return torch.empty(like.shape, device=like.device).uniform_(1e-30, 1)


def assign(
    assigner: Any, boxes: Tensor, usable: Tensor, truth: GroundTruth
) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's object, whether it is a positive and whether it is a negative: all (images, n)."""
    if assigner.ignore_iof_thr > 0:  # mmdet ignores nothing in an image without objects
        for _, shared, areas in _intersections(boxes, truth.ignored_boxes()):
            covered = shared.amax(1) / areas[:, 0].clamp(min=1e-6) > assigner.ignore_iof_thr
            usable = usable & ~(covered & truth.real[:, :1])

    object_areas = area(truth.boxes)[..., None]
    if assigner.match_low_quality:
        numbers = truth.real.cumsum(1, dtype=boxes.dtype).mul_(truth.real)[..., None]  # from 1
    for some, shared, areas in _intersections(boxes * usable[..., None], truth.boxes):
        iou = shared.div_((object_areas[:, some] + areas).sub_(shared).clamp_(min=1e-6))
        highest, nearest = iou.max(1)
        if some.start == 0:
            best, objects, claims = highest, nearest, None
        else:  # of equally good objects, the first one wins
            objects = nearest.add_(some.start).where(highest > best, objects)
            best = torch.maximum(best, highest)
        if assigner.match_low_quality:  # each object claims its best boxes, and the last claim wins
            its_best = iou.amax(2, keepdim=True)
            claiming = numbers[:, some] * (its_best >= assigner.min_pos_iou)
            claimed = iou.eq_(its_best).mul_(claiming).amax(1)
            claims = claimed if claims is None else torch.maximum(claims, claimed)
        del iou, shared  # before the next ones are made

    positive = best >= assigner.pos_iou_thr
    if claims is not None:
        is_claimed = (claims > 0) & usable
        positive, objects = positive | is_claimed, (claims.long() - 1).where(is_claimed, objects)
    return objects, positive, (best < assigner.neg_iou_thr) & usable & ~positive


def _intersections(boxes: Tensor, others: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For a few of the others at a time: which, and the (images, few, n) areas they share with the
    boxes. With them come the boxes' own (images, 1, n) areas.
    """
    start, stop = boxes.permute(2, 0, 1).contiguous()[:, :, None].chunk(2)
    other_start, other_stop = others.permute(2, 0, 1)[..., None].chunk(2)
    areas = torch.mul(*(stop - start))
    budget = _PAIRS_AT_ONCE if on_accelerator(boxes) else _PAIRS_IN_CACHE
    at_once = max(budget // areas.numel(), 4)
    for first in range(0, others.shape[1], at_once):
        some = slice(first, first + at_once)
        sides = torch.minimum(stop, other_stop[:, :, some])
        sides = sides.sub_(torch.maximum(start, other_start[:, :, some])).clamp_(min=0)
        yield some, sides[0].mul_(sides[1]), areas
        del sides


def has_plain_masks(samples: Sequence[DetDataSample]) -> bool:
    """Whether `MaskTargets` can read the samples' masks. Polygons are cropped in another way."""
    masks = [sample.gt_instances.get("masks") for sample in samples]
    return all(isinstance(some, BitmapMasks) and some.masks.dtype.kind in "bui" for some in masks)


class MaskTargets:
    """The masks of a batch, from which the mask head's targets are cropped.

    An accelerator holds them as one bit a pixel, and only a few at a time as floats.
    """

    def __init__(self, samples: Sequence[DetDataSample], device: torch.device) -> None:
        self._masks = [sample.gt_instances.masks.masks for sample in samples]
        self._device = device
        sizes = [(some.shape[2], some.shape[1]) for some in self._masks]
        self._bounds = upload([[size * 2] for size in sizes], device, torch.float32)
        self._packed = []  # for each run of images of one size
        if on_accelerator(self._bounds):
            for _, run in groupby(self._masks, key=lambda some: some.shape[1:]):
                masks = list(run)
                bits = np.concatenate([np.packbits(some, axis=2) for some in masks])
                firsts = np.cumsum([0, *map(len, masks[:-1])])[:, None]
                self._packed.append(
                    (upload(bits, device), upload(firsts, device), masks[0].shape[2])
                )

    def drawn(self) -> Tensor:
        """(images, objects): whether each mask has any pixel."""
        flags = np.zeros((len(self._masks), max(1, *map(len, self._masks))), bool)
        for row, masks in zip(flags, self._masks, strict=True):
            row[: len(masks)] = masks.any(axis=(1, 2))
        return upload(flags, self._device)

    def crop(self, boxes: Tensor, objects: Tensor, wanted: Tensor, size: tuple[int, int]) -> Tensor:
        """(images, slots, *size): each wanted slot's mask inside its box, from 0 to 1."""
        boxes, pooling = torch.minimum(boxes.clamp(min=0), self._bounds).float(), Pooling(size)
        if not self._packed:
            return self._crop_on_cpu(boxes, objects, wanted, pooling)
        crops, done = [], 0
        for bits, firsts, width in self._packed:
            images = slice(done, done := done + len(firsts))
            numbers = (objects[images] + firsts).mul_(wanted[images]).flatten()
            crops.append(_crop_bits(bits, width, numbers, boxes[images].flatten(0, 1), pooling))
        return (torch.cat(crops) if len(crops) > 1 else crops[0]).view(*wanted.shape, *size)

    def _crop_on_cpu(
        self, boxes: Tensor, objects: Tensor, wanted: Tensor, pooling: Pooling
    ) -> Tensor:
        crops = boxes.new_zeros(*wanted.shape, 1, *pooling.output_size)
        for image, masks in enumerate(self._masks):
            slots = wanted[image].nonzero()[:, 0]
            used, numbers = objects[image, slots].unique(return_inverse=True)
            at_once = max(1, _MASK_PIXELS_IN_CACHE // (masks.shape[1] * masks.shape[2]))
            rois = torch.cat([(numbers % at_once)[:, None], boxes[image, slots]], dim=1)
            for first in range(0, len(used), at_once):
                some = torch.from_numpy(masks[used[first : first + at_once].numpy()]).float()
                own = numbers // at_once == first // at_once
                crops[image, slots[own]] = roi_align(some[:, None], rois[own], pooling)
        return crops[:, :, 0]


def _crop_bits(
    bits: Tensor, width: int, numbers: Tensor, boxes: Tensor, pooling: Pooling
) -> Tensor:
    """Crops mask `numbers[i]` of the (masks, height, bytes) bits to `boxes[i]`."""
    if len(bits) == 0:
        return boxes.new_zeros(len(boxes), 1, *pooling.output_size)
    if len(bits) > len(numbers):
        bits, numbers = bits[numbers], torch.arange(len(numbers), device=bits.device)
    bits_of_byte = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    unpacked = upload(bits_of_byte, bits.device, torch.float32)
    at_once, crops = max(1, _MASK_PIXELS_AT_ONCE // (bits.shape[1] * width)), []
    rois = torch.cat([numbers[:, None].float(), boxes], dim=1)
    for turn, some in enumerate(bits.split(at_once)):
        own = rois
        if len(bits) > at_once:  # the boxes of other masks get no size, and crop to zeros
            own = torch.cat([rois[:, :1] % at_once, boxes], dim=1)
            own *= (numbers // at_once == turn)[:, None]
        masks = F.embedding(some.int(), unpacked).flatten(2)[:, None, :, :width]
        crops.append(roi_align(masks, own, pooling))
        del masks
    return sum(crops[1:], crops[0])
