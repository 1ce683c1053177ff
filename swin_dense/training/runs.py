"""A whole training or test run, from the options to the files that it leaves."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.runner import Runner

from ..checkpoints import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    published_config,
    published_source,
    read_checkpoint,
)
from ..config.files import load_config, modules_beside
from ..config.stored import stored_test_config
from ..errors import ConfigError
from ..evaluation.scores import plain_scores, score_line
from ..messages import option
from ..options import EvaluateOptions, TrainOptions
from ..outputs import OwnFiles
from .command_runner import CommandRunner, logging_to_file
from .isolation import isolated
from .pictures import ShowHook
from .processes import joined, on_rank_zero
from .progress_hook import ProgressHook
from .remembered import recall
from .report import write_report
from .resolve import resolve_for_testing, resolve_for_training
from .work_dir import claimed, find_resumable, holds_training, results_in, resume_from


@dataclass(frozen=True)
class Run:
    """What training or a test has left."""

    scores: dict[str, float]  # under upstream's keys, as in metrics.json
    per_class: dict[str, dict[str, float]] = field(repr=False)  # class -> score's name -> value
    threshold: float | None  # a detector's score threshold with the best F1
    work_dir: Path
    checkpoint: Path | None
    report: Path | None

    def __str__(self) -> str:
        lines = {
            "Scores:": score_line(self.scores),
            "Threshold:": self.threshold and f"{self.threshold:.2f} gives the best F1",
            "Checkpoint:": self.checkpoint,
            "Metrics:": self.scores and self.work_dir / "metrics.json",
            "Report:": self.report,
        }
        return "\n".join(f"{label:<12}{value}" for label, value in lines.items() if value)


def train(options: TrainOptions) -> Run | None:
    """Train, then evaluate. Ranks other than 0 return None."""
    with _session(options):
        cfg = _loaded(options.config)
        work_dir = _choose_work_dir(cfg, options)
        resume = options.cfg_options.get("resume", options.resume or cfg.get("resume"))
        with claimed(work_dir, resume=bool(resume)):
            chosen = _chosen_to_resume(cfg, options)
            earlier = on_rank_zero(lambda: find_resumable(work_dir, chosen)) if resume else None
            record = earlier.config.get("trained_with", {}) if earlier else None
            resolve_for_training(cfg, options, record)
            cfg.resume = False
            if earlier:
                resume_from(cfg, earlier)
            with _runner_for(cfg) as runner:
                runner.train()
            if not is_main_process():
                return None
            checkpoint = find_checkpoint(work_dir) if list_checkpoints(work_dir) else None
            own = OwnFiles(work_dir, "train")
            return _conclude(runner, runner.val_loop, runner.metrics, checkpoint, own, "val")


def evaluate(options: EvaluateOptions) -> Run | None:
    """Score a checkpoint. Ranks other than 0 return None."""
    if options.checkpoint == "published" and options.config:
        options = replace(options, checkpoint=published_source(options.config))
    elif not options.config and (shipped := published_config(options.checkpoint)):
        options = replace(options, config=str(shipped))
    with _session(options):
        given = _loaded(options.config) if options.config else None
        checkpoint = read_checkpoint(on_rank_zero(lambda: find_checkpoint(options.checkpoint)))
        cfg = given or _config_in(checkpoint, options)
        path, split = checkpoint.path, options.split or "val"
        threshold = checkpoint.validation.get("score_thr")
        folder = _choose_work_dir(cfg, options)
        if holds_training(folder):  # its results stay
            folder /= f"test-{Path(split).name}"
        cfg.work_dir = str(folder)
        own = on_rank_zero(lambda: results_in(folder, "test"))
        resolve_for_testing(cfg, recall(cfg, options, checkpoint), checkpoint)
        del checkpoint  # the runner loads its own copy
        with _written_by_metrics(options, own, split), _runner_for(cfg) as runner:
            if options.show_dir:
                runner.register_hook(ShowHook(options.show_dir, threshold))
            metrics = runner.test()
        if not is_main_process():
            return None
        return _conclude(runner, runner.test_loop, metrics, path, own, split)


@contextlib.contextmanager
def _session(options: TrainOptions | EvaluateOptions) -> Iterator[None]:
    beside = modules_beside(Path(options.config)) if options.config else contextlib.nullcontext()
    with isolated(), joined(options.launcher), logging_to_file(), beside:
        yield


def _loaded(config: str) -> Config:
    cfg = load_config(config)
    if cfg.get("runner_type", "Runner") not in ("Runner", "DenseRunner"):
        raise ConfigError(f"runner_type={cfg.runner_type!r} needs OpenMMLab's own tools/train.py.")
    return cfg


def _config_in(checkpoint: Checkpoint, options: EvaluateOptions) -> Config:
    cfg = stored_test_config(checkpoint, tta=options.tta)
    folder = checkpoint.path.parent
    cfg.work_dir = str(
        folder if holds_training(folder) else Path("work_dirs", checkpoint.path.stem)
    )
    return cfg


def _choose_work_dir(cfg: Config, options: TrainOptions | EvaluateOptions) -> Path:
    source = Path(cfg.filename)
    default = cfg.get("work_dir") or Path("work_dirs", source.stem)
    if options.config and "trained_with" in cfg:  # a final config belongs where it lies
        default = next(filter(holds_training, source.absolute().parents[:2]), default)
    work_dir = Path(options.cfg_options.get("work_dir") or options.work_dir or default)
    if options.data and work_dir.resolve() == options.data.resolve():
        raise ConfigError(
            f"{option('work_dir', work_dir)} is the dataset. Choose a folder of its own."
        )
    cfg.work_dir = str(work_dir)
    return work_dir


def _chosen_to_resume(cfg: Config, options: TrainOptions) -> str | None:
    if options.resume:
        return None if options.resume == "auto" else options.resume
    if list_checkpoints(Path(cfg.work_dir)):
        return None
    # OpenMMLab's spelling: resume=True, load_from=FILE
    return options.cfg_options.get("load_from", options.load_from or cfg.get("load_from"))


@contextlib.contextmanager
def _written_by_metrics(options: EvaluateOptions, own: OwnFiles, split: str) -> Iterator[None]:
    """Metrics write the pickle and COCO's results files themselves, over whatever is there."""
    files = [(own, f"{split}.{kind}.json") for kind in ("bbox", "segm")]
    if options.out:
        beside = own if options.out.parent.resolve() == own.folder.resolve() else None
        files.append((beside or OwnFiles(options.out.parent, "test"), options.out.name))
    for folder, name in files:
        on_rank_zero(partial(folder.require_free, [name]))
    yield
    for folder, name in files if is_main_process() else ():
        folder.record(name)


@contextlib.contextmanager
def _runner_for(cfg: Config) -> Iterator[CommandRunner]:
    runner = CommandRunner.from_cfg(cfg)
    logger = cfg.get("default_hooks", {}).get("logger") or {}
    with contextlib.closing(ProgressHook(logger.get("interval", 50))) as progress:
        if is_main_process():
            runner.register_hook(progress)
        yield runner


def _conclude(
    runner: Runner,
    loop: Any,
    metrics: dict | None,
    checkpoint: Path | None,
    own: OwnFiles,
    split: str,
) -> Run:
    scores = plain_scores(metrics or {})
    if scores or not (own.folder / "metrics.json").exists():  # a split without labels has none
        with own.writing("metrics.json") as file:
            file.write_text(json.dumps(scores, indent=2) + "\n")
    if not scores:
        return Run(scores, {}, None, own.folder, checkpoint, None)
    report = write_report(runner, loop, scores, checkpoint, out=own, split=split)
    threshold = report.thresholds.get("score_thr")
    return Run(scores, report.per_class, threshold, own.folder, checkpoint, report.page)
