"""When checkpoints are written and removed, and what resuming needs beyond the weights.

A new file is whole before an old one goes.
"""

import contextlib
import logging
import math
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook

from ...checkpoints import (
    Checkpoint,
    list_checkpoints,
    read_checkpoint,
    to_plain,
    write_checkpoint,
)
from ...config.walk import value_at
from ...errors import CheckpointError, ConfigError
from ...messages import option
from ...outputs import atomic_file

_log = logging.getLogger("swin_dense")


def save_latest(runner: Any, name: str, meta: dict[str, int], keep: int, **options: Any) -> Path:
    """Write a checkpoint, point `last_checkpoint` to it, and keep the latest `keep`, or all."""
    folder = Path(runner.work_dir)
    if is_main_process():
        runner.save_checkpoint(runner.work_dir, name, meta=meta, **options)
        with atomic_file(folder / "last_checkpoint") as file:
            file.write(bytes(folder / name))
        others = [path for path in list_checkpoints(folder) if path.name != name]
        for old in others[keep - 1 :] if keep > 0 else []:
            old.unlink()
    return folder / name


def add_thresholds(runner: Any, thresholds: dict[str, Any]) -> None:
    """A step's checkpoint is saved before its validation, which may fail or be killed."""
    names = [f"iter_{runner.iter}.pth", *[f"epoch_{runner.epoch}.pth"] * runner.counts_epochs]
    for path in filter(Path.is_file, (Path(runner.work_dir, name) for name in names)):
        saved: Any = read_checkpoint(path)
        if saved.validation != thresholds:
            parts = ("state_dict", "classes", "task", "config", "meta", "extra")
            write_checkpoint(path, **{p: getattr(saved, p) for p in parts}, validation=thresholds)


class SafeCheckpointHook(CheckpointHook):
    """Takes CheckpointHook's settings. What is kept is read from the folder, not remembered."""

    def before_train(self, runner: Any) -> None:
        if self.out_dir or self.filename_tmpl not in ("epoch_{}.pth", "iter_{}.pth"):
            raise ConfigError(
                "The checkpoint hook's `out_dir` and `filename_tmpl` would hide checkpoints from a "
                f"resumed run. Remove them, and choose the folder with {option('work_dir')}."
            )
        super().before_train(runner)
        self._best: dict[str, list[tuple[float, Path]]] = {}  # by score; a kill may leave two
        for path in Path(runner.work_dir).glob("best_*.pth") if is_main_process() else ():
            with contextlib.suppress(CheckpointError, KeyError):
                meta = read_checkpoint(path).meta
                key, score = meta["best"]
                names = (_best_name(key, f"{unit}_{meta[unit]}.pth") for unit in ("epoch", "iter"))
                if path.name in names and math.isfinite(score):  # a renamed copy is the user's
                    self._best.setdefault(key, []).append((score, path))

    @property
    def best_checkpoint(self) -> Path | None:
        """By the first key of `save_best`, whatever an earlier run in the folder went by."""
        best = self._best_by(self.key_indicators[0]) if self.save_best else None
        return best[1] if best else None

    def _best_by(self, key: str) -> tuple[float, Path] | None:
        saved = self._best.get(key)
        return (max if self.is_better_than[key](1, 0) else min)(saved) if saved else None

    def _save_checkpoint_with_step(self, runner: Any, step: int, meta: dict[str, int]) -> None:
        if not runner.train_loop.is_diverging():
            name = self.filename_tmpl.format(step)
            options = dict(save_optimizer=self.save_optimizer)
            self.last_ckpt = str(save_latest(runner, name, meta, self.max_keep_ckpts, **options))

    def _save_best_checkpoint(self, runner: Any, metrics: dict[str, Any]) -> None:
        if not self.save_best or not is_main_process():
            return
        if "auto" in self.key_indicators:
            self._init_rule(self.rules, [next(iter(metrics))])
        step = self.filename_tmpl.format(runner.epoch if self.by_epoch else runner.iter)
        for key in self.key_indicators:
            if key not in metrics:
                raise ConfigError(
                    f"The checkpoint hook's save_best={key!r} is none of the scores, which are "
                    f"{', '.join(metrics)}."
                )
            score, best = float(metrics[key]), self._best_by(key)
            # On a tie, the model that has trained longer wins.
            if math.isfinite(score) and not (best and self.is_better_than[key](best[0], score)):
                path = Path(runner.work_dir, _best_name(key, step))
                meta = dict(epoch=runner.epoch, iter=runner.iter, best=(key, score))
                runner.save_checkpoint(runner.work_dir, path.name, save_optimizer=False, meta=meta)
                for old in {old for _, old in self._best.get(key, ())} - {path}:
                    old.unlink(missing_ok=True)
                self._best[key] = [(score, path)]


def _best_name(key: str, step: str) -> str:
    return f"best_{key}_{step}".replace("/", "_")


def training_state(runner: Any) -> dict[str, Any]:
    """The optimizer and the schedule, under mmengine's keys so that its Runner can resume too."""
    return dict(
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or ()],
        message_hub=dict(log_scalars={}, runtime_info={}, resumed_keys={}),
        loss_scaler=runner.precision.scaler.state_dict(),
        schedule=_schedule(runner),
    )


def restore_training_state(runner: Any, checkpoint: Checkpoint) -> None:
    state, loop, wrapper = checkpoint.extra, runner.train_loop, runner.optim_wrapper
    loop._epoch, loop._iter = _position(runner, checkpoint)
    fresh = [{k: v for k, v in group.items() if k != "params"} for group in wrapper.param_groups]
    schedule = _schedule(runner)
    before, now = (value_at(each, "optimizer.type") for each in (state["schedule"], schedule))
    regrouped = len(state["optimizer"]["param_groups"]) != len(wrapper.optimizer.param_groups)
    if before != now or regrouped:
        cause = f"is {before}, not {now}" if before != now else "groups the parameters otherwise"
        raise CheckpointError(
            f"Cannot resume from {checkpoint.path}: its optimizer {cause}. "
            f"Repeat that run's settings, or start a new run from it with {option('load_from')}."
        )
    wrapper.load_state_dict(dict(state["optimizer"]))
    if state["loss_scaler"]:
        runner.precision.scaler.load_state_dict(state["loss_scaler"])

    schedulers = runner.param_schedulers or ()
    if state["schedule"] == schedule and _rates(fresh) == _rates(wrapper.param_groups):
        for scheduler, saved in zip(schedulers, state["param_schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        return
    _log.warning("The schedule is not the checkpoint's. The run follows the new one.")
    for group, settings in zip(wrapper.param_groups, fresh, strict=True):
        group.update(settings)
    for step in range(1, loop._iter + 1):
        ends_epoch = (
            step % len(loop.dataloader) == 0 and step // len(loop.dataloader) <= loop._epoch
        )
        for scheduler in schedulers:
            if ends_epoch or not scheduler.by_epoch:
                scheduler.step()


def _schedule(runner: Any) -> dict[str, Any]:
    """Everything that decides the learning rate at each step."""
    cfg = runner.cfg
    return to_plain(
        dict(
            steps=runner.max_iters,
            steps_per_epoch=len(runner.train_dataloader) if runner.counts_epochs else None,
            schedulers=cfg.get("param_scheduler"),
            optimizer=cfg.optim_wrapper.get("optimizer"),
            lr_scale=runner.lr_scale,
        )
    )


def _rates(groups: list[dict[str, Any]]) -> list[float | None]:
    """Each group's learning rate and weight decay, before any scheduler changed them."""
    keys = ("lr", "weight_decay")
    return [group.get(f"initial_{key}", group.get(key)) for group in groups for key in keys]


def _position(runner: Any, checkpoint: Checkpoint) -> tuple[int, int]:
    """Epochs and steps done. With another batch size, the same share of the data is done."""
    epoch, step = checkpoint.meta["epoch"], checkpoint.meta["iter"]
    if not runner.counts_epochs:
        return 0, step
    now, before = len(runner.train_dataloader), checkpoint.extra["schedule"]["steps_per_epoch"]
    return (epoch, step * now // before) if before else (step // now, step)
