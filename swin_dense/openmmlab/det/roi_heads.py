"""The RoI heads of Faster, Mask and Cascade R-CNN and HTC, trained a whole batch at once.

Each takes the arguments and checkpoints of the class whose name it has after "Fast", and gives its
losses. A subclass, or a head with a part or a setting that is unknown here, runs mmdet's own code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmdet.models import roi_heads as mmdet
from mmdet.models.losses import CrossEntropyLoss
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair

from ...ops.modes import on_accelerator
from . import rcnn_heads as fast
from .boxes import box_loss, decode, divided, has_plain_box_loss, image_bounds, upload
from .targets import (
    GroundTruth,
    MaskTargets,
    Samples,
    draw_samples,
    has_plain_masks,
    is_plain_sampling,
    most_positives,
    pad_batch,
    real_rows,
    take,
)

_BOX_HEADS = (
    *(mmdet.ConvFCBBoxHead, mmdet.Shared2FCBBoxHead, mmdet.Shared4Conv1FCBBoxHead),
    *(fast.FastShared2FCBBoxHead, fast.FastShared4Conv1FCBBoxHead),
)
_MASK_HEADS = (mmdet.FCNMaskHead, mmdet.HTCMaskHead, fast.FastFCNMaskHead, fast.FastHTCMaskHead)
_EXTRACTORS = (mmdet.SingleRoIExtractor, fast.FastRoIExtractor)


@dataclass(frozen=True)
class _Stage:
    """The one stage of a standard RoI head, or one of a cascade's."""

    settings: Any  # its part of `train_cfg`
    assigner: Any
    sampler: Any
    box_head: Any
    mask_head: Any  # or None

    def is_plain(self) -> bool:
        head, loss = self.box_head, self.box_head.loss_cls
        return (
            is_plain_sampling(self.assigner, self.sampler)
            and type(head) in _BOX_HEADS
            and head.with_cls
            and head.with_reg
            and has_plain_box_loss(head)
            and _is_cross_entropy(loss)
            and not (loss.use_sigmoid or loss.use_mask)
            and (self.mask_head is None or self._has_plain_mask_head())
        )

    def _has_plain_mask_head(self) -> bool:
        if type(self.mask_head) not in _MASK_HEADS:
            return False
        loss = self.mask_head.loss_mask
        return _is_cross_entropy(loss) and loss.use_mask and loss.class_weight is None

    def draw(self, boxes: Tensor, usable: Tensor, truth: GroundTruth) -> Samples:
        return draw_samples(self.assigner, self.sampler, boxes, usable, truth)


def _is_cross_entropy(loss: Any) -> bool:
    return type(loss) is CrossEntropyLoss and (loss.reduction, loss.ignore_index) == ("mean", None)


class _Rows:
    """The slots of (images, slots) samples on which a head runs.

    On an accelerator that is all of them, so that no shape depends on values. Unused slots are left
    out on the CPU, where they cost time and waiting is free, and wherever they would enter a batch
    norm's statistics.
    """

    def __init__(self, used: Tensor, head: nn.Module) -> None:
        self._shape, self._index = used.shape, None
        norms = (layer.training for layer in head.modules() if isinstance(layer, _BatchNorm))
        if not on_accelerator(used) or any(norms):
            self._index = used.flatten().nonzero()[:, 0]

    def pick(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return values if self._index is None else values[self._index]

    def rois(self, boxes: Tensor) -> Tensor:
        images = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)[:, None, None]
        return self.pick(torch.cat([images.expand(*self._shape, 1), boxes], dim=2))

    def spread(self, values: Tensor) -> Tensor:
        """Undoes `pick`, with zeros in the slots that were left out."""
        if self._index is not None:
            blank = values.new_zeros(self._shape.numel(), *values.shape[1:])
            values = blank.index_copy(0, self._index, values)
        return values.unflatten(0, self._shape)


def _box_losses(
    stage: _Stage, forward: Callable, samples: Samples, labels: Tensor, truth: GroundTruth
) -> tuple[dict[str, Tensor], Tensor]:
    """The box head's losses, and the (images, slots, 4) deltas by which a cascade goes on."""
    head, rows = stage.box_head, _Rows(samples.real, stage.box_head)
    outputs = forward(rows.rois(samples.boxes))
    logits = rows.spread(outputs["cls_score"]).to(samples.boxes.dtype)
    deltas = rows.spread(outputs["bbox_pred"])
    if not head.reg_class_agnostic:  # a negative moves as its likeliest class would
        classes = labels.where(samples.positive, logits[..., :-1].argmax(2))
        deltas = take(deltas.flatten(0, 1).unflatten(1, (-1, 4)), classes.view(-1, 1))
        deltas = deltas.view_as(samples.boxes)

    labels = labels.where(samples.positive, head.num_classes)
    weights = head.loss_cls.class_weight
    errors = F.cross_entropy(
        logits.flatten(0, 1),
        labels.flatten(),
        None if weights is None else upload(weights, logits.device, logits.dtype),
        reduction="none",
    )
    count = samples.real.sum().clamp(min=1)
    classification = (errors * samples.class_weights(stage.settings).flatten()).sum()
    matched = take(truth.boxes, samples.objects)
    regression = box_loss(head, samples.boxes, deltas, matched, samples.positive)
    losses = dict(
        loss_cls=divided(classification, count, head.loss_cls),
        acc=((logits.argmax(2) == labels) & samples.real).sum() * 100 / count,
        loss_bbox=divided(regression, count, head.loss_bbox),
    )
    return losses, deltas.detach()


def _mask_loss(
    stage: _Stage, forward: Callable, samples: Samples, labels: Tensor, masks: MaskTargets
) -> Tensor:
    head, slots = stage.mask_head, slice(most_positives(stage.sampler))
    objects, wanted = samples.objects[:, slots], samples.positive[:, slots]
    if getattr(head, "ignore_empty_masks", False):
        wanted = wanted & masks.drawn().gather(1, objects)
    boxes = samples.boxes[:, slots] * wanted[..., None]
    rows = _Rows(wanted, head)
    logits = forward(rows.rois(boxes))["mask_preds"]
    if logits.shape[1] > 1:
        channels = rows.pick(labels[:, slots])[:, None, None, None]
        logits = logits.gather(1, channels.expand(-1, 1, *logits.shape[2:]))

    targets = rows.pick(masks.crop(boxes, objects, wanted, _pair(stage.settings["mask_size"])))
    if not stage.settings.get("soft_mask_target", False):
        targets = targets >= 0.5
    errors = F.binary_cross_entropy_with_logits(
        logits.squeeze(1).to(boxes.dtype), targets.to(boxes.dtype), reduction="none"
    )
    total = (errors.mean((1, 2)) * rows.pick(wanted)).sum()
    return divided(total, wanted.sum().clamp(min=1), head.loss_mask)


class _WholeBatchTraining(mmdet.BaseRoIHead):
    def _stages(self) -> list[_Stage]:
        parts = (self.train_cfg, self.bbox_assigner, self.bbox_sampler, self.bbox_head)
        if not isinstance(self, mmdet.CascadeRoIHead):
            return [_Stage(*parts, self.mask_head if self.with_mask else None)]
        mask_heads = self.mask_head if self.with_mask else [None] * self.num_stages
        return list(map(_Stage, *parts, mask_heads))

    def trains_whole_batches(self, batch: Sequence[DetDataSample]) -> bool:
        extractors = (x for x in self.modules() if isinstance(x, mmdet.BaseRoIExtractor))
        return (
            type(self) in (FastStandardRoIHead, FastCascadeRoIHead, FastHybridTaskCascadeRoIHead)
            and self.with_bbox
            and not self.with_shared_head
            and (self.with_mask or not getattr(self, "interleaved", False))
            and (not self.with_mask or (has_plain_masks(batch) and not self.share_roi_extractor))
            and all(stage.is_plain() for stage in self._stages())
            and all(type(extractor) in _EXTRACTORS for extractor in extractors)
        )

    def loss(
        self,
        x: Sequence[Tensor],
        rpn_results_list: list[InstanceData],
        batch_data_samples: list[DetDataSample],
    ) -> dict[str, Tensor]:
        batch, device = batch_data_samples, x[0].device
        if not self.trains_whole_batches(batch):
            return super().loss(x, rpn_results_list, batch)
        losses, semantic = {}, {}
        if getattr(self, "with_semantic", False):
            logits, semantic["semantic_feat"] = self.semantic_head(x)
            label_maps = torch.stack([sample.gt_sem_seg.sem_seg for sample in batch])
            losses["loss_semantic_seg"] = self.semantic_head.loss(logits, label_maps)

        truth = GroundTruth.of(batch)
        classes = pad_batch([sample.gt_instances.labels for sample in batch])
        masks = MaskTargets(batch, device) if self.with_mask else None
        proposals = [get_box_tensor(found.bboxes) for found in rpn_results_list]
        boxes, usable = pad_batch(proposals), real_rows(proposals)
        is_cascade = isinstance(self, mmdet.CascadeRoIHead)
        for number, stage in enumerate(self._stages()):
            inputs = (number, x) if is_cascade else (x,)
            samples = stage.draw(boxes, usable, truth)
            forward = partial(self._bbox_forward, *inputs, **semantic)
            labels = classes.gather(1, samples.objects)
            own, deltas = _box_losses(stage, forward, samples, labels, truth)
            if is_cascade:  # the next stage starts from these samples, less the added ground truth
                bounds = image_bounds([sample.metainfo for sample in batch], device)
                boxes = decode(stage.box_head.bbox_coder, samples.boxes, deltas, bounds)
                added = truth.real.shape[1] * stage.sampler.add_gt_as_proposals
                usable = samples.real & (samples.candidates >= added)
            if masks is not None:
                if getattr(self, "interleaved", False):  # HTC draws masks in the refined boxes
                    samples = stage.draw(boxes, usable, truth)
                    labels = classes.gather(1, samples.objects)
                forward = partial(self._mask_forward, *inputs, **semantic)
                own["loss_mask"] = _mask_loss(stage, forward, samples, labels, masks)
            if is_cascade:
                weight = self.stage_loss_weights[number]
                own = {f"s{number}.{k}": v * weight if "loss" in k else v for k, v in own.items()}
            losses |= own
        return losses


@MODELS.register_module()
class FastStandardRoIHead(_WholeBatchTraining, mmdet.StandardRoIHead):
    pass


@MODELS.register_module()
class FastCascadeRoIHead(_WholeBatchTraining, mmdet.CascadeRoIHead):
    pass


@MODELS.register_module()
class FastHybridTaskCascadeRoIHead(_WholeBatchTraining, mmdet.HybridTaskCascadeRoIHead):
    pass
