"""When checkpoints are written and removed. A new file is whole before an old one goes."""

import contextlib
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook

from ...errors import CheckpointError, ConfigError
from ...outputs import atomic_file
from ...weights.checkpoint import read_checkpoint
from ...weights.folders import list_checkpoints


def save_latest(runner: Any, name: str, meta: dict[str, int], keep: int, **options: Any) -> Path:
    """Write a checkpoint, point `last_checkpoint` to it, and keep the latest `keep`, or all."""
    folder = Path(runner.work_dir)
    if is_main_process():
        runner.save_checkpoint(runner.work_dir, name, meta=meta, **options)
        with atomic_file(folder / "last_checkpoint") as file:
            file.write(bytes(folder / name))
        # Two at least, so that there is one to fall back on.
        for old in list_checkpoints(folder)[max(keep, 2) :] if keep > 0 else []:
            old.unlink()
    return folder / name


class SafeCheckpointHook(CheckpointHook):
    """Takes CheckpointHook's settings. What is kept is read from the folder, not remembered."""

    def before_train(self, runner: Any) -> None:
        if self.out_dir or self.filename_tmpl not in ("epoch_{}.pth", "iter_{}.pth"):
            raise ConfigError(
                "The checkpoint hook's `out_dir` and `filename_tmpl` would hide checkpoints from "
                "--resume. Remove them, and choose the folder with --work-dir."
            )
        super().before_train(runner)
        self._best: dict[str, tuple[float, Path]] = {}
        for path in Path(runner.work_dir).glob("best_*.pth") if is_main_process() else ():
            with contextlib.suppress(CheckpointError, KeyError):
                key, score = read_checkpoint(path).meta["best"]
                self._best[key] = score, path

    def _save_checkpoint_with_step(self, runner: Any, step: int, meta: dict[str, int]) -> None:
        if not getattr(runner.train_loop, "diverging", False):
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
            score, (best, old) = float(metrics[key]), self._best.get(key, (None, None))
            if best is None or self.is_better_than[key](score, best):
                path = Path(runner.work_dir, f"best_{key}_{step}".replace("/", "_"))
                meta = dict(epoch=runner.epoch, iter=runner.iter, best=(key, score))
                runner.save_checkpoint(runner.work_dir, path.name, save_optimizer=False, meta=meta)
                self._best[key] = score, path
                if old and old != path:
                    old.unlink(missing_ok=True)
