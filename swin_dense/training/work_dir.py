"""The work folder belongs to one run: who may write there, and what that run resumes from."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoints import DamagedFile, find_checkpoint, list_checkpoints, read_checkpoint, to_plain
from ..config.walk import differences
from ..data.problems import listing
from ..errors import CheckpointError, ConfigError, OutputError
from ..messages import option
from ..migrations.runs import adopt_old_results
from ..openmmlab.fast_types import use_fast_types
from ..outputs import OwnFiles, claim_output, lock_folder
from ..plan.choices import NOT_THE_MODEL
from ..plan.opening import SPLIT_FILE, plan_of
from ..plan.plan import Plan
from .processes import on_rank_zero
from .report import REPORT_FILES

_log = logging.getLogger("swin_dense")

_LOCK = ".lock"
_RESULTS = ("metrics.json", *REPORT_FILES)
_INPUTS = ("image_size", "tile", "flip", "augment", "batch_size", "accumulate", "precision")
_RUNNING_RECORDS = ("history.jsonl", "last_checkpoint")


@dataclass(frozen=True)
class Resumable:
    path: Path
    plan: Plan
    model: dict[str, Any]  # its config
    seed: int


def holds_training(folder: Path) -> bool:
    """Whether `train` has used this folder. The lock file is no proof: on Windows it vanishes."""
    return (
        not OwnFiles(folder, "train").is_new
        or (folder / _LOCK).exists()
        or bool(list_checkpoints(folder))
    )


def results_in(folder: Path, command: str) -> OwnFiles:
    """Make `folder` ready for a command's results, unless they would replace a user's files."""
    claim_output(folder)
    own = OwnFiles(folder, command)
    adopt_old_results(own)
    own.require_free(_RESULTS)
    return own


@contextlib.contextmanager
def lock_work_dir(work_dir: Path, *, resume: bool) -> Iterator[None]:
    """Refuse a folder where another run is at work or, for a new run, has left checkpoints."""
    stack = contextlib.ExitStack()

    def claim() -> None:
        for name in () if holds_training(work_dir) else _RUNNING_RECORDS:
            if (work_dir / name).exists():
                raise OutputError(
                    f"{work_dir / name} would be replaced, and `train` did not write it. "
                    f"Move it away, or choose another {option('work_dir')}."
                )
        if not resume and (saved := [*list_checkpoints(work_dir), *work_dir.glob("best_*.pth")]):
            raise ConfigError(
                f"{work_dir} already holds another run's checkpoints ({saved[0].name}). Pass "
                f"{option('resume', True)} to resume that run, or choose another "
                f"{option('work_dir')}."
            )
        own = results_in(work_dir, "train")
        own.require_free([SPLIT_FILE])
        remedy = f"Stop it, or choose another {option('work_dir')}."
        stack.enter_context(lock_folder(work_dir / _LOCK, remedy))
        own.mark_folder()
        for unfinished in work_dir.glob(".*.partial"):
            unfinished.unlink()

    with stack:
        on_rank_zero(claim)
        if not work_dir.is_dir():
            raise ConfigError(f"This node cannot see {work_dir}. All nodes must share the folder.")
        yield


def find_resumable(
    work_dir: Path, chosen: str | None, *, rename_damaged: bool = True
) -> Resumable | None:
    """The `chosen` checkpoint, or else the folder's last whole one."""
    saved = list_checkpoints(work_dir)
    if chosen and Path(chosen).resolve() != work_dir.resolve():
        path = find_checkpoint(chosen, latest=True)
        if saved and not saved[0].samefile(path):
            raise ConfigError(
                f"Resuming from {path} would overwrite checkpoints in {work_dir}, whose latest is "
                f"{saved[0].name}. Choose another {option('work_dir')}, or pass "
                f"{option('resume', True)} alone."
            )
        return _resumable(path)
    for position, path in enumerate(saved):
        try:
            found = _resumable(path)
        except DamagedFile:
            _log.warning(f"{path} is damaged, and cannot be resumed from.")
            continue
        for damaged in saved[:position] if rename_damaged else ():
            damaged.replace(damaged.with_name(f"{damaged.name}.damaged"))
        return found
    if saved:
        raise CheckpointError(
            f"Every checkpoint in {work_dir} is damaged. Remove them to start afresh."
        )
    _log.info(f"{work_dir} holds no checkpoint to resume from: starting afresh.")
    return None


def resume_from(cfg: Config, plan: Plan, earlier: Resumable) -> None:
    """Point the config at the checkpoint, if it is of the same model and classes."""
    remedy = f"Repeat that run's config, or start a new run from it with {option('load_from')}."
    if earlier.plan.classes != plan.classes:
        raise CheckpointError(
            f"Cannot resume from {earlier.path}: its classes are {listing(earlier.plan.classes)}, "
            f"and this run's are {listing(plan.classes)}. {remedy}"
        )
    free = (*NOT_THE_MODEL, "test_cfg", "size")
    # These follow from the run's length and its data, which may change.
    derived = (
        "drop_path_rate",
        "class_weight",
        "erase_prob",
        "mixup_alpha",
        "cutmix_alpha",
        "ignore_empty_masks",
    )
    models = copy.deepcopy(earlier.model), to_plain(cfg.model)
    use_fast_types(models[0])
    if change := next(differences(*models, "model", (*free, *derived)), None):
        raise CheckpointError(
            f"Cannot resume from {earlier.path}, which is of a different model: {change}. {remedy}"
        )
    before, now = ({name: getattr(each, name) for name in _INPUTS} for each in (earlier.plan, plan))
    for change in [*differences(*models, "model", free), *differences(before, now)]:
        _log.warning(f"The run will not continue exactly as it began: {change}.")
    if earlier.plan.fingerprint not in (None, plan.fingerprint):
        _log.warning(
            "The dataset has changed since this run began: images or labels were added, removed or "
            "edited. The run continues on it as it is now, and its scores may not compare."
        )
    cfg.update(resume=True, started_from=cfg.get("load_from"), load_from=str(earlier.path))
    cfg.randomness = {**(cfg.get("randomness") or {}), "seed": earlier.seed}


def _resumable(path: Path) -> Resumable:
    checkpoint = read_checkpoint(path)
    plan = plan_of(checkpoint)
    if plan is None or checkpoint.config is None or "schedule" not in checkpoint.extra:
        raise CheckpointError(
            f"{path} lacks the training state that `swin-dense train` saves in iter_N.pth and "
            f"epoch_N.pth. Start a new run from its weights with {option('load_from')}."
        )
    return Resumable(path, plan, checkpoint.config["model"], checkpoint.meta["seed"])
