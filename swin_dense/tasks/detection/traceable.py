"""Faster, Mask and Cascade R-CNN for tracing. Boxes are x1, y1, x2, y2.

The layers are traced as they are. What lies between them is restated, since mmdet's own code loops
over the images and branches on how many boxes there are. Up to the last NMS every image has the
same number of boxes, some of them only filling. After it, the batch's detections are one list.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from mmcv.ops import RoIAlign
from mmdet import models as mmdet
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from ...openmmlab.det import rcnn_heads as fast
from ..traceable import Traceable, require, require_setting

_BOX_HEADS = (
    *(mmdet.ConvFCBBoxHead, mmdet.Shared2FCBBoxHead, mmdet.Shared4Conv1FCBBoxHead),
    *(fast.FastShared2FCBBoxHead, fast.FastShared4Conv1FCBBoxHead),
)
_DROPPED = -1.0  # the score of a box that is out, but holds its place so that shapes stay regular
_MAX_RATIO = math.log(1000 / 16)  # mmdet's `wh_ratio_clip`
_PASTING_ROUNDS = 8  # only one round's masks are ever held as floats


class TraceableDetector(Traceable):
    def __init__(self, model: Any) -> None:
        require("architecture", model, mmdet.MaskRCNN, mmdet.FasterRCNN, mmdet.CascadeRCNN)
        super().__init__(model)
        head, cfg = model.roi_head, model.roi_head.test_cfg
        require("RoI head", head, mmdet.StandardRoIHead, mmdet.CascadeRoIHead)
        require_setting("roi_head.with_shared_head", head.with_shared_head, False)
        most, lowest = _limit(cfg["max_per_img"]), torch.tensor([float(cfg["score_thr"])])
        self.constants = dict(score_thr=lowest, max_dets=most, min_proposals=torch.tensor([1]))
        self.outputs = dict(boxes=["detections", 4], scores=["detections"])
        self.outputs |= dict(labels=["detections"], image_index=["detections"])
        if head.with_mask:
            threshold = cfg["mask_thr_binary"]
            require_setting("mask_thr_binary", threshold, max(threshold, 0))
            self.outputs["masks"] = ["detections", "height", "width"]
            self.taps, self.settings = ("mask_probabilities",), dict(mask_threshold=threshold)

    def forward(
        self, images: Any, score_thr: Tensor, max_dets: Tensor, min_proposals: Tensor
    ) -> tuple[Tensor, ...]:
        head, (batch, _, height, width) = self.model.roi_head, images.shape
        levels = self.levels(self.padded(self.normalised(images)))
        bounds = torch.stack([width, height, width, height]).float()
        rois, real = _proposals(
            getattr(self.model, "rpn_head", None), levels, bounds, min_proposals
        )
        boxes, scores = _boxes_by_class(head, levels, rois, bounds)

        count = rois.shape[1]
        scores = torch.where(real[:, None], scores, _DROPPED).flatten(0, 1)
        lowest = score_thr.clamp(min=0)
        scores = _suppressed(boxes.flatten(0, 1), scores, head.test_cfg["nms"], max_dets, lowest)
        scores, places = _best(scores.reshape(batch, -1), max_dets)
        owners, ranks = (scores > _DROPPED).nonzero().unbind(1)
        scores, places = scores[owners, ranks], places[owners, ranks]
        boxes, labels = boxes.flatten(1, 2)[owners, places], places // count
        if not head.with_mask:
            return boxes, scores, labels, owners
        maps = _mask_probabilities(head, levels, boxes, labels, owners)
        down = _stretch(boxes[:, 1], boxes[:, 3], maps.shape[1], height)
        wide = maps @ _stretch(boxes[:, 0], boxes[:, 2], maps.shape[2], width).transpose(1, 2)
        cuts = [maps.shape[0] * i // _PASTING_ROUNDS for i in range(_PASTING_ROUNDS + 1)]
        masks = [
            down[a:b] @ wide[a:b] >= self.settings["mask_threshold"] for a, b in pairwise(cuts)
        ]
        return boxes, scores, labels, owners, torch.cat(masks), maps

    @contextmanager
    def probing(self) -> Iterator[dict[str, float]]:
        """No score threshold: nothing is found in noise, and two empty lists prove nothing."""
        cfg = self.model.roi_head.test_cfg
        usual, cfg["score_thr"] = cfg["score_thr"], 0.0
        try:
            yield dict(score_thr=0.0)
        finally:
            cfg["score_thr"] = usual

    def tested(self, images: np.ndarray) -> dict[str, np.ndarray]:
        head = self.model.roi_head
        found = [sample.pred_instances for sample in self.model.test_step(self.loaded(images))]
        fields = dict(boxes="bboxes", scores="scores", labels="labels")
        fields |= dict(masks="masks") if head.with_mask else {}
        arrays = {k: np.concatenate([x.get(v).numpy() for x in found]) for k, v in fields.items()}
        return arrays | {"image_index": np.repeat(np.arange(len(found)), [len(x) for x in found])}


def _proposals(
    head: Any, levels: list[Tensor], bounds: Tensor, least: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, P, 4) boxes, and (N, P) flags for those that are proposals and not just filling."""
    require("proposal head", head, mmdet.RPNHead, fast.FastRPNHead)
    require("anchor generator", head.prior_generator, AnchorGenerator)
    require_setting("rpn_head.loss_cls.use_sigmoid", head.use_sigmoid_cls, True)
    cfg, all_boxes, all_scores = head.test_cfg, [], []
    most, by_level = (torch.max(_limit(cfg.get(k, -1)), least) for k in ("max_per_img", "nms_pre"))
    dropped = torch.tensor([_DROPPED])
    for i, (logits, deltas) in enumerate(zip(*head(levels), strict=True)):
        batch, size = logits.shape[0], logits.shape[2:]
        # Ranked by logits: the runtime's sigmoid is too coarse to tell small scores apart.
        logits, places = _best(logits.permute(0, 2, 3, 1).flatten(1), by_level)
        scores = 1 / (1 + (-logits).exp())
        anchors = head.prior_generator.sparse_priors(places.flatten(), size, i, device="cpu")
        deltas = _selected(deltas.permute(0, 2, 3, 1).reshape(batch, -1, 4), places)
        boxes = _decoded(head.bbox_coder, anchors.reshape(batch, -1, 4), deltas, bounds)
        if cfg.get("min_bbox_size", -1) >= 0:
            shorter = (boxes[..., 2:] - boxes[..., :2]).amin(2)
            scores = torch.where(shorter > cfg["min_bbox_size"], scores, _DROPPED)
        all_boxes.append(boxes)
        all_scores.append(_suppressed(boxes, scores, cfg["nms"], most, dropped))
    scores, places = _best(torch.cat(all_scores, dim=1), most)
    return _selected(torch.cat(all_boxes, dim=1), places), scores > _DROPPED


def _stages(extractors: Any, heads: Any) -> list[tuple[Any, Any]]:
    is_cascade = isinstance(heads, nn.ModuleList)
    return list(zip(extractors, heads, strict=True)) if is_cascade else [(extractors, heads)]


def _boxes_by_class(
    roi_head: Any, levels: list[Tensor], rois: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, P, 4) proposals -> (N, classes, P, 4) boxes and their (N, classes, P) scores."""
    batch, count, _ = rois.shape
    rois, owners = rois.flatten(0, 1), torch.arange(batch * count) // count
    stages, all_logits = _stages(roi_head.bbox_roi_extractor, roi_head.bbox_head), []
    for stage, (extractor, head) in enumerate(stages, start=1):
        require("box head", head, *_BOX_HEADS)
        require_setting("bbox_head.with_reg", head.with_reg, True)
        require_setting("bbox_head.loss_cls.custom_cls_channels", head.custom_cls_channels, False)
        pooled, order = _pooled(extractor, levels, rois, owners)
        logits, deltas = (x[order] for x in head(pooled))
        all_logits.append(logits)
        classes = head.num_classes  # the logits have one more, for the background
        deltas = deltas.reshape(batch * count, -1, 4).expand(-1, classes, 4)
        boxes = _decoded(head.bbox_coder, rois[:, None], deltas, bounds)
        if stage < len(stages):  # a cascade refines each box as its likeliest class would
            rois = _selected(boxes, logits[:, :classes].argmax(1, keepdim=True))[:, 0]
    scores = torch.stack(all_logits).mean(0).softmax(1)[:, :classes]
    boxes, scores = boxes.reshape(batch, count, classes, 4), scores.reshape(batch, count, classes)
    return boxes.transpose(1, 2), scores.transpose(1, 2)


def _mask_probabilities(
    roi_head: Any, levels: list[Tensor], boxes: Tensor, labels: Tensor, owners: Tensor
) -> Tensor:
    """(D, 28, 28), averaged over a cascade's stages."""
    # Runtimes fail on empty batches in some layers, so a box of no size goes along.
    boxes, labels, owners = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels, (0, 1)), F.pad(owners, (0, 1))
    maps = []
    for extractor, head in _stages(roi_head.mask_roi_extractor, roi_head.mask_head):
        require("mask head", head, mmdet.FCNMaskHead, fast.FastFCNMaskHead)
        pooled, order = _pooled(extractor, levels, boxes, owners)
        maps.append(head(pooled)[order, labels * 0 if head.class_agnostic else labels].sigmoid())
    return torch.stack(maps).mean(0)[:-1]


def _stretch(start: Tensor, stop: Tensor, cells: Any, size: Any) -> Tensor:
    """(D, pixels, cells): bilinear weights along one side. A mask ends a pixel past its box."""
    start, stop, pixels = start[:, None], stop[:, None], torch.arange(size).float()
    along = torch.where(stop > start, (pixels + 0.5 - start) / (stop - start), 0.5)
    near = (pixels >= start.floor() - 1) & (pixels < stop.ceil() + 1)
    places = torch.where(near, along * cells - 0.5, -1.0)
    return (1 - (places[..., None] - torch.arange(cells).float()).abs()).relu()


def _pooled(
    extractor: Any, levels: list[Tensor], boxes: Tensor, owners: Tensor
) -> tuple[Tensor, Tensor]:
    """RoIAlign of (R, 4) boxes, level after level, and where each box is in that order."""
    require("RoI extractor", extractor, mmdet.SingleRoIExtractor, fast.FastRoIExtractor)
    rois = torch.cat([owners[:, None].float(), boxes], dim=1)
    homes, parts, numbers = extractor.map_roi_levels(rois, extractor.num_inputs), [], []
    for i, layer in enumerate(extractor.roi_layers):
        require("RoI layer", layer, RoIAlign)
        require_setting("pool_mode", layer.pool_mode, "avg")
        numbers.append((homes == i).nonzero()[:, 0])
        settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        parts.append(roi_align(levels[i], rois[numbers[-1]], *settings))
    in_turn = torch.arange(boxes.shape[0])
    return torch.cat(parts), in_turn.scatter(0, torch.cat(numbers), in_turn)


def _decoded(coder: Any, priors: Tensor, deltas: Tensor, bounds: Tensor) -> Tensor:
    require("box coder", coder, DeltaXYWHBBoxCoder)
    require_setting("add_ctr_clamp", coder.add_ctr_clamp, False)
    deltas = deltas * deltas.new_tensor(coder.stds) + deltas.new_tensor(coder.means)
    start, stop = priors[..., :2], priors[..., 2:]
    centres = (start + stop) * 0.5 + (stop - start) * deltas[..., :2]
    halves = (stop - start) * deltas[..., 2:].clamp(-_MAX_RATIO, _MAX_RATIO).exp() * 0.5
    boxes = torch.cat([centres - halves, centres + halves], dim=-1)
    return torch.min(boxes.relu(), bounds) if coder.clip_border else boxes


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's operator, which takes many rows of boxes at once. torchvision's takes one."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Tensor:
        return torch.zeros(1, 3, dtype=torch.long)  # only its form reaches the trace

    @staticmethod
    def symbolic(graph: Any, *operands: Any) -> Any:
        return graph.op("NonMaxSuppression", *operands)


def _suppressed(
    boxes: Tensor, scores: Tensor, nms: Mapping[str, Any], most: Tensor, score_thr: Tensor
) -> Tensor:
    """NMS within each row of (rows, boxes) scores. Returns them, with the losers' dropped."""
    for name, value in nms.items():
        if name not in ("iou_threshold", "split_thr"):  # the second changes no result
            require_setting(f"nms.{name}", value, "nms" if name == "type" else 0)
    overlap = torch.tensor([float(nms["iou_threshold"])])
    kept = _NonMaxSuppression.apply(boxes, scores[:, None], most, overlap, score_thr)
    places, flat = kept[:, 0] * scores.shape[1] + kept[:, 2], scores.flatten()
    return torch.full_like(flat, _DROPPED).scatter(0, places, flat[places]).view_as(scores)


def _limit(most: int) -> Tensor:
    return torch.tensor([most if most > 0 else 2**31 - 1])  # mmdet writes "all" as -1


def _best(scores: Any, most: Any) -> tuple[Tensor, Tensor]:
    """Each row's highest scores in order, and their places."""
    return scores.topk(torch.min(most, scores.shape[1])[0], dim=1)


def _selected(boxes: Tensor, places: Tensor) -> Tensor:
    """(N, boxes, 4) and (N, k) -> (N, k, 4)"""
    return boxes.gather(1, places[..., None].expand(-1, -1, 4))
