"""The config that a checkpoint predicts with, and the class names that go with the two."""

import logging
import os
from collections.abc import Sequence

from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from ..checkpoints import Checkpoint
from ..messages import option
from .inference_steps import evaluation_loader
from .model import set_max_dets, set_num_classes
from .walk import innermost_dataset, nodes, type_name

_log = logging.getLogger("swin_dense")


def follow_training(cfg: Config, name: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Gives a user's config what training took from the data, and says what it does not repeat."""
    trained = checkpoint.config
    if trained is None or "trained_with" in cfg:  # a run's final config has it all
        return
    if trained.get("pixel_type") in ("uint16", "float32"):
        cfg.pixel_type = trained["pixel_type"]
        for key in ("mean", "std"):
            values = trained["model"]["data_preprocessor"][key]
            cfg.model.data_preprocessor[key] = [float(value) for value in values]
    if checkpoint.classes and "trained_with" in trained:
        set_num_classes(cfg.model, len(checkpoint.classes))
    record = trained.get("trained_with") or {}
    used = [key for key in ("image_size", "max_dets", "no_flip") if record.get(key)]
    if used := used + ["cfg_options"] * bool(record.get("model_options")):
        _log.warning(
            f"The model was trained with {' and '.join(map(option, used))}, which {name} does not "
            f"repeat. To predict as in training, leave {option('config')} out, or give the final "
            "config in the work folder."
        )


def fit_for_prediction(cfg: Config, max_dets: int | None, score_thr: float | None) -> None:
    for settings in nodes(cfg.model):
        # They would be fetched, and perhaps from a stranger's address, only to be overwritten.
        settings.pop("pretrained", None)
        settings.pop("init_cfg", None)
        # Upstream's heads give each mask an array of the photo's size.
        if type_name(settings) in ("FCNMaskHead", "HTCMaskHead"):
            settings["type"] = f"Fast{type_name(settings)}"
    if max_dets is not None:
        set_max_dets(cfg, max_dets)
    test_cfg = cfg.model.get("test_cfg") or {}
    last_stage = test_cfg.get("rcnn", test_cfg)
    if score_thr is not None and "score_thr" in last_stage:
        last_stage["score_thr"] = score_thr


def class_count(cfg: Config) -> int | None:
    """How many classes the model tells apart."""
    others = (cfg.model.get("rpn_head"), (cfg.model.get("roi_head") or {}).get("semantic_head"))
    for settings in nodes(cfg.model):
        if "num_things_classes" in settings:
            return settings["num_things_classes"] + settings.get("num_stuff_classes", 0)
        if "num_classes" in settings and not any(settings is other for other in others):
            return settings["num_classes"]
    return None


def class_names_for(cfg: Config, checkpoint: Checkpoint, count: int | None) -> tuple[str, ...]:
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
    """Without building the dataset, whose files need not be at hand."""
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
