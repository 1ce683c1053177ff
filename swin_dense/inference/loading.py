"""A checkpoint, and perhaps a config, as a model that is ready to run."""

import copy
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from ..config.inference_steps import at_native_size, steps_after_loading
from ..config.stored import accepted_types, stored_config
from ..config.walk import nodes, set_max_dets, set_num_classes, type_name
from ..errors import CheckpointError, ConfigError, UserError
from ..tasks import task_of
from ..weights.checkpoint import Checkpoint, read_checkpoint
from ..weights.model_loading import load_model_weights
from .given_config import class_count, class_names_for, given_config

logger = logging.getLogger("swin_dense")

_SCOPE_OF_TASK = {"detection": "mmdet", "segmentation": "mmseg", "classification": "mmengine"}


@dataclass(frozen=True)
class _Origin:
    """Where a config came from, which decides what it may build and whom its faults are put to."""

    name: Path
    stored: bool

    @contextmanager
    def blamed(self) -> Iterator[None]:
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
                "Pass the model's config file with --config."
            ) from error

    @contextmanager
    def building(self, cfg: Config) -> Iterator[None]:
        scope = cfg.get("default_scope") or _SCOPE_OF_TASK[task_of(cfg)]
        guard = accepted_types(self.name) if self.stored else nullcontext()
        with self.blamed(), guard, DefaultScope.overwrite_default_scope(scope), catch_warnings():
            filterwarnings("ignore", module="mmdet|mmseg")  # about losses, and their own old code
            yield


@dataclass(frozen=True)
class LoadedModel:
    model: Any = field(repr=False)  # in eval mode; with `tta`, a wrapper whose `module` is it
    config: Config = field(repr=False)  # `config.model` is the model without that wrapper
    path: Path
    task: str
    class_names: tuple[str, ...] = field(repr=False)
    bands: int
    pixel_type: str | None  # that of the training images, if it is known
    tta: bool
    origin: _Origin

    def build_pipeline(self, *, native_size: bool = False) -> Callable[[dict], Any]:
        """The test steps that follow loading. With `native_size`, they keep the resolution."""
        with self.origin.building(self.config):
            test_steps = steps_after_loading(self.config)
            steps = steps_after_loading(self.config, tta=self.tta)
            return Compose(at_native_size(steps, test_steps) if native_size else steps)


def load_model(
    checkpoint: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    *,
    tta: bool = False,
    max_dets: int | None = None,
    score_thr: float | None = None,
) -> LoadedModel:
    """Build from `config`, which is trusted, or else from the checkpoint's own, which is not."""
    device = _device(device)
    opened = read_checkpoint(checkpoint)
    origin = _Origin(Path(config or opened.path), stored=config is None)
    with origin.blamed():
        cfg = stored_config(opened, tta=tta) if config is None else given_config(config, opened)
        task = task_of(cfg)
        if tta and not (cfg.get("tta_model") and cfg.get("tta_pipeline")):
            raise ConfigError(
                f"--tta needs `tta_model` and `tta_pipeline`, and {origin.name} has none. "
                "The shipped detectors and segmentors have them."
            )
        _drop_initial_weights(cfg.model)
        if task == "detection":
            _set_limits(cfg, max_dets, score_thr)
            _use_rle_masks(cfg.model)
    model = revert_sync_batchnorm(_with_weights(cfg, opened, origin))
    if tta:
        with origin.building(cfg):
            model = MODELS.build({**cfg.tta_model, "module": model})
    bands = cfg.model.backbone.get("in_channels", 3)
    return LoadedModel(
        model=model.to(device).eval(),
        config=cfg,
        path=opened.path,
        task=task,
        class_names=class_names_for(cfg, opened),
        bands=bands,
        pixel_type=cfg.get("pixel_type", "uint8" if bands == 3 else None),
        tta=tta,
        origin=origin,
    )


def _device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"--device {device} cannot be used: {cause}") from error


def _drop_initial_weights(model: dict) -> None:
    """They would be fetched, and perhaps from a stranger's address, only to be overwritten."""
    for settings in nodes(model):
        settings.pop("pretrained", None)
        settings.pop("init_cfg", None)


def _set_limits(cfg: Config, max_dets: int | None, score_thr: float | None) -> None:
    if max_dets is not None:
        set_max_dets(cfg, max_dets)
        if merging := (cfg.get("tta_model") or {}).get("tta_cfg"):
            merging["max_per_img"] = max_dets
    test_cfg = cfg.model.get("test_cfg") or {}
    last_stage = test_cfg.get("rcnn", test_cfg)
    if score_thr is not None and "score_thr" in last_stage:
        last_stage["score_thr"] = score_thr


def _use_rle_masks(model: dict) -> None:
    """Upstream's heads give each mask an array of the photo's size."""
    for settings in nodes(model):
        if type_name(settings) in ("FCNMaskHead", "HTCMaskHead"):
            settings["type"] = f"Fast{type_name(settings)}"


def _with_weights(cfg: Config, checkpoint: Checkpoint, origin: _Origin) -> Any:
    """The model, with as many classes as the checkpoint names if it does not fit as configured.

    Upstream trains happily with more outputs than names, so the names do not decide alone.
    """

    def attempt() -> Any:
        # Layers draw initial values, which must not move the caller's random numbers on.
        with origin.building(cfg), torch.random.fork_rng(devices=[]):
            model = MODELS.build(copy.deepcopy(cfg.model))
        load_model_weights(model, checkpoint, fine_tune=False)
        return model

    try:
        return attempt()
    except CheckpointError:
        if origin.stored or not checkpoint.classes or len(checkpoint.classes) == class_count(cfg):
            raise
    set_num_classes(cfg.model, len(checkpoint.classes))
    return attempt()
