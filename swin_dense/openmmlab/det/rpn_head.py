"""mmdet's RPNHead, with the whole batch's losses and proposals computed at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.losses import CrossEntropyLoss
from mmdet.models.task_modules import AnchorGenerator
from mmdet.structures import DetDataSample
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.linear import linear
from ...ops.modes import is_stock
from ...ops.nms import nms
from ..conv import FastConv2d
from .boxes import (
    box_loss,
    decode,
    divided,
    has_plain_box_loss,
    image_bounds,
    is_plain_coder,
    upload,
)
from .targets import GroundTruth, draw_samples, is_plain_sampling, take

_DISCARDED = (-2e6, -2e6, -1e6, -1e6)  # a box that overlaps no proposal


class _Grid:
    """The cells of a pyramid, numbered level by level and row by row. Each has several anchors."""

    def __init__(
        self, generator: AnchorGenerator, sizes: list[torch.Size], device: torch.device
    ) -> None:
        self.sizes, self.device = sizes, device
        rows, self.cells = [], 0
        for (height, width), strides in zip(sizes, generator.strides, strict=True):
            rows.append((self.cells, width, height, *strides))
            self.cells += height * width
        cells = torch.arange(self.cells, device=device)
        firsts = upload([row[0] for row in rows[1:]], device, torch.long)
        self.levels = torch.bucketize(cells, firsts, right=True)
        geometry = F.embedding(self.levels, upload(rows, device))
        numbers, widths = cells - geometry[:, 0], geometry[:, 1]
        positions = torch.stack([numbers % widths, numbers // widths], dim=1)
        self.origins = positions * geometry[:, 3:]  # (cells, 2), in pixels
        self._positions_and_sizes = torch.cat([positions, geometry[:, 1:3]], dim=1)
        shapes = upload(torch.stack(generator.base_anchors), device)[self.levels]
        self.anchors = (shapes + self.origins.repeat(1, 2)[:, None]).flatten(0, 1)

    def neighbours(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The (..., 9) cells of a 3x3 window around each, and which of them lie in the map."""
        position, size = self._positions_and_sizes[cells[..., None]].chunk(2, dim=-1)
        steps = upload([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], self.device)
        position = position + steps
        inside = (position % size == position).all(-1)
        window = (cells[..., None] + steps[:, 0]).addcmul_(steps[:, 1], size[..., 0])
        return window * inside, inside


def _by_cell(maps: Sequence[Tensor]) -> Tensor:
    """(images, cells of all levels, channels)"""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1)


@MODELS.register_module()
class FastRPNHead(RPNHead):
    """Takes RPNHead's arguments and checkpoints, and gives its losses and proposals.

    A subclass, or a head with another loss, assigner, sampler or coder, runs mmdet's own code.
    """

    _last_grid: _Grid | None = None

    def _init_layers(self) -> None:
        super()._init_layers()
        for layer in self.modules():  # RPNHead takes no `conv_cfg`
            if type(layer) is nn.Conv2d:
                layer.__class__ = FastConv2d  # adds no state; seeded initialisation is unchanged

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.rpn_conv(x)
        if self.num_convs == 1:  # a longer stack ends in its own ReLU
            x = x.relu_()
        return self.rpn_cls(x), self.rpn_reg(x)

    def _grid(self, maps: Sequence[Tensor]) -> _Grid:
        sizes, device, last = [level.shape[2:] for level in maps], maps[0].device, self._last_grid
        if last is None or (last.sizes, last.device) != (sizes, device):
            self._last_grid = last = _Grid(self.prior_generator, sizes, device)
        return last

    def _has_plain_anchors(self) -> bool:
        return (
            type(self) is FastRPNHead
            and type(self.prior_generator) is AnchorGenerator
            and not self.prior_generator.use_box_type
            and is_plain_coder(self.bbox_coder)
            and self.use_sigmoid_cls
        )

    def trains_whole_batches(self) -> bool:
        loss = self.loss_cls
        return (
            self._has_plain_anchors()
            and is_plain_sampling(self.assigner, self.sampler)
            and not self.sampler.add_gt_as_proposals
            and type(loss) is CrossEntropyLoss
            and (loss.reduction, loss.class_weight, loss.ignore_index) == ("mean", None, None)
            and has_plain_box_loss(self)
        )

    def loss_and_predict(
        self, x: Sequence[Tensor], batch_data_samples: list[DetDataSample], proposal_cfg: Any = None
    ) -> tuple[dict, list[InstanceData]]:
        if not self.trains_whole_batches():
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        layers = (self.rpn_conv, self.rpn_cls, self.rpn_reg)
        outputs = None if all(is_stock(layer, FastConv2d) for layer in layers) else self(x)
        # The losses come first: autocast would reuse weights that it had cast without a gradient.
        losses = self._losses(x, outputs, batch_data_samples)
        metas = [sample.metainfo for sample in batch_data_samples]
        with torch.no_grad():
            logits, deltas = outputs or self(x)
            return losses, self.predict_by_feat(logits, deltas, None, metas, proposal_cfg)

    def _losses(
        self, x: Sequence[Tensor], outputs: tuple | None, batch: list[DetDataSample]
    ) -> dict[str, Tensor]:
        grid, truth = self._grid(x), GroundTruth.of(batch)
        anchors, usable = self._usable_anchors(grid, [one.metainfo for one in batch])
        samples = draw_samples(self.assigner, self.sampler, anchors, usable, truth)
        cells = samples.candidates // self.num_base_priors
        if outputs is None:
            logits, deltas = self._forward_at(x, grid, cells)
        else:
            logits, deltas = (take(_by_cell(maps), cells) for maps in outputs)
        kinds = (samples.candidates % self.num_base_priors)[..., None]
        logits = logits.gather(2, kinds).squeeze(2).to(anchors.dtype)
        deltas = take(deltas.flatten(0, 1).unflatten(1, (-1, 4)), kinds.flatten(0, 1))

        # mmdet counts at least one positive and one negative in each image.
        by_kind = torch.stack([samples.positive, samples.real ^ samples.positive])
        count = by_kind.sum(2).clamp(min=1).sum()
        errors = F.binary_cross_entropy_with_logits(
            logits, samples.positive.to(logits.dtype), reduction="none"
        )
        objectness = (errors * samples.class_weights(self.train_cfg)).sum()
        matched = take(truth.boxes, samples.objects)
        regression = box_loss(
            self, samples.boxes, deltas.view_as(matched), matched, samples.positive
        )
        return dict(
            loss_rpn_cls=divided(objectness, count, self.loss_cls),
            loss_rpn_bbox=divided(regression, count, self.loss_bbox),
        )

    def _usable_anchors(self, grid: _Grid, metas: list[dict]) -> tuple[Tensor, Tensor]:
        """All (images, anchors, 4) boxes, and which are neither on padding nor over the border."""
        anchors, device = grid.anchors, grid.device
        usable = (grid.origins < image_bounds(metas, device, "pad_shape")[..., :2]).all(2)
        usable = usable[..., None].expand(-1, -1, self.num_base_priors).flatten(1)
        border = self.train_cfg["allowed_border"]
        if border >= 0:
            limits = image_bounds(metas, device)[..., :2] + border
            inside = usable & ((anchors[:, :2] >= -border) & (anchors[:, 2:] < limits)).all(2)
            usable = inside.where(inside.any(1, keepdim=True), usable)  # a thin strip has none
        return anchors.expand(len(metas), -1, -1), usable

    def _forward_at(self, x: Sequence[Tensor], grid: _Grid, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The head's outputs at these (images, k) cells alone.

        Only the sampled anchors have a loss, 256 of about 240,000. Computing theirs apart spares
        the backward pass of a 3x3 convolution over the whole pyramid.
        """
        window, inside = grid.neighbours(cells)
        firsts = torch.arange(0, len(cells) * grid.cells, grid.cells, device=cells.device)
        rows = (window + firsts[:, None, None]).flatten()
        patches = _by_cell(x).flatten(0, 1).index_select(0, rows).view(*window.shape, -1)
        kernel = self.rpn_conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = linear((patches * inside[..., None]).flatten(2), kernel, self.rpn_conv.bias).relu()
        logits, deltas = (
            F.linear(hidden, layer.weight.flatten(1), layer.bias)
            for layer in (self.rpn_cls, self.rpn_reg)
        )
        return logits, deltas

    def predict_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        score_factors: list[Tensor] | None = None,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg = self.test_cfg if cfg is None else cfg
        settings: dict[str, Any] = dict(cfg["nms"] or {}, split_thr=None)  # which changes no result
        overlap = settings.pop("iou_threshold", 1)
        plain_nms = settings == dict(type="nms", split_thr=None) and overlap < 1
        if rescale or not (plain_nms and self._has_plain_anchors()):
            return super().predict_by_feat(
                cls_scores, bbox_preds, score_factors, batch_img_metas, cfg, rescale, with_nms
            )
        with torch.no_grad():
            boxes, scores, levels = self._candidates(cls_scores, bbox_preds, batch_img_metas, cfg)
            sides = boxes[..., 2:] - boxes[..., :2]
            large = (sides > cfg.get("min_bbox_size", -1)).all(2)
            # NMS compares boxes of one level only, if the levels are moved apart.
            apart = boxes.addcmul(
                levels[..., None].to(boxes), boxes.nan_to_num().amax((1, 2), True) + 1
            )
            # Picking the large boxes would make the host wait. Instead the others, and the spare
            # one, become the same box with the lowest score, which NMS returns once and last.
            large[:, -1].zero_()
            apart = apart.where(large[..., None], upload(_DISCARDED, apart.device))
            scores.masked_fill_(~large, -1)
            zeros = levels.new_zeros(levels.shape[1])
            proposals = []
            for its_boxes, its_apart, its_scores in zip(boxes, apart, scores, strict=True):
                kept = nms(its_apart, its_scores, overlap, 0)[:-1][: cfg["max_per_img"]]
                found = dict(bboxes=its_boxes[kept], scores=its_scores[kept])
                proposals.append(InstanceData(**found, labels=zeros[: len(kept)]))
        return proposals

    def _candidates(
        self, logit_maps: list[Tensor], delta_maps: list[Tensor], metas: list[dict], cfg: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, scores and levels of each level's best anchors, and of one spare anchor."""
        logits, most = _by_cell(logit_maps).flatten(1), cfg.get("nms_pre", -1)
        counts = [maps[0].numel() for maps in logit_maps]
        kept = [min(most, count) if most > 0 else count for count in counts]
        best = [x.topk(k).indices for x, k in zip(logits.split(counts, dim=1), kept, strict=True)]
        firsts = np.repeat(np.cumsum([0, *counts[:-1]]), kept)
        places = torch.cat([*best, best[0][:, :1]], dim=1) + upload(
            np.append(firsts, 0), logits.device
        )
        grid = self._grid(logit_maps)
        anchors, levels = grid.anchors[places], grid.levels[places // self.num_base_priors]
        deltas = take(_by_cell(delta_maps).view(len(places), -1, 4), places)
        bounds = image_bounds(metas, places.device)
        boxes = decode(self.bbox_coder, anchors, deltas, bounds)
        return boxes, logits.gather(1, places).to(boxes.dtype).sigmoid(), levels
