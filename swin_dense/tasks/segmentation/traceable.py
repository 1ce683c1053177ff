"""A segmentor for tracing. UPerNet's head is restated; any other is traced as it is."""

from functools import partial
from typing import Any

import numpy as np
import torch
from mmseg.models import EncoderDecoder, UPerHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn
from torch.nn import functional as F

from ..traceable import Traceable, adaptive_average, require, require_setting


class TraceableSegmentor(Traceable):
    def __init__(self, model: Any) -> None:
        require("architecture", model, EncoderDecoder)
        head = model.decode_head
        require("decode head", head, BaseDecodeHead)
        require_setting("test_cfg.mode", (model.test_cfg or {}).get("mode", "whole"), "whole")
        super().__init__(model)
        self.outputs = {"logits": ["batch", head.out_channels, "height", "width"]}
        self.settings = dict(align_corners=head.align_corners, binary_threshold=head.threshold)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x, head = self.pad(self.normalise(images)), self.model.decode_head
        levels, features = self.run_backbone_and_neck(x)
        if isinstance(head, UPerHead):
            vars(head)["_forward_feature"] = partial(_uper_features, head)
        try:
            logits = _resize_like(head(levels), x, head.align_corners)
        finally:
            vars(head).pop("_forward_feature", None)
        if self.model.data_preprocessor.test_cfg:  # which pads
            logits = logits[..., : images.shape[2], : images.shape[3]]
        return logits, features

    def expected_outputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        x, (height, width) = self.preprocess(images), images.shape[2:]
        logits = self.model.inference(x, [dict(img_shape=x.shape[2:], ori_shape=(height, width))])
        return {"logits": logits[..., :height, :width].numpy()}


def _resize_like(x: Tensor, like: Tensor, align_corners: bool) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=align_corners)


def _uper_features(head: Any, levels: list[Tensor]) -> Tensor:
    *finer, coarsest = (levels[i] for i in head.in_index)
    pooled = [
        block(adaptive_average(coarsest, pool.output_size, pool.output_size))
        for pool, block in head.psp_modules
    ]
    context = [_resize_like(x, coarsest, head.align_corners) for x in pooled]
    top_down = head.bottleneck(torch.cat([coarsest, *context], dim=1))
    maps = [top_down]
    for i in reversed(range(len(finer))):
        lateral = head.lateral_convs[i](finer[i])
        top_down = lateral + _resize_like(top_down, lateral, head.align_corners)
        maps.insert(0, head.fpn_convs[i](top_down))
    return _fuse_levels(head.fpn_bottleneck, maps, head.align_corners)


def _fuse_levels(block: Any, maps: list[Tensor], align_corners: bool) -> Tensor:
    """Apply `block` to all maps, upsampled to the first one's size and concatenated.

    As in FastUPerHead, the convolution's nine taps are applied to each map at its own size.
    Upsampling, shifting and summing them is then one matrix product along each axis.
    """
    conv, (batch, _, height, width) = block.conv, maps[0].shape
    require("convolution", conv, nn.Conv2d)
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
