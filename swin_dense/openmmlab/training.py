"""What a config may add to training: lower rates for early layers, and the validation loss."""

from collections.abc import Iterator
from typing import Any

from mmengine.hooks import Hook
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import HOOKS, OPTIM_WRAPPER_CONSTRUCTORS
from torch import Tensor, nn

from ..errors import ConfigError


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerRateConstructor(DefaultOptimWrapperConstructor):
    """Adds `backbone_lr_mult`, `layer_decay` and `muon_layers` to `paramwise_cfg`.

    They apply on top of its other settings. `muon_layers` names the modules, at any depth outside
    the backbone, whose weight matrices `MuonAdamW` updates by Muon.

    `custom_keys` can do none of this: only the longest key that matches a parameter applies, so
    "backbone" would bring back the weight decay that "norm" turns off.
    """

    def add_params(self, params: list[dict], module: Any, prefix: str = "", **kwargs: Any) -> None:
        super().add_params(params, module, prefix, **kwargs)
        if prefix:
            return
        factor = self.paramwise_cfg.get("backbone_lr_mult", 1.0)
        factors = dict.fromkeys(module.backbone.parameters(), factor)
        if (decay := self.paramwise_cfg.get("layer_decay", 1.0)) != 1:
            for depth, layer in enumerate(reversed([*_layers(module.backbone)]), 1):
                factors.update(dict.fromkeys(layer, factor * decay**depth))
        layers = set(self.paramwise_cfg.get("muon_layers", ()))
        matrices = {
            weight
            for name, weight in module.named_parameters()
            if weight.ndim > 1 and weight not in factors and layers & {*name.split(".")}
        }
        for group in params:
            group["lr"] = group.get("lr", self.base_lr) * factors.get(group["params"][0], 1.0)
            if group["params"][0] in matrices:
                group["muon"] = True


def _layers(backbone: nn.Module) -> Iterator[list[Tensor]]:
    """The stem, then each block. Merging goes with the block before it, output norms with none."""
    stages: Any = getattr(backbone, "stages", ())
    if not stages or not all(hasattr(stage, "blocks") for stage in stages):
        raise ConfigError(f"Layer-wise decay is for Swin, not for {type(backbone).__name__}.")
    stem = ("patch_embed.", "absolute_pos_embed")
    yield [parameter for name, parameter in backbone.named_parameters() if name.startswith(stem)]
    for stage in stages:
        for block in stage.blocks:
            merging = stage.downsample if block is stage.blocks[-1] else None
            yield [*block.parameters(), *(merging.parameters() if merging else ())]


@HOOKS.register_module()
class ValLossHook(Hook):
    """Logs the training loss on the validation images as `val_loss`. It needs our runner."""

    priority = "HIGHEST"  # ahead of the hooks that log the metrics

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        if metrics is not None:
            metrics["val_loss"] = runner.validation_loss()
