"""Decoding, suppressing and pooling boxes, as ONNX nodes. Boxes are x1, y1, x2, y2."""

import math
from collections.abc import Mapping
from typing import Any

from .graph import FLOAT, INT, Value, concat
from .layers import require, require_setting

DROPPED = -1.0  # the score of a box that is out, but holds its place so that shapes stay regular

_MAX_RATIO = math.log(1000 / 16)  # mmdet's `wh_ratio_clip`


def corners(boxes: Value) -> list[Value]:
    return boxes.graph.op_with_outputs(2, "Split", boxes, axis=-1)


def decode(coder: Any, priors: Value, deltas: Value, images: Value) -> Value:
    require("box coder", coder, "DeltaXYWHBBoxCoder")
    require_setting("add_ctr_clamp", coder.add_ctr_clamp, False)
    moves, growths = corners(deltas * list(map(float, coder.stds)) + list(map(float, coder.means)))
    start, stop = corners(priors)
    centres = (start + stop) * 0.5 + (stop - start) * moves
    halves = (stop - start) * growths.clamp(-_MAX_RATIO, _MAX_RATIO).op("Exp") * 0.5
    boxes = concat([centres - halves, centres + halves], axis=-1)
    if not coder.clip_border:
        return boxes
    return boxes.clamp(0.0, images.op("Shape").take([3, 2, 3, 2]).to(FLOAT))


def suppress(boxes: Value, scores: Value, cfg: Mapping[str, Any], score_thr: Any) -> Value:
    """NMS within each row of (rows, boxes) scores. Returns them, with the losers' DROPPED."""
    nms = {"type": "nms", **cfg["nms"]}
    require_setting("nms.type", nms.pop("type"), "nms")
    overlap = float(nms.pop("iou_threshold"))
    nms.pop("split_thr", None)  # a choice between two ways to the same result
    for name, value in nms.items():
        require_setting(f"nms.{name}", value, 0)
    most = [cfg["max_per_img"]] if cfg["max_per_img"] > 0 else scores.size(1)
    kept = boxes.op("NonMaxSuppression", scores.unsqueeze(1), most, [overlap], score_thr)
    kept = kept.take([0, 2], axis=1)  # row, box
    all_dropped = scores.graph.op("Expand", DROPPED, scores.op("Shape"))
    return all_dropped.op("ScatterND", kept, scores.op("GatherND", kept))


def best(scores: Value, most: int) -> list[Value]:
    """Each row's highest scores in order, and their places. mmdet writes "all" as -1."""
    count = scores.size(1).op("Min", most) if most > 0 else scores.size(1)
    return scores.graph.op_with_outputs(2, "TopK", scores, count, axis=1)


def select(rows: Value, places: Value) -> Value:
    """(N, boxes, 4) and (N, k) -> (N, k, 4)"""
    return rows.op("GatherND", places.unsqueeze(2), batch_dims=1)


def pool(extractor: Any, levels: list[Value], boxes: Value, owners: Value) -> Value:
    """RoIAlign of (R, 4) boxes, each in its image and on the level that suits its size."""
    require("RoI extractor", extractor, "SingleRoIExtractor", "RoIExtractor")
    start, stop = corners(boxes)
    scale = (stop - start).op("ReduceProd", axes=[1], keepdims=0).op("Sqrt")
    homes = (scale / float(extractor.finest_scale) + 1e-6).op("Log") / math.log(2)
    homes = homes.op("Floor").clamp(0.0, extractor.num_inputs - 1.0).to(INT)
    parts, numbers = [], []
    for i, layer in enumerate(extractor.roi_layers):
        require("RoI layer", layer, "RoIAlign")
        require_setting("pool_mode", layer.pool_mode, "avg")
        here = homes.op("Equal", i).op("NonZero").op("Squeeze", [0])
        numbers.append(here)
        parts.append(
            levels[i].op(
                "RoiAlign",
                boxes.take(here),
                owners.take(here),
                coordinate_transformation_mode=("" if layer.aligned else "output_") + "half_pixel",
                output_height=layer.output_size[0],
                output_width=layer.output_size[1],
                sampling_ratio=layer.sampling_ratio,
                spatial_scale=layer.spatial_scale,
            )
        )
    in_turn = boxes.size(0).arange()
    return concat(parts).take(in_turn.op("ScatterElements", concat(numbers), in_turn))
