"""A whole training or test run, from the options to the files that it leaves."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.runner import Runner

from ..config.files import load_config
from ..errors import ConfigError
from ..outputs import claim_output
from ..weights.checkpoint import find_checkpoint, read_checkpoint
from ..weights.folders import list_checkpoints
from .console import CommandRunner, logging_to_file
from .final_config import fit_for_testing, fit_for_training
from .options import RunOptions, ScoreOptions, TrainOptions
from .pictures import ShowHook
from .processes import joined, on_first_process
from .progress import ProgressHook
from .remembered import recall
from .report import write_report
from .scores import plain_scores, score_line, write_scores
from .work_dir import claimed, find_resumable, go_on_from


@dataclass(frozen=True)
class Outcome:
    scores: dict[str, float]
    work_dir: Path
    checkpoint: Path | None
    report: Path | None

    def summary(self) -> str:
        lines = {
            "Scores:": score_line(self.scores),
            "Checkpoint:": self.checkpoint,
            "Metrics:": self.scores and self.work_dir / "metrics.json",
            "Report:": self.report,
        }
        return "\n".join(f"{label:<12}{value}" for label, value in lines.items() if value)


def train(options: TrainOptions) -> Outcome | None:
    """Train, then evaluate. Processes other than the first return None."""
    with joined(options.launcher), logging_to_file():
        cfg = _config_for(options)
        resume = options.cfg_options.get("resume", options.resume or cfg.get("resume"))
        with claimed(Path(cfg.work_dir), resume=bool(resume)):
            fit_for_training(cfg, options)
            if resume:
                _resume(cfg, options.resume)
            with _runner_for(cfg) as runner:
                runner.train()
        if not is_main_process():
            return None
        saved = list_checkpoints(Path(cfg.work_dir))
        checkpoint = find_checkpoint(cfg.work_dir) if saved else None
        return _conclude(runner, runner.val_loop, runner.metrics, checkpoint)


def score(options: ScoreOptions) -> Outcome | None:
    """Evaluate a checkpoint. Processes other than the first return None."""
    with joined(options.launcher), logging_to_file():
        cfg = _config_for(options)
        checkpoint = read_checkpoint(on_first_process(lambda: find_checkpoint(options.checkpoint)))
        on_first_process(lambda: claim_output(Path(cfg.work_dir)))
        fit_for_testing(cfg, recall(cfg, options, checkpoint), checkpoint)
        path = checkpoint.path
        del checkpoint  # the runner loads its own copy
        with _runner_for(cfg) as runner:
            if options.show_dir:
                runner.register_hook(ShowHook(options.show_dir))
            metrics = runner.test()
        return _conclude(runner, runner.test_loop, metrics, path) if is_main_process() else None


def _resume(cfg: Config, flag: str | None) -> None:
    """With nothing to resume, `load_from` still names the weights to start from."""
    work_dir = Path(cfg.work_dir)
    chosen = None if flag == "auto" else flag
    if flag is None and not list_checkpoints(work_dir):
        chosen = cfg.get("load_from")  # OpenMMLab's spelling: resume=True, load_from=FILE
    earlier = on_first_process(lambda: find_resumable(work_dir, chosen))
    cfg.resume = earlier is not None
    if earlier:
        go_on_from(cfg, earlier)


def _config_for(options: RunOptions) -> Config:
    cfg = load_config(options.config)
    if cfg.get("runner_type", "Runner") not in ("Runner", "DenseRunner"):
        raise ConfigError(f"runner_type={cfg.runner_type!r} needs OpenMMLab's own tools/train.py.")
    default = cfg.get("work_dir") or Path("work_dirs", Path(cfg.filename).stem)
    work_dir = options.cfg_options.get("work_dir") or options.work_dir or default
    if options.data and Path(work_dir).resolve() == options.data.resolve():
        raise ConfigError(f"--work-dir {work_dir} is the dataset. Choose a folder of its own.")
    cfg.work_dir = str(work_dir)
    return cfg


@contextlib.contextmanager
def _runner_for(cfg: Config) -> Iterator[CommandRunner]:
    runner = CommandRunner.from_cfg(cfg)
    logger = cfg.get("default_hooks", {}).get("logger") or {}
    with contextlib.closing(ProgressHook(logger.get("interval", 50))) as progress:
        if is_main_process():
            runner.register_hook(progress)
        yield runner


def _conclude(runner: Runner, loop: Any, metrics: dict | None, checkpoint: Path | None) -> Outcome:
    work_dir = Path(runner.cfg.work_dir)
    scores = plain_scores(metrics or {})
    if scores or not (work_dir / "metrics.json").exists():  # a split without labels has none
        write_scores(work_dir, scores)
    report = write_report(runner, loop, scores, checkpoint) if scores else None
    return Outcome(scores, work_dir, checkpoint, report)
