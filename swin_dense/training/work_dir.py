"""The work folder belongs to one run: who may write there, and what that run resumes from."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config

from ..checkpoints import DamagedFile, find_checkpoint, list_checkpoints, read_checkpoint, to_plain
from ..config.walk import differences
from ..data.problems import listing
from ..errors import CheckpointError, ConfigError, OutputError
from ..messages import option
from ..outputs import OwnFiles, claim_output
from .processes import on_rank_zero
from .remembered import NOT_THE_MODEL
from .report import REPORT_FILES

_log = logging.getLogger("swin_dense")

_LOCK = ".lock"
_RESULTS = ("metrics.json", *REPORT_FILES)
_RUNNING_RECORDS = ("history.jsonl", "last_checkpoint")


@dataclass(frozen=True)
class Resumable:
    path: Path
    classes: list[str]
    config: dict[str, Any]
    seed: int


def holds_training(folder: Path) -> bool:
    """Whether `train` has used this folder."""
    return (folder / _LOCK).exists() or bool(list_checkpoints(folder))


def results_in(folder: Path, command: str) -> OwnFiles:
    """Make `folder` ready for a command's results, unless they would replace a user's files."""
    claim_output(folder)
    own, report = OwnFiles(folder, command), folder / "report.html"
    # Release 0.1 kept no checksums.
    if own.is_new and report.is_file() and b": swin-dense report</title>" in report.read_bytes():
        own.adopt(["metrics.json", "report.html"])
    own.require_free(_RESULTS)
    return own


@contextlib.contextmanager
def claimed(work_dir: Path, *, resume: bool) -> Iterator[None]:
    """Refuse a folder where another run is at work or, for a new run, has left checkpoints."""
    lock = FileLock(work_dir / _LOCK, timeout=3)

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
        results_in(work_dir, "train")
        try:
            with contextlib.suppress(NotImplementedError):  # a file system without locks
                lock.acquire()
        except Timeout:
            raise ConfigError(
                f"Another run is writing to {work_dir}. Stop it, or choose another "
                f"{option('work_dir')}."
            ) from None
        for unfinished in work_dir.glob(".*.partial"):
            unfinished.unlink()

    try:
        on_rank_zero(claim)
        if not work_dir.is_dir():
            raise ConfigError(f"This node cannot see {work_dir}. All nodes must share the folder.")
        yield
    finally:
        lock.release()


def find_resumable(work_dir: Path, chosen: str | None) -> Resumable | None:
    """The `chosen` checkpoint, or else the folder's last whole one."""
    saved = list_checkpoints(work_dir)
    if chosen and Path(chosen).resolve() != work_dir.resolve():
        path = find_checkpoint(chosen)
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
        for damaged in saved[:position]:
            damaged.replace(damaged.with_name(f"{damaged.name}.damaged"))
        return found
    if saved:
        raise CheckpointError(
            f"Every checkpoint in {work_dir} is damaged. Remove them to start afresh."
        )
    _log.info(f"{work_dir} holds no checkpoint to resume from: starting afresh.")
    return None


def resume_from(cfg: Config, earlier: Resumable) -> None:
    """Point the config at the checkpoint, if it is of the same model and classes."""
    remedy = (
        f"Repeat that run's config and options, or start a new run from it with "
        f"{option('load_from')}."
    )
    if earlier.classes != list(cfg.class_names):
        raise CheckpointError(
            f"Cannot resume from {earlier.path}: its classes are {listing(earlier.classes)}, and "
            f"this run's are {listing(cfg.class_names)}. {remedy}"
        )
    free = (*NOT_THE_MODEL, "test_cfg", "size")
    # These follow from the run's length and its data, which may change.
    derived = ("drop_path_rate", "class_weight", "erase_prob", "mixup_alpha", "cutmix_alpha")
    models = earlier.config["model"], to_plain(cfg.model)
    if change := next(differences(*models, "model", (*free, *derived)), None):
        raise CheckpointError(
            f"Cannot resume from {earlier.path}, which is of a different model: {change}. {remedy}"
        )
    for change in [
        *differences(*models, "model", free),
        *differences(_inputs(earlier.config), _inputs(cfg), ""),
    ]:
        _log.warning(f"The run will not continue exactly as it began: {change}.")
    before = (earlier.config.get("trained_with") or {}).get("fingerprint")
    if before and before != cfg.trained_with.get("fingerprint"):
        _log.warning(
            "The dataset has changed since this run began: images or labels were added, removed or "
            "edited. The run continues on it as it is now, and its scores may not compare."
        )
    cfg.update(resume=True, started_from=cfg.get("load_from"), load_from=str(earlier.path))
    cfg.randomness = {**(cfg.get("randomness") or {}), "seed": earlier.seed}


def _resumable(path: Path) -> Resumable:
    checkpoint = read_checkpoint(path)
    if checkpoint.config is None or "schedule" not in checkpoint.extra:
        raise CheckpointError(
            f"{path} lacks the training state that `swin-dense train` saves in iter_N.pth and "
            f"epoch_N.pth. Start a new run from its weights with {option('load_from')}."
        )
    return Resumable(path, checkpoint.classes or [], checkpoint.config, checkpoint.meta["seed"])


def _inputs(cfg: Mapping[str, Any]) -> dict[str, Any]:
    record = cfg.get("trained_with") or {}
    return dict(
        {name: record.get(name) or None for name in ("image_size", "no_flip")},
        batch_size=cfg["train_dataloader"].get("batch_size"),
        accumulate=cfg.get("accumulate") or 1,
        amp=cfg.get("amp"),
        tile=cfg.get("tile"),
    )
