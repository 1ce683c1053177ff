"""mmengine's EMAHook, safe to interrupt. A checkpoint's `state_dict` holds the average."""

import logging
from typing import Any

import torch
from mmengine.hooks import EMAHook
from mmengine.model import MomentumAnnealingEMA
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

_log = logging.getLogger("swin_dense")


class _BatchedAnnealingEMA(MomentumAnnealingEMA):
    """The same average in a few launches, instead of one for each tensor."""

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        steps = int(self.steps)  # on the host
        if not steps or self.interval != 1 or not self.update_buffers:
            return super().update_parameters(model)
        source = model.state_dict()
        names = [name for name, tensor in source.items() if tensor.is_floating_point()]
        average = get_ema_multi_avg_fn(1 - max(self.momentum, self.gamma / (self.gamma + steps)))
        average([self.avg_parameters[n] for n in names], [source[n] for n in names], steps)
        self.steps += 1


class AveragingHook(EMAHook):
    _average_in_model = False

    def before_run(self, runner: Any) -> None:
        if self.ema_cfg["type"] == "MomentumAnnealingEMA":
            self.ema_cfg["type"] = _BatchedAnnealingEMA
        super().before_run(runner)

    def before_val_epoch(self, runner: Any) -> None:
        self._use_average(True)

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self._use_average(False)

    def after_train(self, runner: Any) -> None:
        self._use_average(True)  # whoever takes the model from here gets what was validated

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._use_average(False)  # a signal may have ended the validation
        super().before_save_checkpoint(runner, checkpoint)
        if "optimizer" not in checkpoint:  # nothing can resume from it
            del checkpoint["ema_state_dict"]

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if runner.cfg.get("resume"):  # otherwise, the first step copies the model
            super().after_load_checkpoint(runner, checkpoint)

    def _use_average(self, wanted: bool) -> None:
        if wanted != self._average_in_model:
            self._swap_ema_parameters()
            self._average_in_model = wanted


def drop_average(checkpoint: dict[str, Any]) -> None:
    """For resuming without EMA. The optimizer's own weights lie under `ema_state_dict`."""
    if raw := checkpoint.get("ema_state_dict"):
        weights = checkpoint["state_dict"]
        weights.update({name: raw.get(f"module.{name}", old) for name, old in weights.items()})
        _log.warning("The checkpoint has averaged weights (EMA), and this run drops them.")
