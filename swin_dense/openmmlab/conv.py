"""A convolution for necks and heads that is quicker on the CPU: `conv_cfg=FAST_CONV`."""

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..ops.linear import linear
from ..ops.winograd import tiles_along, winograd_conv3x3

FAST_CONV = dict(type="FastConv2d")

# Below these, transforming the tiles or the weights costs more than Winograd's form saves.
_MIN_CHANNELS = 128
_MIN_TILES = 128


def runs_eagerly(x: Tensor) -> bool:
    """False while a graph is recorded or shapes alone are followed, which need the plain forms."""
    compiler = torch.compiler if hasattr(torch.compiler, "is_compiling") else torch._utils
    if compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not x.is_meta and not isinstance(x, torch._subclasses.FakeTensor)


def in_float32_on_cpu(x: Tensor) -> bool:
    """True where the CPU's fast paths apply."""
    if not runs_eagerly(x) or not x.is_cpu or x.dtype != torch.float32:
        return False
    probe = x.new_empty(0, 0)
    return (probe @ probe).dtype == torch.float32  # autocast's own query differs between versions


@MODELS.register_module()
class FastConv2d(nn.Conv2d):
    """`nn.Conv2d`, with the same parameters and values.

    On the CPU its result is channels-last, and in float32 wide 3x3 convolutions take Winograd's
    form. Anywhere else it is `nn.Conv2d` itself.
    """

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dim() != 4 or not x.is_cpu or not runs_eagerly(x) or x.numel() == 0:
            return super()._conv_forward(x, weight, bias)
        if in_float32_on_cpu(x):
            if self._keeps_size_with(kernel=1):
                return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
            if self._keeps_size_with(kernel=3) and self._gains_from_winograd(x):
                return winograd_conv3x3(x, weight, bias)
        return super()._conv_forward(x.contiguous(memory_format=torch.channels_last), weight, bias)

    def _keeps_size_with(self, kernel: int) -> bool:
        return (
            self.kernel_size == (kernel, kernel)
            and self.padding == (kernel // 2, kernel // 2)
            and self.stride == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
        )

    def _gains_from_winograd(self, x: Tensor) -> bool:
        tiles = len(x) * tiles_along(x.shape[2]) * tiles_along(x.shape[3])
        return tiles >= _MIN_TILES and min(self.in_channels, self.out_channels) >= _MIN_CHANNELS
