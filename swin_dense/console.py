"""What a user sees of a command or its function: progress, and short messages for failures."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import InstallationError, UserError
from .installation import require_opencv
from .messages import on_command_line, option

_PATH_ERRORS = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.EROFS,
}
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Unable to allocate|bad_alloc|Insufficient memory"
)
_WORKER_KILLED = re.compile(r"DataLoader worker .* (killed by signal|exited unexpectedly)")
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|NCCL.*remote process")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # writes above a progress bar

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def rank() -> str:
    names = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    return next(filter(None, map(os.environ.get, names)), "0")


@contextmanager
def user_facing() -> Iterator[None]:
    """Shows our log meanwhile, and raises a UserError for any failure that is the user's to fix.

    A level or a handler that the calling program has set is left to do its work.
    """
    logger = logging.getLogger("swin_dense")
    level, propagate, handler = logger.level, logger.propagate, _Console()
    logger.setLevel(level or (logging.INFO if rank() == "0" else logging.ERROR))
    if not (logger.handlers if on_command_line() else logger.hasHandlers()):
        logger.addHandler(handler)
        logger.propagate = False  # a library may add a handler to the root meanwhile
    try:
        yield
    except Exception as error:
        message = _explain(error)
        if message is None or (isinstance(error, UserError) and message == str(error)):
            raise
        raise (type(error) if isinstance(error, UserError) else UserError)(message) from error
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _explain(error: Exception) -> str | None:
    """The message to show, or None for a fault that deserves its traceback."""
    text = str(error)
    if isinstance(error, UserError):
        # A loader worker's error arrives with its traceback in front.
        from_worker = "Original Traceback" in text
        return text.rpartition(f"{type(error).__name__}: ")[2].strip() if from_worker else text
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        recompute = option("cfg_options", {"model.backbone.with_cp": True})
        return (
            "out of memory. These use less:\n"
            f"  {option('batch_size', 1)} with {option('accumulate')}: the same batch, in parts\n"
            f"  {option('amp', True)}: half precision\n"
            f"  {recompute}: activations are recomputed\n"
            f"  {option('image_size')} or {option('tile')}: smaller images"
        )
    if _WORKER_KILLED.search(text):
        return (
            "a loader worker was killed, most often for lack of memory or of room in /dev/shm. "
            f"{option('cfg_options', {'train_dataloader.num_workers': 1})} starts fewer."
        )
    if _PEER_LOST.search(text):
        return "another process of the job has ended."
    if isinstance(error, OSError) and error.errno in _PATH_ERRORS:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ImportError):
        try:
            require_opencv()
        except InstallationError as remedy:
            return str(remedy)
    if isinstance(error, ImportError) or "incompatible" in str(error).split("\n")[0]:
        return f"{error}\n`swin-dense info --env` examines the installation and says how to fix it."
    unregistered = re.match(r"(\S+) is not in the \S+ registry", str(error).strip("\"'"))
    if unregistered:
        return (
            f'the config names type="{unregistered[1]}", which is not registered. '
            "Check its spelling, and that `custom_imports` lists the module that defines it."
        )
    return None
