"""What goes to the terminal and what to the log file.

Upstream's config, environment and hook dumps go to the file alone. Its warnings, and our own
messages, go to both.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.logging import MMLogger

from ..config.files import save_config
from .engine.runner import DenseRunner

_log = logging.getLogger("swin_dense")

# Upstream's warnings about its own deprecated code, which no user can act on.
_NOT_FOR_USERS = ("FileClient", "HardDiskBackend", "The prefix is not set", "Failed to search")


class _ToLogFile(logging.Handler):
    """Holds our messages until the runner has opened its log file, then passes them on."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[logging.LogRecord] = []
        self._files: list[logging.Handler] | None = None

    def open(self, files: list[logging.Handler]) -> None:
        self._files = files
        while self._waiting:
            self.emit(self._waiting.pop(0))

    def emit(self, record: logging.LogRecord) -> None:
        if self._files is None:
            self._waiting.append(record)
        for file in self._files or ():
            file.handle(record)


@contextlib.contextmanager
def logging_to_file() -> Iterator[None]:
    """Copy our messages, and divert Python's warnings, to the log of the runner built inside."""
    handler = _ToLogFile()

    def divert(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        text = f"{category.__name__}: {message}"
        handler.emit(logging.LogRecord(_log.name, logging.WARNING, "", 0, text, None, None))

    _log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = divert
            yield
    finally:
        _log.removeHandler(handler)


class CommandRunner(DenseRunner):
    """The runner behind `train` and `test`."""

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        files = [h for h in logger.handlers if isinstance(h, logging.FileHandler)]
        for console in (h for h in logger.handlers if h not in files):
            console.setLevel(max(console.level, logging.WARNING))
            console.setFormatter(logging.Formatter("warning: %(message)s"))
            console.addFilter(lambda r: not any(text in r.getMessage() for text in _NOT_FOR_USERS))
        for handler in _log.handlers:
            if isinstance(handler, _ToLogFile):
                handler.open(list(files))
        return logger

    @master_only
    def dump_config(self) -> None:
        """Write the final config, but not over the user's own file or, in a test, training's."""
        source = Path(self.cfg.filename)
        target = Path(self.work_dir, source.name)
        if not self.cfg.get("train_cfg") or (target.exists() and target.samefile(source)):
            target = Path(self.log_dir, source.name)
        save_config(self.cfg, target.with_suffix(".py"))
