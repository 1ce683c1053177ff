"""The feature pyramid and the region proposal network, as ONNX nodes."""

from typing import Any

from .boxes import DROPPED, best, corners, decode, select, suppress
from .graph import FLOAT, Value, concat
from .layers import apply, require, require_setting, resize


def neck_levels(neck: Any, inputs: list[Value]) -> list[Value]:
    require("neck", neck, "FPN")
    require_setting("add_extra_convs", neck.add_extra_convs, False)
    require_setting("upsample_cfg", neck.upsample_cfg, dict(mode="nearest"))
    maps = [apply(conv, inputs[neck.start_level + i]) for i, conv in enumerate(neck.lateral_convs)]
    for i in reversed(range(len(maps) - 1)):
        maps[i] = maps[i] + resize(maps[i + 1], maps[i], "nearest")
    maps = [apply(conv, x) for conv, x in zip(neck.fpn_convs, maps, strict=True)]
    while len(maps) < neck.num_outs:
        maps.append(maps[-1].op("MaxPool", kernel_shape=[1, 1], strides=[2, 2]))
    return maps


def proposals(head: Any, levels: list[Value], images: Value) -> tuple[Value, Value]:
    """(N, P, 4) boxes, and (N, P) flags for those that are proposals and not just filling."""
    require("proposal head", head, "RPNHead")
    require("anchor generator", head.prior_generator, "AnchorGenerator")
    require_setting("rpn_head.loss_cls.use_sigmoid", head.use_sigmoid_cls, True)
    cfg, batch = head.test_cfg, images.size(0)
    all_boxes, all_scores = [], []
    for i, level in enumerate(levels):
        x = apply(head.rpn_conv, level).op("Relu")
        scores = apply(head.rpn_cls, x).permute(0, 2, 3, 1).reshape(batch, -1)
        deltas = apply(head.rpn_reg, x).permute(0, 2, 3, 1).reshape(batch, -1, 4)
        # Ranked by logits: the runtime's sigmoid is too coarse to tell small scores apart.
        logits, places = best(scores, cfg.get("nms_pre", -1))
        anchors = _anchors(head.prior_generator, i, x.size(3), places)
        boxes = decode(head.bbox_coder, anchors, select(deltas, places), images)
        scores = ((0.0 - logits).op("Exp") + 1.0).op("Reciprocal")
        if cfg.get("min_bbox_size", -1) >= 0:
            start, stop = corners(boxes)
            shorter = (stop - start).op("ReduceMin", axes=[2], keepdims=0)
            scores = (shorter > float(cfg["min_bbox_size"])).where(scores, DROPPED)
        all_boxes.append(boxes)
        all_scores.append(suppress(boxes, scores, cfg, [DROPPED]))
    scores, places = best(concat(all_scores, axis=1), cfg["max_per_img"])
    return select(concat(all_boxes, axis=1), places), scores > DROPPED


def _anchors(generator: Any, level: int, width: Value, places: Value) -> Value:
    """The anchors at these places in the order of row, column and shape."""
    shapes = generator.base_anchors[level]
    cells = places // len(shapes)
    across, down = generator.strides[level]
    x, y = (cells % width * across).unsqueeze(2), (cells // width * down).unsqueeze(2)
    at_origin = places.graph.constant(shapes).take(places % len(shapes))
    return at_origin + concat([x, y, x, y], axis=2).to(FLOAT)
