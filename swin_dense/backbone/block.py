"""The Swin block: its parameters, and the choice of how to compute it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.modes import is_recording, is_stock, matmul_dtype, on_accelerator
from .attention import WindowAttention
from .fast import Settings, Weights
from .fast.accelerator import Steps, accelerator_block
from .fast.cpu_block import cpu_block
from .fast.torch_steps import TorchSteps
from .options import BlockOptions

_FUSED = (nn.LayerNorm, nn.Linear, nn.Linear) * 2  # the types of each branch's layers


class Mlp(nn.Module):
    def __init__(self, width: int, options: BlockOptions) -> None:
        super().__init__()
        hidden = int(width * options.mlp_ratio)
        self.fc1 = nn.Linear(width, hidden)
        self.act = options.activation()
        self.fc2 = nn.Linear(hidden, width)
        self.drop = nn.Dropout(options.drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class Block(nn.Module):
    """(B, H, W, C) -> (B, H, W, C): a branch that mixes tokens, then an MLP.

    A variant sets the class attributes. Its mixer takes (width, num_heads, shifted, options).
    """

    mixer_type: Callable[[int, int, bool, BlockOptions], nn.Module]
    mixer_name = "attn"
    post_norm = False  # True: each norm follows its branch

    def __init__(
        self, width: int, num_heads: int, shifted: bool, drop_path: float, options: BlockOptions
    ) -> None:
        super().__init__()
        self.backend = options.backend
        self.with_cp = options.with_cp
        self.drop_path = drop_path
        self.norm1: Any = options.norm(width)
        self.add_module(self.mixer_name, type(self).mixer_type(width, num_heads, shifted, options))
        self.norm2: Any = options.norm(width)
        self.mlp = Mlp(width, options)

    def adjust_initial_weights(self) -> None:
        """A variant's hook, called after every linear layer and position table is initialised."""

    def forward(self, x: Tensor) -> Tensor:
        mask = self._draw_drop_path_mask(x)
        compute: Callable[[Tensor, Tensor | None], Tensor] = self._layer_by_layer
        if fusable := self._fusable_layers(x):
            backend = fusable[0].backend_for(x)
            if backend != "triton" and not on_accelerator(x):
                return cpu_block(x, mask, *self._settings_and_weights(x, *fusable), self.with_cp)
            compute = partial(self._on_accelerator, backend, fusable)
        if self.with_cp and torch.is_grad_enabled():
            return checkpoint(compute, x, mask, use_reentrant=False)
        return compute(x, mask)

    def _layer_by_layer(self, x: Tensor, drop_path_mask: Tensor | None) -> Tensor:
        branches = (self.norm1, getattr(self, self.mixer_name)), (self.norm2, self.mlp)
        for i, (norm, layer) in enumerate(branches):
            branch = norm(layer(x)) if self.post_norm else layer(norm(x))
            if drop_path_mask is not None:
                branch = branch * drop_path_mask[i, :, None, None, None]
            x = x + branch
        return x

    def _on_accelerator(
        self, backend: str, fusable: tuple, x: Tensor, drop_path_mask: Tensor | None
    ) -> Tensor:
        settings, weights = self._settings_and_weights(x, *fusable)
        steps: Callable[[Settings, torch.device], Steps] = TorchSteps
        if backend == "triton":
            from .fast.triton_steps import TritonSteps

            steps = TritonSteps
        return accelerator_block(x, drop_path_mask, settings, weights, steps(settings, x.device))

    def _settings_and_weights(
        self, x: Tensor, attn: WindowAttention, *layers: Any
    ) -> tuple[Settings, Weights]:
        batch, height, width, _ = x.shape
        window, shift = attn.geometry(height, width)
        tensors = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        weights = Weights(attn.table_for(window), attn.logit_scale_per_head(), *tensors)
        if (bias := attn.added_qkv_bias()) is not None:
            weights = weights._replace(qkv_bias=bias)
        geometry = (batch, height, width), attn.num_heads, window, shift, attn.scale
        eps = layers[0].eps, layers[3].eps
        return Settings(*geometry, self.post_norm, eps, matmul_dtype(weights.qkv)), weights

    def _fusable_layers(self, x: Tensor) -> tuple | None:
        """The attention module, then the layers in the order of `Weights`, or None.

        The fused form reads the layers' weights and never calls them. It is therefore ruled out
        by a layer that is hooked, replaced or not the paper's, and by active dropout.
        """
        if self.backend == "reference" or is_recording():
            return None
        # A fake tensor is of a subclass. Its indices would be fake too, and end up in the caches.
        if type(x) not in (Tensor, nn.Parameter) or not x.numel():
            return None
        attn, mlp = getattr(self, self.mixer_name), self.mlp
        is_attention = type(attn).forward is WindowAttention.forward
        if not (is_attention and is_stock(attn, type(attn)) and is_stock(mlp, Mlp)):
            return None
        for drop in (attn.attn_drop, attn.proj_drop, mlp.drop):
            if not is_stock(drop, nn.Dropout) or (drop.training and drop.p):
                return None
        layers = self.norm1, attn.qkv, attn.proj, self.norm2, mlp.fc1, mlp.fc2
        exact_gelu = is_stock(act := mlp.act, nn.GELU) and act.approximate == "none"
        return (attn, *layers) if exact_gelu and all(map(is_stock, layers, _FUSED)) else None

    def _draw_drop_path_mask(self, x: Tensor) -> Tensor | None:
        """(2, B): the factor of each branch and image, 0 or 1 / the chance of being kept."""
        if not self.training or not self.drop_path:
            return None
        kept = torch.rand(2, x.shape[0], device=x.device).ge_(self.drop_path)
        return kept.div_(1 - self.drop_path).to(x.dtype)

    def extra_repr(self) -> str:
        return f"drop_path={self.drop_path:.3g}, backend={self.backend!r}"
