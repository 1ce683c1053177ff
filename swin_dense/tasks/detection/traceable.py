"""The R-CNN family, HTC and ATSS for tracing. Boxes are x1, y1, x2, y2.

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

from ..traceable import TOLERANCE, Arrays, Traceable, adaptive_average, require, require_setting
from . import MASK_MAPS

_DROPPED = -1.0  # the score of a box that is out, but holds its place so that shapes stay regular
_MAX_RATIO = math.log(1000 / 16)  # mmdet's `wh_ratio_clip`
_PASTING_ROUNDS = 8  # only one round's masks are ever held as floats

BOX_TOLERANCE = 0.1  # pixels
MASK_TOLERANCE = 0.01  # of the pixels in either mask
# Rounding can swap two near-equal scores, and then NMS keeps another box.
LEAST_MATCHED = 0.9


class TraceableDetector(Traceable):
    def __init__(self, model: Any) -> None:
        roi_head: Any = getattr(model, "roi_head", None)
        dense_head: Any = getattr(model, "bbox_head", None)
        if not isinstance(dense_head, mmdet.AnchorHead) or hasattr(model, "language_model"):
            require("architecture", model, mmdet.TwoStageDetector)
            require("RoI head", roi_head, mmdet.StandardRoIHead, mmdet.CascadeRoIHead)
            require("proposal head", getattr(model, "rpn_head", None), mmdet.RPNHead)
            require_setting("roi_head.with_shared_head", roi_head.with_shared_head, False)
        super().__init__(model)
        self._has_rois = roi_head is not None
        self._with_mask = self._has_rois and model.with_mask
        self._cfg = cfg = (roi_head or dense_head).test_cfg
        self.constants = dict(
            score_thr=torch.tensor([float(cfg["score_thr"])]),
            nms_iou=_nms_overlap(cfg["nms"]),
            max_dets=_limit(cfg["max_per_img"]),
            min_proposals=torch.tensor([1]),  # the least that the earlier stage lets through
        )
        self.outputs = dict(boxes=["detections", 4], scores=["detections"])
        self.outputs |= dict(labels=["detections"], image_index=["detections"])
        if self._with_mask:
            threshold = cfg["mask_thr_binary"]
            require_setting("mask_thr_binary", threshold, max(threshold, 0))
            self.outputs["masks"] = ["detections", "height", "width"]
            self.inner_tensors = (MASK_MAPS, *self.inner_tensors)
            self.settings = dict(mask_threshold=threshold)

    def forward(
        self,
        images: Any,
        score_thr: Tensor,
        nms_iou: Tensor,
        max_dets: Tensor,
        min_proposals: Tensor,
    ) -> tuple[Tensor, ...]:
        batch, _, height, width = images.shape
        levels, features = self.run_backbone_and_neck(self.pad(self.normalise(images)))
        bounds = torch.stack([width, height, width, height]).float()
        lowest = score_thr.clamp(min=0)
        if self._has_rois:
            head = self.model.roi_head
            semantic = head.semantic_head(levels)[1] if getattr(head, "with_semantic", 0) else None
            rois, real = _propose(self.model.rpn_head, levels, bounds, min_proposals)
            boxes, scores = _boxes_by_class(head, levels, semantic, rois, bounds)
            scores = torch.where(real[:, None], scores, _DROPPED).flatten(0, 1)
            scores = _apply_nms(boxes.flatten(0, 1), scores, nms_iou, max_dets, lowest)
            boxes, scores = boxes.flatten(1, 2), scores.reshape(batch, -1)
            labels = (torch.arange(scores.shape[1]) // rois.shape[1]).expand_as(scores)
        else:
            boxes, scores, labels = _dense_candidates(
                self.model.bbox_head, levels, bounds, lowest, min_proposals
            )
            apart = boxes + labels[..., None] * (boxes.max() + 1)  # so that classes never overlap
            scores = _apply_nms(apart, scores, nms_iou, max_dets, torch.tensor([_DROPPED]))

        scores, places = _top_k(scores, max_dets)
        owners, ranks = (scores > _DROPPED).nonzero().unbind(1)
        scores, places = scores[owners, ranks], places[owners, ranks]
        boxes, labels = boxes[owners, places], labels[owners, places]
        if not self._with_mask:
            return boxes, scores, labels, owners, features
        maps = _mask_probabilities(head, levels, semantic, boxes, labels, owners)
        masks = _paste(maps, boxes, height, width, self.settings["mask_threshold"])
        return boxes, scores, labels, owners, masks, maps, features

    @contextmanager
    def probing(self) -> Iterator[dict[str, float]]:
        """Lift the score threshold: nothing is found in noise, and empty lists prove nothing."""
        usual, self._cfg["score_thr"] = self._cfg["score_thr"], 0.0
        try:
            yield dict(score_thr=0.0)
        finally:
            self._cfg["score_thr"] = usual

    def expected_outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        found = [x.pred_instances for x in self.model.test_step(self.as_test_batch(images))]
        fields = dict(boxes="bboxes", scores="scores", labels="labels")
        fields |= dict(masks="masks") if self._with_mask else {}
        arrays = {k: np.concatenate([x.get(v).numpy() for x in found]) for k, v in fields.items()}
        return arrays | {"image_index": np.repeat(np.arange(len(found)), [len(x) for x in found])}

    def compare(self, actual: Arrays, expected: Arrays) -> tuple[bool, str]:
        total = max(len(actual["boxes"]), len(expected["boxes"]))
        if total == 0:
            return True, "neither finds anything"
        free = np.ones(len(actual["boxes"]), bool)
        box_gaps, score_gaps, wrong_pixels, pixels = [], [], 0, 0
        for i, box in enumerate(expected["boxes"]):
            box_gap = np.abs(actual["boxes"] - box).max(axis=1)
            score_gap = np.abs(actual["scores"] - expected["scores"][i])
            fits = free & (box_gap <= BOX_TOLERANCE) & (score_gap <= TOLERANCE)
            for name in ("labels", "image_index"):
                fits &= actual[name] == expected[name][i]
            if not fits.any():
                continue
            twin = np.where(fits, box_gap, np.inf).argmin()
            free[twin] = False
            box_gaps.append(box_gap[twin])
            score_gaps.append(score_gap[twin])
            if "masks" in expected:
                wrong_pixels += int((actual["masks"][twin] != expected["masks"][i]).sum())
                pixels += int((actual["masks"][twin] | expected["masks"][i]).sum())
        summary = f"{len(box_gaps)} of {total} detections match"
        if box_gaps:
            summary += f"; largest difference {max(score_gaps):.1e} in scores"
            summary += f", {max(box_gaps):.1e} px in boxes"
        if box_gaps and "masks" in expected:
            summary += f"; {wrong_pixels:,} of {pixels:,} mask pixels differ"
        enough = len(box_gaps) >= LEAST_MATCHED * total
        return enough and wrong_pixels <= MASK_TOLERANCE * pixels, summary


def _best_anchors(
    head: Any, level: int, logits: Tensor, deltas: Tensor, bounds: Tensor, least: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a level's `nms_pre` best (N, k, 4) boxes, their (N, k) scores, and their places.

    A place counts the classes of each anchor of each pixel.
    """
    require("anchor generator", head.prior_generator, AnchorGenerator)
    require_setting("loss_cls.use_sigmoid", head.use_sigmoid_cls, True)
    batch, size, cfg = logits.shape[0], logits.shape[2:], head.test_cfg
    most = torch.max(_limit(cfg.get("nms_pre", -1)), least)
    # Ranked by logits: the runtime's sigmoid is too coarse to tell small scores apart.
    logits, places = _top_k(logits.permute(0, 2, 3, 1).flatten(1), most)
    scores, numbers = _sigmoid(logits), places // head.cls_out_channels
    anchors = head.prior_generator.sparse_priors(numbers.flatten(), size, level, device="cpu")
    deltas = _gather_boxes(deltas.permute(0, 2, 3, 1).reshape(batch, -1, 4), numbers)
    boxes = _decode_boxes(head.bbox_coder, anchors.reshape(batch, -1, 4), deltas, bounds)
    if cfg.get("min_bbox_size", -1) >= 0:
        shorter = (boxes[..., 2:] - boxes[..., :2]).amin(2)
        scores = torch.where(shorter > cfg["min_bbox_size"], scores, _DROPPED)
    return boxes, scores, places


def _dense_candidates(
    head: Any, levels: list[Tensor], bounds: Tensor, score_thr: Tensor, least: Tensor
) -> list[Tensor]:
    """Return a one-stage head's (N, k, 4) boxes before NMS, and their scores and labels."""
    candidates, classes = [], head.cls_out_channels
    for level, (logits, deltas, *centerness) in enumerate(zip(*head(levels), strict=True)):
        boxes, scores, places = _best_anchors(head, level, logits, deltas, bounds, least)
        passes = scores > score_thr
        for factors in centerness:  # as in mmdet, only after the threshold
            factors = factors.permute(0, 2, 3, 1).flatten(1).gather(1, places // classes)
            scores = scores * _sigmoid(factors)
        candidates.append((boxes, torch.where(passes, scores, _DROPPED), places % classes))
    return [torch.cat(parts, dim=1) for parts in zip(*candidates, strict=True)]


def _sigmoid(logits: Tensor) -> Tensor:
    return 1 / (1 + (-logits).exp())


def _propose(
    head: Any, levels: list[Tensor], bounds: Tensor, least: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (N, P, 4) boxes, and (N, P) flags for those that are proposals and not filling."""
    most = torch.max(_limit(head.test_cfg.get("max_per_img", -1)), least)
    overlap, all_boxes, all_scores = _nms_overlap(head.test_cfg["nms"]), [], []
    for level, (logits, deltas) in enumerate(zip(*head(levels), strict=True)):
        boxes, scores, _ = _best_anchors(head, level, logits, deltas, bounds, least)
        all_boxes.append(boxes)
        all_scores.append(_apply_nms(boxes, scores, overlap, most, torch.tensor([_DROPPED])))
    scores, places = _top_k(torch.cat(all_scores, dim=1), most)
    return _gather_boxes(torch.cat(all_boxes, dim=1), places), scores > _DROPPED


def _stages(extractors: Any, heads: Any) -> list[tuple[Any, Any]]:
    is_cascade = isinstance(heads, nn.ModuleList)
    return list(zip(extractors, heads, strict=True)) if is_cascade else [(extractors, heads)]


def _boxes_by_class(
    roi_head: Any, levels: list[Tensor], semantic: Tensor | None, rois: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, P, 4) proposals -> (N, classes, P, 4) boxes and their (N, classes, P) scores."""
    batch, count, _ = rois.shape
    rois, owners = rois.flatten(0, 1), torch.arange(batch * count) // count
    stages, all_logits = _stages(roi_head.bbox_roi_extractor, roi_head.bbox_head), []
    for stage, (extractor, head) in enumerate(stages, start=1):
        require("box head", head, mmdet.BBoxHead)
        require_setting("bbox_head.with_reg", head.with_reg, True)
        require_setting("bbox_head.loss_cls.custom_cls_channels", head.custom_cls_channels, False)
        pooled, order = _pool_rois(extractor, levels, rois, owners)
        if semantic is not None and "bbox" in roi_head.semantic_fusion:
            pooled = _add_semantic(roi_head, semantic, pooled, order, rois, owners)
        logits, deltas = (x[order] for x in head(pooled))
        all_logits.append(logits)
        classes = head.num_classes  # the logits have one more, for the background
        deltas = deltas.reshape(batch * count, -1, 4).expand(-1, classes, 4)
        boxes = _decode_boxes(head.bbox_coder, rois[:, None], deltas, bounds)
        if stage < len(stages):  # a cascade refines each box as its likeliest class would
            rois = _gather_boxes(boxes, logits[:, :classes].argmax(1, keepdim=True))[:, 0]
    scores = torch.stack(all_logits).mean(0).softmax(1)[:, :classes]
    boxes, scores = boxes.reshape(batch, count, classes, 4), scores.reshape(batch, count, classes)
    return boxes.transpose(1, 2), scores.transpose(1, 2)


def _mask_probabilities(
    roi_head: Any,
    levels: list[Tensor],
    semantic: Tensor | None,
    boxes: Tensor,
    labels: Tensor,
    owners: Tensor,
) -> Tensor:
    """Return (D, 28, 28) maps: the mean of a cascade's stages or, as in mmdet, HTC's last one."""
    # Runtimes fail on empty batches in some layers, so a box of no size goes along.
    boxes, labels, owners = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels, (0, 1)), F.pad(owners, (0, 1))
    stages, maps = _stages(roi_head.mask_roi_extractor, roi_head.mask_head), []
    is_htc = isinstance(roi_head, mmdet.HybridTaskCascadeRoIHead)
    for extractor, head in stages[-1:] if is_htc else stages:
        require("mask head", head, mmdet.FCNMaskHead)
        pooled, order = _pool_rois(extractor, levels, boxes, owners)
        if semantic is not None and "mask" in roi_head.semantic_fusion:
            pooled = _add_semantic(roi_head, semantic, pooled, order, boxes, owners)
        if is_htc:
            passed_on = None
            for earlier in roi_head.mask_head[:-1] if roi_head.mask_info_flow else ():
                passed_on = earlier(pooled, passed_on, return_logits=False)
            logits = head(pooled, passed_on, return_feat=False)
        else:
            logits = head(pooled)
        maps.append(logits[order, labels * 0 if head.class_agnostic else labels].sigmoid())
    return torch.stack(maps).mean(0)[:-1]


def _add_semantic(
    roi_head: Any, semantic: Tensor, pooled: Tensor, order: Tensor, boxes: Tensor, owners: Tensor
) -> Tensor:
    """Add HTC's semantic features to the results of `_pool_rois`."""
    (layer,) = roi_head.semantic_roi_extractor.roi_layers
    rois = torch.cat([owners[:, None].float(), boxes], dim=1)
    extra = _roi_align(layer, semantic, rois[order.argsort()])
    return pooled + adaptive_average(extra, pooled.shape[2], pooled.shape[3])


def _paste(maps: Tensor, boxes: Tensor, height: Any, width: Any, threshold: float) -> Tensor:
    down = _pasting_weights(boxes[:, 1], boxes[:, 3], maps.shape[1], height)
    wide = maps @ _pasting_weights(boxes[:, 0], boxes[:, 2], maps.shape[2], width).transpose(1, 2)
    cuts = [maps.shape[0] * i // _PASTING_ROUNDS for i in range(_PASTING_ROUNDS + 1)]
    return torch.cat([down[a:b] @ wide[a:b] >= threshold for a, b in pairwise(cuts)])


def _pasting_weights(start: Tensor, stop: Tensor, cells: Any, size: Any) -> Tensor:
    """(D, pixels, cells): bilinear weights along one side. A mask ends a pixel past its box."""
    start, stop, pixels = start[:, None], stop[:, None], torch.arange(size).float()
    along = torch.where(stop > start, (pixels + 0.5 - start) / (stop - start), 0.5)
    near = (pixels >= start.floor() - 1) & (pixels < stop.ceil() + 1)
    places = torch.where(near, along * cells - 0.5, -1.0)
    return (1 - (places[..., None] - torch.arange(cells).float()).abs()).relu()


def _pool_rois(
    extractor: Any, levels: list[Tensor], boxes: Tensor, owners: Tensor
) -> tuple[Tensor, Tensor]:
    """RoIAlign of (R, 4) boxes, level after level, and where each box is in that order."""
    require("RoI extractor", extractor, mmdet.SingleRoIExtractor)
    rois = torch.cat([owners[:, None].float(), boxes], dim=1)
    homes, parts, numbers = extractor.map_roi_levels(rois, extractor.num_inputs), [], []
    for i, layer in enumerate(extractor.roi_layers):
        numbers.append((homes == i).nonzero()[:, 0])
        parts.append(_roi_align(layer, levels[i], rois[numbers[-1]]))
    in_turn = torch.arange(boxes.shape[0])
    return torch.cat(parts), in_turn.scatter(0, torch.cat(numbers), in_turn)


def _roi_align(layer: Any, level: Tensor, rois: Tensor) -> Tensor:
    require("RoI layer", layer, RoIAlign)
    require_setting("pool_mode", layer.pool_mode, "avg")
    settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
    return roi_align(level, rois, *settings)


def _decode_boxes(coder: Any, priors: Tensor, deltas: Tensor, bounds: Tensor) -> Tensor:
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


def _nms_overlap(nms: Mapping[str, Any]) -> Tensor:
    for name, value in nms.items():
        if name not in ("iou_threshold", "split_thr"):  # the second changes no result
            require_setting(f"nms.{name}", value, "nms" if name == "type" else 0)
    return torch.tensor([float(nms["iou_threshold"])])


def _apply_nms(
    boxes: Tensor, scores: Tensor, overlap: Tensor, most: Tensor, score_thr: Tensor
) -> Tensor:
    """Run NMS within each row of (rows, boxes) scores, and return them with the losers dropped."""
    kept = _NonMaxSuppression.apply(boxes, scores[:, None], most, overlap, score_thr)
    places, flat = kept[:, 0] * scores.shape[1] + kept[:, 2], scores.flatten()
    return torch.full_like(flat, _DROPPED).scatter(0, places, flat[places]).view_as(scores)


def _limit(most: int) -> Tensor:
    return torch.tensor([most if most > 0 else 2**31 - 1])  # mmdet writes "all" as -1


def _top_k(scores: Any, most: Any) -> tuple[Tensor, Tensor]:
    """Each row's highest scores in order, and their places."""
    return scores.topk(torch.min(most, scores.shape[1])[0], dim=1)


def _gather_boxes(boxes: Tensor, places: Tensor) -> Tensor:
    """(N, boxes, 4) and (N, k) -> (N, k, 4)"""
    return boxes.gather(1, places[..., None].expand(-1, -1, 4))
