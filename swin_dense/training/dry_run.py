"""How long a run would take, measured on its first few steps."""

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook

from ..config.model import set_backbone_weights
from .engine.runner import DenseRunner

_BATCHES = 6  # the first two pay for starting workers and for allocating memory


class _Measured(Exception):
    """Ends a loop without the checkpoint that stopping it in good order would write."""


class _Stopwatch(Hook):
    def __init__(self) -> None:
        self._times: list[float] = []

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        torch.ones(1, device=runner.cfg.device).item()  # waits for the device
        self._times.append(time.perf_counter())
        if len(self._times) > _BATCHES:
            raise _Measured

    after_val_iter = after_train_iter

    def seconds_per_batch(self, loop: Callable[[], Any]) -> float:
        self._times = [time.perf_counter()]
        with contextlib.suppress(_Measured):
            loop()
        gaps = [later - earlier for earlier, later in pairwise(self._times)]
        return statistics.median(gaps[2:] or gaps[-1:])


def estimate_time(cfg: Config) -> str:
    """Run a few steps from random weights in `cfg.work_dir`, and return the estimate in words."""
    cfg = copy.deepcopy(cfg)
    cfg.update(load_from=None, log_to=None, custom_hooks=None)
    cfg.default_hooks = dict(cfg.get("default_hooks") or {}, checkpoint=None)
    cfg.default_hooks.pop("early_stopping", None)
    set_backbone_weights(cfg.model, None)
    runner, stopwatch = DenseRunner.from_cfg(cfg), _Stopwatch()
    runner.register_hook(stopwatch)
    loop = runner.train_loop
    steps = loop.max_iters
    validations = math.ceil((cfg.train_cfg.get("max_epochs") or steps) / loop.val_interval)
    loop.val_begin = math.inf
    step = stopwatch.seconds_per_batch(runner.train)
    validation = 0.0
    if runner.val_loop is not None:
        validation = stopwatch.seconds_per_batch(runner.val_loop.run) * len(runner.val_dataloader)
    total = timedelta(seconds=round(steps * step + validations * validation))
    return (
        f"about {total}: {steps:,} steps of {step:.2f} s, and {validations} validation(s) of "
        f"{validation:.0f} s"
    )
