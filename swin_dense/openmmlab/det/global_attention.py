"""HTC++'s one layer of global self-attention, between the backbone and the feature pyramid."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.necks import FPN
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import StochasticDepth

from ...backbone.fast.torch_steps import without_cudnn_attention

_HEAD_WIDTH = 32


class GlobalBlock(nn.Module):
    """A pre-norm transformer block over all positions of a map, then a LayerNorm."""

    def __init__(self, width: int, drop_path_rate: float) -> None:
        super().__init__()
        self.num_heads = max(width // _HEAD_WIDTH, 1)
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.norm_out = nn.LayerNorm(width)
        self.drop_path = StochasticDepth(drop_path_rate, mode="row")
        for layer in (self.qkv, self.proj, self.fc1, self.fc2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, feature_map: Tensor) -> Tensor:
        x = feature_map.flatten(2).transpose(1, 2)  # (B, H * W, C)
        x = x + self.drop_path(self._attend(self.norm1(x)))
        x = x + self.drop_path(self.fc2(F.gelu(self.fc1(self.norm2(x)))))
        return self.norm_out(x).transpose(1, 2).reshape(feature_map.shape)

    def _attend(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, self.num_heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        with without_cudnn_attention():  # which would build a plan for each size of image
            mixed = F.scaled_dot_product_attention(query, key, value)  # (B, heads, H * W, D)
        return self.proj(mixed.transpose(1, 2).flatten(2))


@MODELS.register_module()
class GlobalAttentionFPN(FPN):
    """mmdet's FPN, with its arguments and parameter names, after a `GlobalBlock` on the top map."""

    def __init__(self, in_channels: list[int], drop_path_rate: float = 0.0, **kwargs: Any) -> None:
        super().__init__(in_channels=in_channels, **kwargs)
        self.global_block = GlobalBlock(in_channels[-1], drop_path_rate)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return super().forward([*inputs[:-1], self.global_block(inputs[-1])])
