"""mmengine's two training loops, able to stop and to start again at any step."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop

from ...checkpoints import list_checkpoints
from ...errors import Stopped, TrainingError
from ...messages import option
from .step import Stepper

_log = logging.getLogger("swin_dense")

_MAX_BAD_STEPS = 8  # in a row
_IMAGES_NAMED = 8


class _Stepping:
    """What the two loops share. `runner.iter` counts optimizer steps."""

    runner: Any
    val_begin: int
    val_interval: int
    _iter: int
    max_iters: int
    stop_training: bool
    stop_reason = "a hook asked for it"  # set together with `stop_training`
    _bad_steps = 0
    _first_bad = ""

    @property
    def diverging(self) -> bool:
        """More than a stray overflow. Such weights must not push good checkpoints out."""
        return self._bad_steps > 1

    def run(self) -> Any:
        self._stepper = Stepper(self.runner)
        with self.runner.stop_request:
            self.runner.call_hook("before_train")
            try:
                self._train()
            except Stopped as stop:
                saved = self.runner.save_progress()
                message = (
                    f"Stopped after step {self._iter} of {self.max_iters}, and saved {saved}. "
                    f"To continue, run it again with {option('resume', True)}."
                )
                raise Stopped(stop.signal, message if is_main_process() else "") from None
            if self.stop_training and self._iter < self.max_iters:
                self._stop_early()
        self.runner.call_hook("after_train")
        return self.runner.model

    def _stop_early(self) -> None:
        runner = self.runner
        saved = runner.save_progress(epoch_is_done=runner.counts_epochs)
        runner.stopped_early = (
            f"Stopped early, after step {self._iter} of {self.max_iters}: {self.stop_reason}. "
            f"Saved {saved}."
        )
        if best := runner.best_checkpoint:
            runner.stopped_early += f" The best checkpoint is {best}."
        _log.info(runner.stopped_early)

    def _train(self) -> None:
        raise NotImplementedError

    def _step(self, batch_idx: int, batches: list[Any]) -> None:
        runner, where = self.runner, dict(batch_idx=batch_idx, data_batch=batches[0])
        runner.call_hook("before_train_iter", **where)
        result = self._stepper(batches)
        self._watch(result.bad_images, must_decide=bool(result.stop_signal))
        runner.call_hook("after_train_iter", **where, outputs=result.losses)
        self._iter += 1
        if result.stop_signal:
            raise Stopped(result.stop_signal)

    def _watch(self, bad_images: list[str] | None, must_decide: bool) -> None:
        if bad_images is None:
            self._bad_steps = 0
            return
        self._bad_steps += 1
        step = self._iter + 1
        if self._bad_steps == 1:
            self._first_bad = f"step {step}, on {', '.join(bad_images[:_IMAGES_NAMED])}"
            _log.warning(f"The loss or its gradient is non-finite at {self._first_bad}: skipped.")
        at_end = must_decide or step == self.max_iters
        if self._bad_steps == _MAX_BAD_STEPS or (at_end and (self.diverging or step == 1)):
            saved = list_checkpoints(Path(self.runner.work_dir))
            message = (
                f"The loss has been non-finite (NaN or infinite) since {self._first_bad}.\n"
                + (f"The last good checkpoint is {saved[0]}. " if saved else "")
                + f"Lower {option('lr')}, use {option('amp', 'bf16')} or no {option('amp')}, "
                + "and look at those images' labels."
            )
            raise TrainingError(message if is_main_process() else "")

    def _validate_if_due(self, done: int, total: int) -> None:
        due = done >= max(1, self.val_begin) and (done % self.val_interval == 0 or done >= total)
        if due and self.runner.val_loop is not None and not self.diverging:
            self.runner.val_loop.run()


class StepLoop(_Stepping, IterBasedTrainLoop):
    def _train(self) -> None:
        self.runner.call_hook("before_train_epoch")
        with contextlib.closing(self.dataloader.from_step(self._iter)) as steps:
            while True:
                # First, since a resumed run may have been killed while it validated.
                self._decide_current_val_interval()
                self._validate_if_due(self._iter, self.max_iters)
                if self._iter >= self.max_iters or self.stop_training:
                    break
                self.runner.model.train()
                self._step(self._iter, next(steps))
        self.runner.call_hook("after_train_epoch")


class EpochLoop(_Stepping, EpochBasedTrainLoop):
    def _train(self) -> None:
        while True:
            done = self._iter - self._epoch * len(self.dataloader)
            self._decide_current_val_interval()
            if done == 0:
                self._validate_if_due(self._epoch, self.max_epochs)
            if self._epoch >= self.max_epochs or self.stop_training:
                break
            self.runner.call_hook("before_train_epoch")
            self.runner.model.train()
            for batch_idx, batches in enumerate(self.dataloader.from_step(done, self._epoch), done):
                self._step(batch_idx, batches)
            self.runner.call_hook("after_train_epoch")
            self._epoch += 1
