"""An optimizer under which new heads learn in fewer steps than under AdamW.

Muon (Keller Jordan and others, 2024) moves a weight matrix equally far in every direction that its
momentum spans, where a few directions dominate AdamW's update. torch's own `Muon` needs torch 2.9,
takes no convolutions, and cannot skip a step without making the host wait for the device.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor
from torch.optim import AdamW

# Five rounds of a x + b x^3 + c x^5 take each singular value from 0.002 up to between 0.7 and 1.2.
_A, _B, _C = 3.4445, -4.775, 2.0315
# Taller matrices go in blocks. Whole, Mask R-CNN's box head would add a third to a step on a CPU.
_BLOCK_ROWS = 256


@OPTIMIZERS.register_module()
class MuonAdamW(AdamW):
    """AdamW, but Muon for the groups that have `muon=True`, whose parameters are matrices.

    `paramwise_cfg.muon_layers` marks those groups. Muon shares AdamW's rate, first beta and weight
    decay, and `muon_rms` is the root mean square of its update at a rate of 1.
    """

    def __init__(self, params: Any, muon_rms: float = 0.6, **settings: Any) -> None:
        super().__init__(params, **settings)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("muon", False)
            group.setdefault("muon_rms", muon_rms)

    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        for group in (group for group in groups if group["muon"]):
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update_matrices(weights, group)
        return loss

    @torch.no_grad()
    def _update_matrices(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Weights of one shape are stacked, so that they share each kernel launch."""
        for weight in weights:
            if not self.state[weight]:  # AdamW's loader expects a `step` in every state
                self.state[weight] = dict(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        stored = [self.state[weight]["exp_avg"] for weight in weights]
        beta, before = group["betas"][0], torch.stack(stored)
        gradient = torch.stack([weight.grad for weight in weights])
        momentum = gradient.lerp(before, beta)
        nesterov = gradient.lerp(momentum, beta).flatten(2)
        if nesterov.shape[1] % _BLOCK_ROWS == 0:
            nesterov = nesterov.reshape(-1, _BLOCK_ROWS, nesterov.shape[2])
        update = orthogonalise(nesterov) * (group["muon_rms"] * math.sqrt(max(nesterov.shape[1:])))
        update = update.reshape(gradient.shape).add(
            torch.stack(weights), alpha=group["weight_decay"]
        )
        if (found_inf := getattr(self, "found_inf", None)) is not None:  # as fused AdamW reads it
            skip = found_inf.bool()
            momentum, update = before.where(skip, momentum), update.masked_fill(skip, 0)
        torch._foreach_copy_(stored, momentum.unbind())
        torch._foreach_add_(weights, update.unbind(), alpha=-group["lr"])


def orthogonalise(matrices: Tensor) -> Tensor:
    """(n, rows, columns) matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:  # the smaller Gram matrix is cheaper
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    # A round multiplies by a polynomial of the Gram matrix, so rounds can be composed on that small
    # matrix alone. All five at once would amplify TF32's rounding until it diverges.
    for rounds in (2, 3):
        gram = x @ x.mT
        product = factor = _polynomial(gram)
        for _ in range(rounds - 1):
            gram = factor @ gram @ factor
            factor = _polynomial(gram)
            product = factor @ product
        x = product @ x
    return x


def _polynomial(gram: Tensor) -> Tensor:
    result = gram.baddbmm(gram, gram, beta=_B, alpha=_C)
    result.diagonal(dim1=1, dim2=2).add_(_A)
    return result
