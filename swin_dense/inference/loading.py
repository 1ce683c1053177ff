"""A checkpoint, and perhaps a config, as a model that is ready to run."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from ..checkpoints import Checkpoint, published_config, read_checkpoint
from ..config.files import load_config
from ..config.model import set_num_classes
from ..config.pipelines import set_image_size
from ..config.prediction import class_count, class_names_for, fit_for_prediction, follow_training
from ..config.stored import accepted_types, stored_config
from ..errors import CheckpointError, ConfigError, UserError
from ..messages import option
from ..ops.devices import choose_device
from ..plan.model_loading import load_model_weights
from ..tasks import task_for
from .checkpoint_model import CheckpointModel


@dataclass(frozen=True)
class _ConfigSource:
    """Where a config came from, which decides what it may build and how its faults are worded."""

    name: Path
    stored: bool

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:  # upstream's constructors check their arguments in every way
            cause = f"{type(error).__name__}: {error}"
            if not self.stored:
                raise ConfigError(f"{self.name} cannot be used to predict. {cause}") from error
            raise CheckpointError(
                f"The config inside {self.name} cannot be used. {cause}\n"
                f"Pass the model's config file with {option('config')}."
            ) from error

    @contextmanager
    def building(self, cfg: Config) -> Iterator[None]:
        guard = accepted_types(self.name) if self.stored else nullcontext()
        scope = DefaultScope.overwrite_default_scope(
            cfg.get("default_scope") or task_for(cfg).scope
        )
        # Layers draw initial values, which must not move the caller's random numbers on.
        with self.naming_faults(), guard, scope, catch_warnings(), torch.random.fork_rng([]):
            filterwarnings("ignore", module="mmdet|mmseg")  # about losses, and their own old code
            yield


def load_model(
    checkpoint: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    *,
    tta: bool = False,
    max_dets: int | None = None,
    image_size: int | None = None,
) -> CheckpointModel:
    """Builds from `config`, which is trusted, or else from the checkpoint's own, which is not."""
    device = choose_device(device)
    config = config or published_config(checkpoint)
    opened = read_checkpoint(checkpoint)
    source = _ConfigSource(Path(config or opened.path), stored=config is None)
    with source.naming_faults():
        cfg = stored_config(opened, tta=tta) if config is None else _given_config(config, opened)
        if tta and not (cfg.get("tta_model") and cfg.get("tta_pipeline")):
            raise ConfigError(
                f"{option('tta')} needs `tta_model` and `tta_pipeline`, and {source.name} has "
                "none. The shipped detectors and segmentors have them."
            )
        fit_for_prediction(cfg, max_dets if task_for(cfg).finds_objects else None, None)
        if image_size:
            set_image_size(cfg, image_size)
    model = revert_sync_batchnorm(_with_weights(cfg, opened, source))
    # A segmentor knows its outputs, whatever its heads are. One channel stands for two classes.
    count = max(2, model.out_channels) if hasattr(model, "decode_head") else class_count(cfg)
    class_names = class_names_for(cfg, opened, count)
    tile = cfg.get("tile") or (opened.config or {}).get("tile")
    with source.building(cfg):
        if tta:
            model = MODELS.build({**cfg.tta_model, "module": model})
        loaded = CheckpointModel(
            model,
            cfg,
            class_names,
            path=opened.path,
            tile=tile if isinstance(tile, int) else None,
            validation=opened.validation,
        )
    model.to(device).eval()
    return loaded


def _given_config(config: str | os.PathLike[str], checkpoint: Checkpoint) -> Config:
    cfg = load_config(Path(config))
    if checkpoint.task not in (None, task := task_for(cfg).name):
        raise ConfigError(
            f"{checkpoint.path} is a {checkpoint.task} model, but {config} is for {task}. "
            "Give the config that it was trained with."
        )
    follow_training(cfg, config, checkpoint)
    return cfg


def _with_weights(cfg: Config, checkpoint: Checkpoint, source: _ConfigSource) -> Any:
    """The model, with as many classes as the checkpoint names if it does not fit as configured.

    Upstream trains happily with more outputs than names, so the names do not decide alone.
    """

    def attempt() -> Any:
        with source.building(cfg):
            model = MODELS.build(copy.deepcopy(cfg.model))
        load_model_weights(model, checkpoint, fine_tune=False)
        return model

    try:
        return attempt()
    except CheckpointError:
        if source.stored or not checkpoint.classes or len(checkpoint.classes) == class_count(cfg):
            raise
    set_num_classes(cfg.model, len(checkpoint.classes))
    return attempt()
