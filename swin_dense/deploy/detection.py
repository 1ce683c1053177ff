"""Faster, Mask and Cascade R-CNN as ONNX nodes, from the pyramid to pasted masks.

Up to the last NMS every image has the same number of boxes, some of them only filling. After it,
the whole batch's detections are one list.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .boxes import DROPPED, best, decode, pool, select, suppress
from .graph import BOOL, FLOAT, INT, Output, Value
from .layers import NoOnnxForm, apply, bilinear_weights, require, require_setting
from .proposals import neck_levels, proposals

SCORE_THRESHOLD = "score_thr"  # the constant's name in the file


def detections(model: Any, pyramid: list[Value], images: Value) -> dict[str, Output]:
    head = model.roi_head
    require("RoI head", head, "StandardRoIHead", "CascadeRoIHead")
    require_setting("roi_head.with_shared_head", head.with_shared_head, False)
    levels = neck_levels(getattr(model, "neck", None), pyramid)
    rois, real = proposals(getattr(model, "rpn_head", None), levels, images)
    boxes, scores = _boxes_by_class(head, levels, rois, images)

    batch, count = rois.size(0), rois.size(1)
    scores = real.unsqueeze(1).where(scores, DROPPED).reshape(-1, count)
    lowest = images.graph.constant([float(head.test_cfg["score_thr"])], SCORE_THRESHOLD)
    scores = suppress(boxes.reshape(-1, count, 4), scores, head.test_cfg, lowest.op("Max", 0.0))
    scores, places = best(scores.reshape(batch, -1), head.test_cfg["max_per_img"])
    found = (scores > DROPPED).op("NonZero").permute(1, 0)  # (D, 2): image, rank
    boxes = select(boxes.reshape(batch, -1, 4), places).op("GatherND", found)
    labels, owners = places.op("GatherND", found) // count, found.take(0, axis=1)
    outputs = {
        "boxes": Output(boxes, ["detections", 4]),
        "scores": Output(scores.op("GatherND", found), ["detections"]),
        "labels": Output(labels, ["detections"], INT),
        "image_index": Output(owners, ["detections"], INT),
    }
    if head.with_mask:
        maps = _mask_probabilities(head, levels, boxes, labels, owners)
        masks = _paste(maps, boxes, images, head.test_cfg["mask_thr_binary"])
        outputs["masks"] = Output(masks, ["detections", "height", "width"], BOOL)
    return outputs


def _stages(extractors: Any, heads: Any) -> Sequence[tuple[Any, Any]]:
    if isinstance(heads, nn.ModuleList):
        return list(zip(extractors, heads, strict=True))
    return [(extractors, heads)]


def _boxes_by_class(
    roi_head: Any, levels: list[Value], rois: Value, images: Value
) -> tuple[Value, Value]:
    """(N, P, 4) proposals -> (N, classes, P, 4) boxes and their (N, classes, P) scores."""
    batch, count = rois.size(0), rois.size(1)
    rois, owners = rois.reshape(-1, 4), (batch * count).arange() // count
    stages = _stages(roi_head.bbox_roi_extractor, roi_head.bbox_head)
    all_logits = []
    for stage, (extractor, head) in enumerate(stages, start=1):
        logits, deltas = _box_head(head, pool(extractor, levels, rois, owners))
        all_logits.append(logits)
        classes = head.num_classes
        deltas = deltas.reshape(batch * count, -1, 4).op("Expand", [1, classes, 4])
        if stage < len(stages):  # a cascade refines each box as its likeliest class would
            labels = logits.op("Slice", [0], [classes], [1]).op("ArgMax", axis=1)
            rois = decode(head.bbox_coder, rois, select(deltas, labels).reshape(-1, 4), images)
    boxes = decode(head.bbox_coder, rois.unsqueeze(1), deltas, images)
    scores = logits.graph.op("Mean", *all_logits).op("Softmax", axis=1)
    scores = scores.op("Slice", [0], [classes], [1])  # the last is the background
    return (
        boxes.reshape(batch, count, classes, 4).permute(0, 2, 1, 3),
        scores.reshape(batch, count, classes).permute(0, 2, 1),
    )


def _box_head(head: Any, x: Value) -> tuple[Value, Value]:
    require("box head", head, "Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead")
    require_setting("bbox_head.with_avg_pool", head.with_avg_pool, False)
    require_setting("bbox_head.with_reg", head.with_reg, True)
    require_setting("bbox_head.loss_cls.custom_cls_channels", head.custom_cls_channels, False)

    def tower(x: Value, convs: nn.ModuleList, fcs: nn.ModuleList) -> Value:
        x = apply(convs, x)
        for fc in fcs:
            x = apply(fc, x.op("Flatten")).op("Relu")
        return x

    x = tower(x, head.shared_convs, head.shared_fcs)
    logits = apply(head.fc_cls, tower(x, head.cls_convs, head.cls_fcs).op("Flatten"))
    return logits, apply(head.fc_reg, tower(x, head.reg_convs, head.reg_fcs).op("Flatten"))


def _mask_probabilities(
    roi_head: Any, levels: list[Value], boxes: Value, labels: Value, owners: Value
) -> Value:
    """(D, 28, 28), averaged over a cascade's stages."""
    # Runtimes fail on empty batches in some layers, so a box of no size goes along.
    boxes = boxes.op("Pad", [0, 0, 1, 0])
    labels, owners = labels.op("Pad", [0, 1]), owners.op("Pad", [0, 1])
    maps = []
    for extractor, head in _stages(roi_head.mask_roi_extractor, roi_head.mask_head):
        require("mask head", head, "FCNMaskHead")
        require_setting("mask_head.upsample_cfg.type", head.upsample_method, "deconv", None)
        x = apply(head.convs, pool(extractor, levels, boxes, owners))
        if head.upsample is not None:
            x = apply(head.upsample, x).op("Relu")
        channels = labels * 0 if head.class_agnostic else labels
        x = apply(head.conv_logits, x).op("GatherND", channels.unsqueeze(1), batch_dims=1)
        maps.append(x.op("Sigmoid"))
    return boxes.graph.op("Mean", *maps).op("Slice", [0], [-1], [0])


def _paste(maps: Value, boxes: Value, images: Value, threshold: float) -> Value:
    """One mask at a time, so that only one is ever held as floats."""
    if threshold < 0:
        raise NoOnnxForm(f"its setting mask_thr_binary={threshold}")
    height, width = images.size(2), images.size(3)

    def one(number: Value) -> Value:
        x1, y1, x2, y2 = (boxes.take(number).take(i) for i in range(4))
        down, across = _stretch(y1, y2, maps.size(1), height), _stretch(x1, x2, maps.size(2), width)
        return down @ maps.take(number) @ across.permute(1, 0) >= float(threshold)

    return images.graph.stack(boxes.size(0), one, BOOL).reshape(boxes.size(0), height, width)


def _stretch(start: Value, stop: Value, cells: Value, size: Value) -> Value:
    """(pixels, cells). As in mmdet, a mask ends one pixel past its box."""
    pixels = size.arange().to(FLOAT)
    along = (stop > start).where((pixels + 0.5 - start) / (stop - start), 0.5)
    near = (pixels >= start.op("Floor") - 1.0) & (pixels < stop.op("Ceil") + 1.0)
    places = near.where(along * cells.to(FLOAT) - 0.5, -1.0)
    return bilinear_weights(places, cells.arange().to(FLOAT))
