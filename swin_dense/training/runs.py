"""A whole training or test run, from the options to the files that it leaves."""

import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import Hook

from ..checkpoints import list_checkpoints, read_checkpoint
from ..config.files import modules_beside
from ..config.source import SourceConfig, read_source
from ..data import Split
from ..errors import ConfigError
from ..evaluation.scores import plain_scores, score_line
from ..messages import option
from ..options import EvaluateOptions, RunOptions, TrainOptions
from ..outputs import OwnFiles
from ..plan.advice import advise
from ..plan.building import build_config
from ..plan.opening import SPLIT_FILE
from ..plan.plan import Plan
from ..plan.planning import plan_training
from ..plan.testing import config_for_test, open_for_test
from .dry_run import folder_for_samples, rehearse
from .engine.hooks import ProgressHook
from .engine.loggers import logging_to_file
from .engine.runner import DenseRunner
from .isolation import isolated
from .pictures import ShowHook
from .processes import join_process_group, on_rank_zero
from .report import write_report
from .work_dir import (
    Resumable,
    find_resumable,
    holds_training,
    lock_work_dir,
    results_in,
    resume_from,
)

_log = logging.getLogger("swin_dense")


@dataclass(frozen=True)
class Run:
    """What training or a test has left. After training, the scores are the best checkpoint's."""

    scores: dict[str, float]  # under upstream's keys, as in metrics.json
    per_class: dict[str, dict[str, float]] = field(repr=False)  # class -> score's name -> value
    threshold: float | None  # a detector's score threshold with the best F1
    work_dir: Path
    checkpoint: Path | None  # the one that was scored
    report: Path | None
    last: Path | None = None  # the latest checkpoint of training, which `resume` continues from
    plan: Plan | None = field(default=None, repr=False)  # None for another program's checkpoint
    estimate: str | None = None  # how long a dry run would take

    def __str__(self) -> str:
        lines = {
            "Time:": self.estimate,
            "Scores:": score_line(self.scores),
            "Threshold:": self.threshold and f"{self.threshold} gives the best F1",
            "Checkpoint:": self.checkpoint,
            "Metrics:": self.scores and self.work_dir / "metrics.json",
            "Report:": self.report,
        }
        return "\n".join(f"{label:<12}{value}" for label, value in lines.items() if value)


class _StoreSplit(Hook):
    """A checkpoint knows which images it was trained on, wherever it is taken."""

    def __init__(self, plan: Plan) -> None:
        self._split = plan.split and Split.from_dict(plan.split).without_appearances().to_dict()

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        checkpoint["split"] = self._split


def train(options: TrainOptions) -> Run | None:
    """Train, then score the best checkpoint. Ranks other than 0 return None."""
    with _session(options):
        source = read_source(options.config)
        work_dir = _choose_work_dir(source, options)
        resume = bool(options.cfg_options.get("resume", options.resume or source.cfg.get("resume")))
        chosen = _chosen_to_resume(source.cfg, options, work_dir)
        find = partial(find_resumable, work_dir, chosen, rename_damaged=not options.dry_run)
        if options.dry_run:
            return _dry_run(source, options, work_dir, on_rank_zero(find) if resume else None)
        with lock_work_dir(work_dir, resume=resume):
            resumed = on_rank_zero(find) if resume else None
            plan, cfg = _plan_and_announce(source, options, work_dir, resumed)
            if resumed:
                resume_from(cfg, plan, resumed)
            if plan.split is not None and is_main_process():
                with OwnFiles(work_dir, "train").writing(SPLIT_FILE) as file:
                    file.write_text(json.dumps(plan.split, indent=1) + "\n")
            with _runner_for(cfg) as runner:
                runner.register_hook(_StoreSplit(plan))
                runner.train()
                best, metrics = _validate_best(runner)
            if not is_main_process():
                return None
            last = next(iter(list_checkpoints(work_dir)), None)
            best = best and work_dir / best.name  # as the user spelt the folder
            own = OwnFiles(work_dir, "train")
            return _conclude(runner, runner.val_loop, metrics, best or last, own, "val", plan, last)


def _plan_and_announce(
    source: SourceConfig, options: TrainOptions, folder: Path, resumed: Resumable | None
) -> tuple[Plan, Config]:
    plan, data = plan_training(
        source, options, folder, resumed.plan if resumed else None, on_rank_zero
    )
    cfg = build_config(source, plan, data, folder)
    _log.info(str(plan))
    advise(plan, source.cfg, cfg, data)
    return plan, cfg


def _dry_run(
    source: SourceConfig, options: TrainOptions, work_dir: Path, resumed: Resumable | None
) -> Run | None:
    pictures = on_rank_zero(partial(folder_for_samples, options))
    with TemporaryDirectory(prefix="swin-dense-") as scratch:
        plan, cfg = _plan_and_announce(
            source, options, on_rank_zero(partial(Path, scratch)), resumed
        )
        estimate = rehearse(cfg, pictures)
    return (
        Run({}, {}, None, work_dir, None, None, None, plan, estimate) if is_main_process() else None
    )


def _validate_best(runner: DenseRunner) -> tuple[Path | None, dict | None]:
    """Return the best checkpoint and its metrics, and leave its findings in the validation loop."""
    shared = [runner.best_checkpoint if is_main_process() else None]
    broadcast_object_list(shared)
    if (path := shared[0]) is None or runner.val_loop is None:
        return None, runner.metrics
    best = read_checkpoint(path)
    if best.meta["iter"] == runner.iter and runner.metrics:
        return path, runner.metrics
    _log.info(
        f"The best checkpoint is that of step {best.meta['iter']}: scoring it for the report."
    )
    runner.bare_model.load_state_dict(best.state_dict)
    runner.hooks[:] = [hook for hook in runner.hooks if type(hook).__name__ == "ValLossHook"]
    return path, runner.val_loop.run()


def evaluate(options: EvaluateOptions) -> Run | None:
    """Score a checkpoint. Ranks other than 0 return None."""
    with _session(options):
        opened, split = open_for_test(options), options.split or "val"
        path, threshold, plan = (
            opened.checkpoint.path,
            opened.checkpoint.validation.get("score_thr"),
            opened.trained,
        )
        beside = path.parent if holds_training(path.parent) else Path("work_dirs", path.stem)
        folder = _choose_work_dir(opened.source, options, None if opened.trusted else beside)
        if holds_training(folder):  # its results stay
            folder /= f"test-{Path(split).name}"
        own = on_rank_zero(lambda: results_in(folder, "test"))
        cfg = config_for_test(opened, options, folder, on_rank_zero)
        _log.info(f"Testing {path}: {opened.choices.plan().test_settings()}")
        del opened  # the runner loads its own copy of the weights
        with _written_by_metrics(options, own, split), _runner_for(cfg) as runner:
            if options.show_dir:
                runner.register_hook(ShowHook(options.show_dir, threshold))
            metrics = runner.test()
        if not is_main_process():
            return None
        return _conclude(runner, runner.test_loop, metrics, path, own, split, plan)


@contextlib.contextmanager
def _session(options: TrainOptions | EvaluateOptions) -> Iterator[None]:
    beside = modules_beside(Path(options.config)) if options.config else contextlib.nullcontext()
    with (
        isolated(),
        join_process_group(options.launcher, options.device),
        logging_to_file(),
        beside,
    ):
        yield


def _choose_work_dir(
    source: SourceConfig, options: RunOptions, default: Path | None = None
) -> Path:
    if source.cfg.get("runner_type", "Runner") not in ("Runner", "DenseRunner"):
        raise ConfigError(
            f"runner_type={source.cfg.runner_type!r} needs OpenMMLab's own tools/train.py."
        )
    file = Path(source.cfg.filename)
    if default is None:
        default = source.cfg.get("work_dir") or Path("work_dirs", file.stem)
        if source.is_final:  # it belongs to the folder where it lies now
            default = next(filter(holds_training, file.absolute().parents[:2]), default)
    work_dir = Path(options.cfg_options.get("work_dir") or options.work_dir or default)
    if any(work_dir.resolve() == root.resolve() for root in options.data or ()):
        raise ConfigError(
            f"{option('work_dir', work_dir)} is the dataset. Choose a folder of its own."
        )
    return work_dir


def _chosen_to_resume(cfg: Config, options: TrainOptions, work_dir: Path) -> str | None:
    if options.resume:
        return None if options.resume == "auto" else options.resume
    if list_checkpoints(work_dir):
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
def _runner_for(cfg: Config) -> Iterator[DenseRunner]:
    runner = DenseRunner.from_cfg(cfg)
    logger = cfg.get("default_hooks", {}).get("logger") or {}
    with contextlib.closing(ProgressHook(logger.get("interval", 50))) as progress:
        if is_main_process():
            runner.register_hook(progress)
        yield runner


def _conclude(
    runner: DenseRunner,
    loop: Any,
    metrics: dict | None,
    checkpoint: Path | None,
    own: OwnFiles,
    split: str,
    plan: Plan | None,
    last: Path | None = None,
) -> Run:
    scores = plain_scores(metrics or {})
    if scores or not (own.folder / "metrics.json").exists():  # a split without labels has none
        with own.writing("metrics.json") as file:
            file.write_text(json.dumps(scores, indent=2) + "\n")
    if not scores:
        return Run(scores, {}, None, own.folder, checkpoint, None, last, plan)
    report = write_report(runner, loop, scores, checkpoint, out=own, split=split, plan=plan)
    threshold = report.thresholds.get("score_thr")
    return Run(scores, report.per_class, threshold, own.folder, checkpoint, report.page, last, plan)
