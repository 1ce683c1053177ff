"""A convolution for necks and heads in the form that suits its device: `conv_cfg=FAST_CONV`."""

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..ops.conv import same_size_conv
from ..ops.modes import is_recording, suits_cpu_form, without_autocast

FAST_CONV = dict(type="FastConv2d")


@MODELS.register_module()
class FastConv2d(nn.Conv2d):
    """`nn.Conv2d`, with the same parameters and values.

    Its result is channels-last, the layout in which oneDNN and cuDNN work without transposing. In
    float32 on the CPU, wide 3x3 convolutions take Winograd's form.
    """

    def forward(self, x: Tensor) -> Tensor:
        # MPS keeps its own layout, since nothing is known of a gain there.
        if is_recording() or x.is_mps or x.dim() != 4 or x.numel() == 0:
            return super().forward(x)
        if (
            suits_cpu_form(x)
            and (self.kernel_size, self.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
            and self.stride == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
        ):
            return same_size_conv(x, self.weight, self.bias)
        if x.is_cpu and x.shape[3] == 1 and self.stride != (1, 1):
            # In bf16, oneDNN leaves part of such a map's weight gradient unwritten.
            with without_autocast(x):
                return super().forward(x.to(self.weight.dtype))
        return super().forward(x.contiguous(memory_format=torch.channels_last))
