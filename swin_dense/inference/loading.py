"""A checkpoint as a model that is ready to predict."""

import logging
import os
from collections.abc import Sequence

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, DefaultScope

from ..checkpoints import Checkpoint
from ..config.inference_steps import evaluation_loader
from ..config.model import class_count
from ..config.walk import innermost_dataset
from ..openmmlab.prompts import set_prompt, takes_prompt
from ..ops.devices import choose_device
from ..plan.opening import open_model
from ..tasks import task_for
from .checkpoint_model import CheckpointModel

_log = logging.getLogger("swin_dense")


def load_model(
    checkpoint: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    *,
    tta: bool = False,
    max_dets: int | None = None,
    image_size: int | None = None,
    prompt: Sequence[str] | None = None,
) -> CheckpointModel:
    """`prompt` names the classes of a model that takes text. Other models ignore it."""
    device = choose_device(device)
    flags = dict(image_size=image_size, tile=0 if image_size else None, max_dets=max_dets)
    opened = open_model(checkpoint, config, flags=flags, tta=tta)
    if not task_for(opened.source.cfg).finds_objects:  # `Predictor` says that it has no effect
        opened.choices.record("max_dets", None, "config")
    cfg = opened.config()
    model = revert_sync_batchnorm(opened.build_model(cfg))
    # A segmentor knows its outputs, whatever its heads are. One channel stands for two classes.
    count = max(2, model.out_channels) if hasattr(model, "decode_head") else class_count(cfg.model)
    names, file = _class_names(cfg, opened.checkpoint, count), opened.checkpoint
    if prompt and takes_prompt(model):
        names = tuple(dict.fromkeys(prompt))
        if require_readable := getattr(model.language_model, "require_readable", None):
            require_readable(names, file.classes or ())
    set_prompt(model, names)
    with opened.building(cfg):
        if tta:
            model = MODELS.build({**cfg.tta_model, "module": model})
        loaded = CheckpointModel(
            model, cfg, names, path=file.path, tile=cfg.get("tile"), validation=file.validation
        )
    model.to(device).eval()
    return loaded


def _class_names(cfg: Config, checkpoint: Checkpoint, count: int | None) -> tuple[str, ...]:
    """`count` names: the checkpoint's, or else those of the config's dataset, or else numbers."""
    names = list(checkpoint.classes or _dataset_classes(cfg))
    count = count or len(names)
    if len(names) != count:
        numbered = "those without one are" if len(names) < count else "all are"
        _log.warning(
            f"The model in {checkpoint.path} has {count} classes, and {len(names)} names were "
            f"found for them, so {numbered} numbered."
        )
        names = names if len(names) < count else []
    return (*names, *(f"class {label}" for label in range(len(names), count)))


def _dataset_classes(cfg: Config) -> Sequence[str]:
    """The names that the config gives. The dataset is not built, as its files may be absent."""
    if cfg.get("class_names") or not evaluation_loader(cfg):
        return cfg.get("class_names") or ()
    dataset = innermost_dataset(evaluation_loader(cfg))
    names = (dataset.get("metainfo") or {}).get("classes")
    if not names and "type" in dataset:
        with (
            DefaultScope.overwrite_default_scope(cfg.get("default_scope")),
            DATASETS.switch_scope_and_registry(dataset.get("_scope_")) as registry,
        ):
            kind = dataset["type"]
            kind = registry.get(kind) if isinstance(kind, str) else kind
        names = getattr(kind, "METAINFO", {}).get("classes")
    return [names] if isinstance(names, str) else names or ()
