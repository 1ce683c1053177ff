"""A segmentor for tracing. UPerNet's head is restated; any other is traced as it is."""

from typing import Any

import numpy as np
import torch
from mmseg.models import EncoderDecoder, UPerHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn
from torch.nn import functional as F

from ...openmmlab.conv import FastConv2d
from ...openmmlab.seg.uper_head import FastUPerHead
from ..traceable import NoOnnxForm, Traceable, require, require_setting


class TraceableSegmentor(Traceable):
    def __init__(self, model: Any) -> None:
        require("architecture", model, EncoderDecoder)
        head = model.decode_head
        for method in ("predict", "predict_by_feat"):  # they only resize what `forward` gives
            if getattr(type(head), method) is not getattr(BaseDecodeHead, method):
                raise NoOnnxForm(f"its decode head, {type(head).__name__}")
        require_setting("test_cfg.mode", (model.test_cfg or {}).get("mode", "whole"), "whole")
        super().__init__(model)
        self.outputs = {"logits": ["batch", head.out_channels, "height", "width"]}
        self.settings = dict(align_corners=head.align_corners, binary_threshold=head.threshold)

    def forward(self, images: Tensor) -> Tensor:
        x, head = self.padded(self.normalised(images)), self.model.decode_head
        levels = self.levels(x)
        logits = (
            _uper_head(head, levels) if type(head) in (UPerHead, FastUPerHead) else head(levels)
        )
        logits = _resized(logits, x, head.align_corners)
        is_padded = self.model.data_preprocessor.test_cfg
        return logits[..., : images.shape[2], : images.shape[3]] if is_padded else logits

    def tested(self, images: np.ndarray) -> dict[str, np.ndarray]:
        x, (height, width) = self.preprocessed(images), images.shape[2:]
        logits = self.model.inference(x, [dict(img_shape=x.shape[2:], ori_shape=(height, width))])
        return {"logits": logits[..., :height, :width].numpy()}


def _resized(x: Tensor, like: Tensor, align_corners: bool) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=align_corners)


def _uper_head(head: Any, levels: list[Tensor]) -> Tensor:
    *finer, coarsest = (levels[i] for i in head.in_index)
    pooled = [block(_averaged(coarsest, pool.output_size)) for pool, block in head.psp_modules]
    context = [_resized(x, coarsest, head.align_corners) for x in pooled]
    top_down = head.bottleneck(torch.cat([coarsest, *context], dim=1))
    maps = [top_down]
    for i in reversed(range(len(finer))):
        lateral = head.lateral_convs[i](finer[i])
        top_down = lateral + _resized(top_down, lateral, head.align_corners)
        maps.insert(0, head.fpn_convs[i](top_down))
    return head.cls_seg(_fused(head.fpn_bottleneck, maps, head.align_corners))


def _averaged(x: Tensor, bins: int) -> Tensor:
    """Adaptive pooling, which ONNX lacks. PyTorch's bins may overlap, and may differ in size."""

    def averaging(size: Any) -> Tensor:
        number, cell = torch.arange(bins)[:, None], torch.arange(size)
        inside = ((cell + 1) * bins > number * size) & (cell * bins < (number + 1) * size)
        return inside.float() / inside.float().sum(1, keepdim=True)

    return averaging(x.shape[2]) @ x @ averaging(x.shape[3]).t()


def _fused(block: Any, maps: list[Tensor], align_corners: bool) -> Tensor:
    """`block` of all maps, upsampled to the first one's size and concatenated.

    As in fusion.py, the convolution's nine taps are applied to each map at its own size.
    Upsampling, shifting and summing them is then one matrix product along each axis.
    """
    conv, (batch, _, height, width) = block.conv, maps[0].shape
    require("convolution", conv, nn.Conv2d, FastConv2d)
    require_setting("padding_mode", conv.padding_mode, "zeros")
    channels = conv.out_channels  # as many as each map has
    weights = [conv.weight[:, i * channels : (i + 1) * channels] for i in range(len(maps))]
    total = F.conv2d(maps[0], weights[0], conv.bias, padding=1)
    for x, weight in zip(maps[1:], weights[1:], strict=True):
        rows, columns = x.shape[2:]
        by_tap = weight.permute(0, 2, 3, 1).reshape(9 * channels, -1, 1, 1)
        taps = F.conv2d(x, by_tap).reshape(-1, 3, rows, columns)  # by column tap
        wide = taps.transpose(1, 2).reshape(-1, 3 * columns)
        wide = wide @ _upsampling(columns, width, align_corners).t()
        wide = wide.reshape(batch, channels, -1, width)  # its rows: by row tap
        total = total + _upsampling(rows, height, align_corners) @ wide
    total = block.norm(total) if block.with_norm else total
    return block.activate(total) if block.with_activation else total


def _upsampling(size: Any, new_size: Any, align_corners: bool) -> Tensor:
    """(new_size, 3 taps * size): what each output position reads along one axis."""
    cells = torch.arange(size)
    eye = (cells[:, None] == cells).float()[None, None]
    read = F.interpolate(eye, (new_size, size), mode="bilinear", align_corners=align_corners)[0, 0]
    read = F.pad(read, (0, 0, 1, 1))  # the convolution's padding
    return torch.cat([read[:-2], read[1:-1], read[2:]], dim=1)
