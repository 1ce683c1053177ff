"""Where a run's messages and numbers go: the terminal, the log file, and the config's `log_to`.

Upstream's config, environment and hook dumps go to the log file alone. Its warnings, and our own
messages, also go to the terminal.

mmengine's own backends for MLflow and W&B start a new run when training resumes, and upload every
JSON file of the work folder or all the code in the current one. Ours continue the run, and send
only the config and the numbers.
"""

import contextlib
import logging
import os
import re
import shlex
import time
import uuid
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.visualization import BaseVisBackend, TensorboardVisBackend

from ...checkpoints import to_plain
from ...errors import ConfigError
from ...outputs import write_text

_log = logging.getLogger("swin_dense")

_PROJECT = "swin-dense"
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


def route_messages(logger: logging.Logger) -> None:
    """Keep only the warnings of mmengine's logger on the terminal, and copy ours to its file."""
    files = [h for h in logger.handlers if isinstance(h, logging.FileHandler)]
    for console in (h for h in logger.handlers if h not in files):
        console.setLevel(max(console.level, logging.WARNING))
        console.setFormatter(logging.Formatter("warning: %(message)s"))
        console.addFilter(lambda r: not any(text in r.getMessage() for text in _NOT_FOR_USERS))
    for handler in _log.handlers:
        if isinstance(handler, _ToLogFile):
            handler.open(list(files))


class _Tracker(BaseVisBackend):
    """The run's id is kept in the work folder. `add_config` is the first call, on rank 0 alone."""

    name: str
    status = "FINISHED"  # or FAILED, or KILLED
    _run: Any = None

    def __init__(self, save_dir: str) -> None:
        super().__init__(save_dir)
        self._folder = Path(save_dir)

    @property
    def experiment(self) -> Any:
        return self._run

    def _init_env(self) -> None:
        pass

    def add_config(self, config: Config, **_: Any) -> None:
        file = self._folder / f".swin-dense-{self.name}-run"
        earlier = file.read_text() if config.get("resume") and file.is_file() else None
        try:
            run_id = self._start(config, earlier)
        except Exception as error:  # no login, no server, no permission
            raise ConfigError(f"Cannot log to {self.name}: {error}") from error
        write_text(file, run_id)

    def add_scalar(self, name: str, value: float, step: int = 0, **_: Any) -> None:
        self.add_scalars({name: value}, step)

    def add_scalars(self, scalar_dict: dict, step: int = 0, *_: Any, **__: Any) -> None:
        if self._run:
            with self._giving_up_on_errors():
                self._send({name: float(value) for name, value in scalar_dict.items()}, step)

    def close(self) -> None:
        if self._run:
            with self._giving_up_on_errors():
                self._finish()
            self._run = None

    @contextlib.contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a server that went away must not cost the training
            _log.warning(f"No longer logging to {self.name}: {error}")
            self._run = None

    def _start(self, config: Config, run_id: str | None) -> str:
        raise NotImplementedError

    def _send(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError


class _MLflow(_Tracker):
    name = "mlflow"

    def _start(self, config: Config, run_id: str | None) -> str:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        store = None
        if not mlflow.is_tracking_uri_set():
            store = (self._folder / "mlruns").as_uri()
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # it needs no database
            _log.info(f"Curves: {_mlflow_ui_command(store, mlflow.__version__)}")
        self._client = client = mlflow.MlflowClient(store)
        if run_id:
            with contextlib.suppress(mlflow.MlflowException):  # it is on another server
                client.update_run(run_id, "RUNNING")
                self._run = run_id
        if not self._run:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            self._run = client.create_run(experiment, run_name=self._folder.name).info.run_id
            for key, value in _main_settings(config).items():
                client.log_param(self._run, key, value)
        client.log_text(self._run, config.pretty_text, "config.py")
        return self._run

    def _send(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(re.sub(r"[^\w/. -]", "_", k), v, now, step) for k, v in values.items()]
        self._client.log_batch(self._run, metrics)

    def _finish(self) -> None:
        self._client.set_terminated(self._run, self.status)


def _mlflow_ui_command(store: str, version: str) -> str:
    """Our extra installs mlflow-skinny, which can log but has no web pages."""
    command = f"MLFLOW_ALLOW_FILE_STORE=true mlflow ui --backend-store-uri {shlex.quote(store)}"
    has_pages = any(metadata.distributions(name="mlflow"))
    return command if has_pages else f"pip install mlflow=={version} && {command}"


class _WandB(_Tracker):
    name = "wandb"

    def _start(self, config: Config, run_id: str | None) -> str:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._is_callers = wandb.run is not None  # as in a sweep
        self._run = wandb.run or wandb.init(
            id=run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", self._folder.name),
            dir=self._folder,
            settings=wandb.Settings(console="off"),  # it would take over stdout
        )
        self._run.config.update(to_plain(config), allow_val_change=True)
        # W&B's own step may not repeat, which a resumed run's does.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def _send(self, values: dict[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def _finish(self) -> None:
        if not self._is_callers:
            self._run.finish(exit_code=int(self.status != "FINISHED"))


class _TensorBoard(TensorboardVisBackend):
    def __init__(self, save_dir: str) -> None:
        super().__init__(str(Path(save_dir, "tensorboard")))
        _log.info(f"Curves: tensorboard --logdir {shlex.quote(save_dir)}")


def open_loggers(names: list[str], work_dir: str) -> list[BaseVisBackend]:
    kinds = {"tensorboard": _TensorBoard, "mlflow": _MLflow, "wandb": _WandB}
    if isinstance(names, str) or not set(names) <= kinds.keys():
        raise ConfigError(f"log_to={names!r} must be a list of {', '.join(kinds)}.")
    return [kinds[name](work_dir) for name in names]


def _main_settings(cfg: Config) -> dict[str, Any]:
    """The settings to compare runs by. MLflow takes only flat values, and refuses changed ones."""
    return {
        "model": cfg.model.get("type"),
        "batch_size": cfg.train_dataloader.get("batch_size"),
        **{key: cfg.get(key) for key in ("task", "amp", "accumulate")},
        **{key: value for key, value in cfg.train_cfg.items() if key.startswith("max_")},
        **{f"optimizer.{key}": value for key, value in cfg.optim_wrapper.optimizer.items()},
    }
