"""Shows how a run is going, and keeps the history that the report plots."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..evaluation.scores import plain_scores, score_line
from ..progress import Progress
from .history import append_history, rewind_history

_log = logging.getLogger("swin_dense")


class ProgressHook(Hook):
    """For rank 0 only."""

    priority = "LOW"

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._losses: list[float] = []
        self._unread: list[Mapping[str, float]] = []
        self._meters: dict[str, Progress] = {}

    def before_train(self, runner: Runner) -> None:
        rewind_history(Path(runner.work_dir), runner.iter)
        self._meters["train"] = Progress("step", runner.max_iters, runner.iter)

    def after_train_iter(self, runner: Runner, *_: Any, outputs: Any = None, **__: Any) -> None:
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

    def after_train(self, runner: Runner) -> None:
        self._meters.pop("train").close()

    def _before_epoch(self, runner: Runner, mode: str = "train") -> None:
        if mode != "train":
            batches = len(runner.val_dataloader if mode == "val" else runner.test_dataloader)
            self._meters[mode] = Progress("evaluating", batches)

    def _after_iter(self, runner: Runner, batch_idx: int, *_: Any, mode: str, **__: Any) -> None:
        self._meters[mode].show(batch_idx + 1)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._meters.pop("val").close()
        scores = plain_scores(metrics or {})
        append_history(Path(runner.work_dir), step=runner.iter, metrics=scores)
        if runner.iter < runner.max_iters:  # the last scores end the run's output
            _log.info(f"step {runner.iter}: {score_line(scores)}")

    def after_test_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._meters.pop("test").close()

    def close(self) -> None:
        """Clear any bar that an error or a signal has left on the screen."""
        while self._meters:
            self._meters.popitem()[1].close()
