"""Whole models as ONNX graphs, from raw pixels to their outputs."""

from typing import Any

import torch

from .backbone import pyramid
from .detection import detections
from .graph import Graph, Output, Value
from .layers import NoOnnxForm, apply, kind_of, pad_to, require, require_setting, resize
from .segmentation import logits_of

_DETECTORS = ("MaskRCNN", "FasterRCNN", "CascadeRCNN")


@torch.no_grad()
def graph_of(model: Any, backbone_only: bool) -> tuple[Graph, dict[str, Output]]:
    if not backbone_only:
        require("architecture", model, "SwinClassifier", "EncoderDecoder", *_DETECTORS)
    require("backbone", model.backbone, "SwinDense")
    graph, bands = Graph(), model.backbone.in_channels
    images = graph.input("images", ["batch", bands, "height", "width"])
    x = _normalised(model.data_preprocessor, images, bands)
    if backbone_only:
        return graph, _levels(model.backbone, x)
    x = _padded(model.data_preprocessor, x)
    levels = pyramid(model.backbone, x)
    if kind_of(model) in _DETECTORS:
        return graph, detections(model, levels, images)
    if kind_of(model) == "EncoderDecoder":
        return graph, _segmentation(model, levels, x, images)
    require("head", model.head, "PooledLinearHead")
    logits = apply(model.head.fc, levels[-1].op("GlobalAveragePool").op("Flatten"))
    return graph, {"logits": Output(logits, ["batch", model.head.num_classes])}


def _normalised(preprocessor: Any, x: Value, bands: int) -> Value:
    kinds = "ImgDataPreprocessor", "DetDataPreprocessor", "SegDataPreProcessor"
    require("data preprocessor", preprocessor, *kinds)
    is_mmsegs = kind_of(preprocessor) == "SegDataPreProcessor"
    swaps = preprocessor.channel_conversion if is_mmsegs else preprocessor._channel_conversion
    if bands == 3 and not swaps:  # pipelines hand over BGR, so this model was trained on BGR
        x = x.take([2, 1, 0], axis=1)
    if preprocessor._enable_normalize:
        x = (x - preprocessor.mean.float()) / preprocessor.std.float()
    return x


def _padded(preprocessor: Any, x: Value) -> Value:
    if kind_of(preprocessor) == "SegDataPreProcessor":
        settings, value = preprocessor.test_cfg or {}, preprocessor.pad_val
        multiple, least = settings.get("size_divisor") or 1, settings.get("size") or (1, 1)
    else:
        multiple, least, value = preprocessor.pad_size_divisor, (1, 1), preprocessor.pad_value
    if multiple == 1 and least == (1, 1):
        return x
    height, width = (x.size(2 + i).op("Max", least[i]).round_up(multiple) for i in range(2))
    return pad_to(x, height, width, value)


def _levels(net: Any, x: Value) -> dict[str, Output]:
    described = zip(pyramid(net, x), net.channels, net.strides, strict=True)
    return {
        f"stride{stride}": Output(level, ["batch", channels, f"height{stride}", f"width{stride}"])
        for level, channels, stride in described
    }


def _segmentation(model: Any, levels: list[Value], x: Value, images: Value) -> dict[str, Output]:
    if model.with_neck:
        raise NoOnnxForm(f"its neck, {kind_of(model.neck)}")
    require_setting("test_cfg.mode", (model.test_cfg or {}).get("mode", "whole"), "whole")
    head = model.decode_head
    logits = resize(logits_of(head, levels), x, align_corners=head.align_corners)
    if getattr(model.data_preprocessor, "test_cfg", None):
        logits = logits.op("Slice", [0, 0], images.op("Shape", start=2), [2, 3])
    return {"logits": Output(logits, ["batch", head.out_channels, "height", "width"])}
