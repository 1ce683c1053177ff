"""mmseg's UPerHead, with the same weights and values, in less arithmetic on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.dist import get_world_size
from mmengine.registry import MODELS
from mmseg.models.decode_heads import UPerHead
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from ...ops.conv import conv3x3_of_upsampled, same_size_conv
from ...ops.linear import in_float32_on_cpu
from ...ops.modes import is_recording, suits_cpu_form
from ..conv import FAST_CONV, FastConv2d

_CHANNELS_AT_ONCE = 64  # in prediction, so that the nine taps of a map stay in cache


def _normalise(norm: Any, x: Tensor) -> Tensor:
    """`norm(x)`, which may overwrite `x`."""
    if getattr(norm, "running_var", None) is None:
        return norm(x)
    if norm.affine and not (norm.training or torch.is_grad_enabled()) and in_float32_on_cpu(x):
        # In place: touching a fresh map of this size costs more than the arithmetic.
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None], out=x)
    # One value per channel has no batch statistics, and that is what the 1x1 pooled map of a single
    # image is. It is normalised by the running statistics, as it will be at test time.
    shares_statistics = isinstance(norm, nn.SyncBatchNorm) and get_world_size() > 1
    if x[:, 0].numel() == 1 and not shares_statistics:
        return F.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
        )
    return norm(x)


def _normalise_and_activate(block: ConvModule, x: Tensor) -> Tensor:
    """The rest of a ConvModule after its convolution. May overwrite `x`."""
    if block.norm is not None:
        x = _normalise(block.norm, x)
    if not block.with_activation:
        return x
    return x.relu_() if type(block.activate) is nn.ReLU else block.activate(x)


def _run(block: ConvModule, x: Tensor) -> Tensor:
    return _normalise_and_activate(block, block.conv(x))


def _pooled(pool: nn.AdaptiveAvgPool2d, x: Tensor) -> Tensor:
    """`pool(x)`, by two matrix products where torch's kernel will not do.

    MPS refuses bins that overlap, and CUDA has no deterministic gradient for them.
    """
    if x.is_cpu or (x.is_cuda and not torch.are_deterministic_algorithms_enabled()):
        return pool(x)
    down, across = (
        F.adaptive_avg_pool1d(torch.eye(size, device="cpu"), bins).to(x, non_blocking=not x.is_mps)
        for size, bins in zip(x.shape[2:], _pair(pool.output_size), strict=True)
    )
    return down.T @ x @ across


@MODELS.register_module()
class FastUPerHead(UPerHead):
    """Takes UPerHead's arguments and checkpoints. Also trains on one image per process."""

    def __init__(
        self, pool_scales: Sequence[int] = (1, 2, 3, 6), conv_cfg: dict | None = None, **kwargs: Any
    ) -> None:
        super().__init__(pool_scales, conv_cfg=conv_cfg or FAST_CONV, **kwargs)

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        is_linear = type(self.fpn_bottleneck.conv) in (FastConv2d, nn.Conv2d)
        if not is_linear or is_recording():
            return super()._forward_feature(inputs)
        *finer, coarsest = self._transform_inputs(inputs)
        pooled = [_run(block, _pooled(pool, coarsest)) for pool, block in self.psp_modules]
        top_down = self._fuse(self.bottleneck, coarsest, pooled)
        levels = [top_down]
        for index in reversed(range(len(finer))):
            lateral = _run(self.lateral_convs[index], finer[index])
            top_down = self._resized(top_down, lateral.shape[2:]).add_(lateral)
            levels.insert(0, _run(self.fpn_convs[index], top_down))
        return self._fuse(self.fpn_bottleneck, levels[0], levels[1:])

    def _resized(self, x: Tensor, size: Sequence[int]) -> Tensor:
        return F.interpolate(x, tuple(size), mode="bilinear", align_corners=self.align_corners)

    def _fuse(self, block: ConvModule, first: Tensor, others: list[Tensor]) -> Tensor:
        """`block` of the concatenation of `first` and the others, upsampled to its size."""
        size = (first.shape[2], first.shape[3])
        if not suits_cpu_form(first):  # the form below would take four times the launches
            return block(torch.cat([first, *(self._resized(x, size) for x in others)], dim=1))
        weights = block.conv.weight.split([x.shape[1] for x in (first, *others)], dim=1)
        out = same_size_conv(first, weights[0], block.conv.bias)
        for x, weight in zip(others, weights[1:], strict=True):
            if torch.is_grad_enabled():
                out += conv3x3_of_upsampled(x, weight, size, self.align_corners)
                continue
            for part, its_weight in zip(
                out.split(_CHANNELS_AT_ONCE, 1), weight.split(_CHANNELS_AT_ONCE), strict=True
            ):
                part += conv3x3_of_upsampled(x, its_weight, size, self.align_corners)
        return _normalise_and_activate(block, out)
