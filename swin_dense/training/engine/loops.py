"""mmengine's two training loops, able to stop and to start again at any step."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, is_main_process
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop

from ...checkpoints import list_checkpoints
from ...errors import Stopped, TrainingError
from ...messages import option
from .step import Stepper, StepResult

_log = logging.getLogger("swin_dense")

_MAX_BAD_STEPS = 8  # in a row
_IMAGES_NAMED = 8


class _ResumableLoop:
    """What the two loops share. `runner.iter` counts optimizer steps.

    A step's result is checked after the next step is launched, so that the device stays busy. It is
    checked at once before anything that depends on it: a log line, a checkpoint, a validation or
    the end of the run. All ranks check at the same points.
    """

    runner: Any
    val_begin: int
    val_interval: int
    _iter: int
    max_iters: int
    stop_training: bool
    stop_reason = "a hook asked for it"  # set together with `stop_training`
    _bad_steps = 0
    _first_bad = ""
    _stop_signal = 0
    _unchecked: tuple[int, StepResult] | None = None  # a step's number and its result

    def is_diverging(self) -> bool:
        """True after two failed steps in a row. Such weights must not replace good checkpoints."""
        self.check_last_step()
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
        self.check_last_step()
        self._unchecked = self._iter + 1, result
        if not runner.distributed:  # otherwise, all ranks learn of it from a step's result
            self._stop_signal = runner.stop_request.signal
        stop_signal = self._stop_signal
        if stop_signal or self._iter + 1 == self.max_iters:
            self.check_last_step(ends_run=True)
        runner.call_hook("after_train_iter", **where, outputs=result)
        self._iter += 1
        if stop_signal:
            raise Stopped(stop_signal)

    def check_last_step(self, ends_run: bool = False) -> None:
        """Wait for the latest step's losses, log them, and stop a run that has diverged."""
        if self._unchecked is None:
            return
        (step, result), self._unchecked = self._unchecked, None
        for name, value in result.items():
            self.runner.message_hub.update_scalar(f"train/{name}", value)
        self._stop_signal = self._stop_signal or result.stop_signal
        self._bad_steps = self._bad_steps + 1 if result.failed else 0
        if self._bad_steps == 1:
            images = [name for each in all_gather_object(result.suspect_images()) for name in each]
            self._first_bad = f"step {step}, on {', '.join(images[:_IMAGES_NAMED])}"
            _log.warning(f"The loss or its gradient is non-finite at {self._first_bad}: skipped.")
        limit = min(step, 2) if ends_run else _MAX_BAD_STEPS
        if self._bad_steps >= limit:
            saved = list_checkpoints(Path(self.runner.work_dir))
            message = (
                f"The loss has been non-finite (NaN or infinite) since {self._first_bad}.\n"
                + (f"The last good checkpoint is {saved[0]}. " if saved else "")
                + f"Lower {option('lr')}, use {option('amp', 'bf16')} or {option('amp', 'off')}, "
                + "and look at those images' labels."
            )
            raise TrainingError(message if is_main_process() else "")

    def _validate_if_due(self, done: int, total: int) -> None:
        due = done >= max(1, self.val_begin) and (done % self.val_interval == 0 or done >= total)
        if due and self.runner.val_loop is not None and not self.is_diverging():
            self.runner.val_loop.run()


class StepLoop(_ResumableLoop, IterBasedTrainLoop):
    def _train(self) -> None:
        self.runner.call_hook("before_train_epoch")
        with contextlib.closing(self.dataloader.from_step(self._iter)) as steps:
            while True:
                # Validation comes first, since a resumed run may have been killed during it.
                self._decide_current_val_interval()
                self._validate_if_due(self._iter, self.max_iters)
                if self._iter >= self.max_iters or self.stop_training:
                    break
                self.runner.model.train()
                self._step(self._iter, next(steps))
        self.runner.call_hook("after_train_epoch")


class EpochLoop(_ResumableLoop, EpochBasedTrainLoop):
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
