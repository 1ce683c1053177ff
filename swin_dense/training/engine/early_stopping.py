"""mmengine's EarlyStoppingHook, with a count that survives resuming."""

import logging
import math
from typing import Any

from mmengine.hooks import EarlyStoppingHook

from ...errors import ConfigError
from ...messages import option

_log = logging.getLogger("swin_dense")


class ResumableEarlyStoppingHook(EarlyStoppingHook):
    """Keeps the scores, not the count. A resumed run repeats a validation, and may wait longer."""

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
                f"{validations}. The most often is {more_often}."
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
