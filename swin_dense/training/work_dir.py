"""The work folder belongs to one run: who may write there, and where that run goes on from."""

import contextlib
import logging
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config

from ..data.problems import listing
from ..errors import CheckpointError, ConfigError
from ..outputs import claim_output
from ..weights.checkpoint import find_checkpoint, read_checkpoint
from ..weights.folders import list_checkpoints
from ..weights.plain import to_plain
from .processes import on_first_process

_log = logging.getLogger("swin_dense")

# Settings that change how a model is started, run or tested, but not what it is.
_FREE_TO_CHANGE = {"init_cfg", "pretrained", "with_cp", "backend", "test_cfg", "size"}


@dataclass(frozen=True)
class Resumable:
    path: Path
    classes: list[str]
    config: dict[str, Any]
    seed: int


@contextlib.contextmanager
def claimed(work_dir: Path, *, resume: bool) -> Iterator[None]:
    """Refuse a folder where another run is at work or, for a new run, has left checkpoints."""
    lock = FileLock(work_dir / ".lock", timeout=3)

    def claim() -> None:
        claim_output(work_dir)
        try:
            with contextlib.suppress(NotImplementedError):  # a file system without locks
                lock.acquire()
        except Timeout:
            raise ConfigError(
                f"Another run is writing to {work_dir}. Stop it, or choose another --work-dir."
            ) from None
        if not resume and (saved := [*list_checkpoints(work_dir), *work_dir.glob("best_*.pth")]):
            raise ConfigError(
                f"{work_dir} already holds another run's checkpoints ({saved[0].name}). "
                "Pass --resume to go on with that run, or choose another --work-dir."
            )
        for unfinished in work_dir.glob(".*.partial"):
            unfinished.unlink()

    try:
        on_first_process(claim)
        if not work_dir.is_dir():
            raise ConfigError(f"This node cannot see {work_dir}. All nodes must share --work-dir.")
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
                f"Going on from {path} would overwrite checkpoints in {work_dir}, whose latest is "
                f"{saved[0].name}. Choose another --work-dir, or pass --resume alone."
            )
        _verify(path)
        return _resumable(path)
    for position, path in enumerate(saved):
        try:
            _verify(path)
        except CheckpointError as error:
            _log.warning(str(error))
            continue
        found = _resumable(path)
        for damaged in saved[:position]:
            damaged.replace(damaged.with_name(f"{damaged.name}.damaged"))
        return found
    if saved:
        raise CheckpointError(
            f"Every checkpoint in {work_dir} is damaged. Remove them to start afresh."
        )
    _log.info(f"{work_dir} holds no checkpoint to resume from: starting afresh.")
    return None


def go_on_from(cfg: Config, earlier: Resumable) -> None:
    """Point the config at the checkpoint, if it is of the same model and classes."""
    remedy = "Repeat that run's config and flags, or start a new run from it with --load-from."
    if earlier.classes != list(cfg.class_names):
        raise CheckpointError(
            f"Cannot resume from {earlier.path}: its classes are {listing(earlier.classes)}, and "
            f"this run's are {listing(cfg.class_names)}. {remedy}"
        )
    if change := next(_changes(earlier.config["model"], to_plain(cfg.model), "model"), None):
        raise CheckpointError(
            f"Cannot resume from {earlier.path}, which is of a different model: {change}. {remedy}"
        )
    for change in _changes(_inputs(earlier.config), _inputs(cfg), "the setting"):
        _log.warning(f"The run will not go on exactly as it began: {change}.")
    cfg.load_from = str(earlier.path)
    cfg.randomness = {**(cfg.get("randomness") or {}), "seed": earlier.seed}


def _verify(path: Path) -> None:
    """torch.load would not notice a changed byte, but the archive's checksums do."""
    try:
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        whole = False
    if not whole:
        raise CheckpointError(f"{path} is damaged, and cannot be resumed from.")


def _resumable(path: Path) -> Resumable:
    checkpoint = read_checkpoint(path)
    if checkpoint.config is None or "schedule" not in checkpoint.extra:
        raise CheckpointError(
            f"{path} lacks the training state that `swin-dense train` saves in iter_N.pth and "
            "epoch_N.pth. Start a new run from its weights with --load-from."
        )
    return Resumable(path, checkpoint.classes or [], checkpoint.config, checkpoint.meta["seed"])


def _inputs(cfg: Mapping[str, Any]) -> dict[str, Any]:
    flags = cfg.get("trained_with") or {}
    return dict(
        {name: flags.get(name) for name in ("image_size", "no_flip")},
        batch_size=cfg["train_dataloader"].get("batch_size"),
        accumulate=cfg.get("accumulate") or 1,
        amp=cfg.get("amp"),
    )


def _changes(before: Any, now: Any, where: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in sorted({*before, *now} - _FREE_TO_CHANGE, key=str):
            joint = " " if " " in where else "."
            yield from _changes(before.get(key), now.get(key), f"{where}{joint}{key}")
    elif (
        isinstance(before, list | tuple)
        and isinstance(now, list | tuple)
        and len(before) == len(now)
    ):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from _changes(*pair, f"{where}.{index}")
    elif before != now:
        yield f"{where} was {before!r:.60} and is now {now!r:.60}"
