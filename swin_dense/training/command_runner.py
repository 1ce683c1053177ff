"""The runner behind `train` and `test`: what goes to the terminal, and what to the work folder.

Upstream's config, environment and hook dumps go to the log file alone. Its warnings, and our own
messages, go to both.
"""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.logging import MMLogger

from ..config.files import config_source, save_config
from ..config.stored import accepted_types
from ..outputs import OwnFiles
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
    def build_model(self, model: Any) -> Any:
        source = self.cfg.get("stored_in")
        with accepted_types(Path(source)) if source else contextlib.nullcontext():
            return super().build_model(model)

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
        """Write the final config beside the log and, in training, to the work folder."""
        source, cfg = Path(self.cfg.filename), copy.deepcopy(self.cfg)
        name = f"{source.stem}.py"
        if cfg.get("resume"):  # or a new run from this file would resume this one
            cfg.update(resume=False, load_from=cfg.pop("started_from", None))
        save_config(cfg, Path(self.log_dir, name))
        own, target = OwnFiles(Path(self.work_dir), "train"), Path(self.work_dir, name)
        if cfg.get("train_cfg") and (not target.exists() or own.owns(name)):
            with own.writing(name) as file:
                file.write_text(config_source(cfg), encoding="utf-8")
