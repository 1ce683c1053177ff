"""The hooks that the engine puts in place of mmengine's, and those that it adds."""

import copy
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mmengine.dist import all_reduce, broadcast, broadcast_object_list, collect_results
from mmengine.hooks import EarlyStoppingHook, EMAHook, Hook, RuntimeInfoHook
from mmengine.model import MomentumAnnealingEMA
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ...config.tiling import load_tiles
from ...config.walk import innermost_dataset, type_name
from ...errors import ConfigError, Stopped
from ...evaluation.scores import plain_scores, score_line
from ...messages import option
from ...openmmlab.findings import findings_of
from ...progress import Progress
from ..history import append_history, rewind_history
from .batches import VALIDATION, reseed
from .checkpoints import add_thresholds
from .step import running_statistics

_log = logging.getLogger("swin_dense")


class LateLossesInfoHook(RuntimeInfoHook):
    def after_train_iter(self, *_: Any, **__: Any) -> None:
        """Reading the losses now would wait for the device. The loop logs them a step later."""


class ShareStatisticsHook(Hook):
    """Plain BN has statistics of its own on each rank. Checkpoints hold those of rank 0."""

    priority = "LOWEST"  # after EMA has put its own in place

    def before_val_epoch(self, runner: Any) -> None:
        for buffer in running_statistics(runner.model):
            broadcast(buffer)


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
    """mmengine's EMAHook, safe to interrupt. A checkpoint's `state_dict` holds the average."""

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


class ResumableEarlyStoppingHook(EarlyStoppingHook):
    """mmengine's EarlyStoppingHook, with a count that survives resuming.

    It stores the scores and counts them again, because a resumed run repeats its last validation
    and may have another patience.
    """

    best_score: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._worst = self.best_score
        self._scores: dict[int, float] = {}  # by the epochs, or else the steps, done

    def before_train(self, runner: Any) -> None:
        length = runner.max_epochs if runner.counts_epochs else runner.max_iters
        validations = math.ceil(length / runner.val_interval)
        if validations <= self.patience + 1 and self.stopping_threshold is None:
            more_often = option("cfg_options", {"train_cfg.val_interval": 1})
            _log.warning(
                f"A patience of {self.patience} validations cannot shorten a run that has only "
                f"{validations}. {more_often} validates more often."
            )

    def after_val_epoch(self, runner: Any, metrics: dict[str, Any]) -> None:
        if self.monitor not in metrics:
            fault = f"Early stopping watches {self.monitor}, which is none of {', '.join(metrics)}."
            if self.strict:
                raise ConfigError(fault)
            _log.warning(fault)
            return
        done = runner.epoch if runner.counts_epochs else runner.iter
        self._scores[done] = score = float(metrics[self.monitor])
        self.best_score, self.wait_count = self._worst, 0
        stops = [self._check_stop_condition(each)[0] for each in self._scores.values()]
        if stops[-1]:
            runner.train_loop.stop_training = True
            runner.train_loop.stop_reason = (
                f"{self.monitor} has not risen above {self.best_score:.4g}"
                if self.rule == "greater"
                else f"{self.monitor} has not fallen below {self.best_score:.4g}"
            ) + f" in {self.wait_count} validation(s)"
            if self.wait_count < self.patience:  # the threshold is met, or the score is NaN
                runner.train_loop.stop_reason = f"{self.monitor} is {score:.4g}"

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        checkpoint.setdefault("early_stopping", {})[self.monitor] = self._scores

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if runner.cfg.get("resume"):
            self._scores = dict(checkpoint.get("early_stopping", {}).get(self.monitor, {}))


class ValidationHook(Hook):
    """Lets a signal interrupt a validation, and hands its results to the runner."""

    priority = "VERY_HIGH"

    def after_val_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        # Ranks can only agree if each has the same number of batches.
        if getattr(runner.val_dataloader.sampler, "round_up", not runner.distributed):
            signal = torch.tensor(runner.stop_request.signal)
            all_reduce(signal, "max")
            if signal:
                raise Stopped(int(signal))

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        runner.metrics = dict(metrics or {})
        findings = findings_of(runner.val_evaluator)
        runner.thresholds = {runner.iter: findings.thresholds} if findings else {}
        if findings and findings.thresholds:
            add_thresholds(runner, findings.thresholds)


class ProgressHook(Hook):
    """Shows how a run is going, and keeps the history that the report plots. For rank 0 only."""

    priority = "LOW"

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._losses: list[float] = []
        self._unread: list[Mapping[str, float]] = []
        self._meters: dict[str, Progress] = {}

    def before_train(self, runner: Any) -> None:
        rewind_history(Path(runner.work_dir), runner.iter)
        self._meters["train"] = Progress("step", runner.max_iters, runner.iter)

    def after_train_iter(self, runner: Any, *_: Any, outputs: Any = None, **__: Any) -> None:
        step = runner.iter + 1
        due = step % self._interval == 0 or step == runner.max_iters
        self._unread.append(outputs)
        # Reading this step's loss waits for the device, so the bar shows the steps before it.
        while len(self._unread) > (0 if due or not self._losses else 1):
            if math.isfinite(loss := self._unread.pop(0)["loss"]):
                self._losses.append(loss)
        loss = fmean(self._losses or [math.nan])
        self._meters["train"].show(step, f"loss {loss:.4f}", line=due)
        if due and self._losses:
            append_history(Path(runner.work_dir), step=step, loss=loss)
            self._losses.clear()

    def after_train(self, runner: Any) -> None:
        self._meters.pop("train").close()

    def _before_epoch(self, runner: Any, mode: str = "train") -> None:
        if mode != "train":
            batches = len(runner.val_dataloader if mode == "val" else runner.test_dataloader)
            self._meters[mode] = Progress("evaluating", batches)

    def _after_iter(self, runner: Any, batch_idx: int, *_: Any, mode: str, **__: Any) -> None:
        self._meters[mode].show(batch_idx + 1)

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self._meters.pop("val").close()
        scores = plain_scores(metrics or {})
        append_history(Path(runner.work_dir), step=runner.iter, metrics=scores)
        if runner.iter < runner.max_iters:  # the last scores end the run's output
            _log.info(f"step {runner.iter}: {score_line(scores)}")

    def after_test_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        self._meters.pop("test").close()

    def close(self) -> None:
        """Clear any bar that an error or a signal has left on the screen."""
        while self._meters:
            self._meters.popitem()[1].close()


@torch.no_grad()
def mean_loss(model: Any, loader: Any) -> float:
    """A pass of its own in evaluation mode, which changes neither the metrics nor the training."""
    losses = []
    for index, batch in zip(loader.sampler, loader, strict=True):
        reseed(0, VALIDATION, index)  # the same anchors and RoIs are sampled every time
        model.training = True  # DETRs make their loss's inputs only then. No layer is affected
        try:
            terms = model._run_forward(model.data_preprocessor(batch, True), mode="loss")
        finally:
            model.training = False
        losses.append(float(model.parse_losses(terms)[0]))
    gathered = [collect_results(losses, len(loader.dataset), "gpu")]
    broadcast_object_list(gathered)
    return fmean(gathered[0])


def val_loss_loader(cfg: Any) -> dict:
    """Validation's images and size, with the labels loaded first, as training loads them."""
    loader = copy.deepcopy(cfg.val_dataloader)
    dataset = innermost_dataset(loader)
    training = innermost_dataset(cfg.train_dataloader)["pipeline"]
    dataset["pipeline"] = [
        *(step for step in training if type_name(step).startswith("Load")),
        *(step for step in dataset["pipeline"] if not type_name(step).startswith("Load")),
    ]
    loader.update(batch_size=1, persistent_workers=False)
    if cfg.get("tile"):
        load_tiles(loader, cfg)
    return loader
