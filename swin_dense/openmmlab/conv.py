"""A convolution for necks and heads that is quicker on the CPU: `conv_cfg=FAST_CONV`."""

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..ops.conv import same_size_conv
from ..ops.modes import suits_cpu_form

FAST_CONV = dict(type="FastConv2d")


@MODELS.register_module()
class FastConv2d(nn.Conv2d):
    """`nn.Conv2d`, with the same parameters and values.

    On the CPU its result is channels-last, and in float32 wide 3x3 convolutions take Winograd's
    form. Anywhere else it is `nn.Conv2d` itself.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not suits_cpu_form(x) or x.dim() != 4 or x.numel() == 0:
            return super().forward(x)
        if (
            (self.kernel_size, self.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
            and self.stride == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
        ):
            return same_size_conv(x, self.weight, self.bias)
        return super().forward(x.contiguous(memory_format=torch.channels_last))
