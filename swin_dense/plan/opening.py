"""Opening a checkpoint: its plan, and the config that its model is tested and run with."""

import copy
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from warnings import filterwarnings

from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from ..checkpoints import Checkpoint, published_config, read_checkpoint, to_plain
from ..config.model import class_count, layers_of, set_backbone_weights, set_num_classes
from ..config.source import SourceConfig, read_source
from ..config.stored import (
    accepted_types,
    how_to_give_config,
    stored_config,
    without_training_heads,
)
from ..config.walk import differences, nodes
from ..data import Split
from ..errors import CheckpointError, ConfigError, UserError
from ..messages import option
from ..migrations.runs import upgrade_config
from ..openmmlab.fast_types import use_fast_types
from ..ops.modes import PrivateGenerator
from ..tasks import task_for
from .building import fit_model
from .choices import NOT_THE_MODEL, SETTINGS, Choices
from .model_loading import load_model_weights
from .plan import Plan

_log = logging.getLogger("swin_dense")

SPLIT_FILE = "split.json"
_INPUTS = ("tile", "image_size", "anchors", "proposals", "max_dets", "flip")
_TEST_TIME_KEYS = ("model.", "test_pipeline", "test_dataloader.dataset.pipeline", "tta_")


def plan_of(checkpoint: Checkpoint, *, with_split: bool = True) -> Plan | None:
    """The plan of the run that wrote a checkpoint. None for another program's file."""
    if checkpoint.config is None:
        return None
    with _naming_faults(checkpoint.path, trusted=False):
        config = checkpoint.config | upgrade_config(checkpoint.config)
        plan = _plan_in(config, str(checkpoint.task), checkpoint.classes or ())
        if not with_split or plan.data is None:
            return plan
        own, beside = checkpoint.extra.get("split"), _split_in(checkpoint.path.parent, config)
    return replace(plan, split=beside if own is None or _covers(beside, own) else own)


def _covers(folders: Any, checkpoints: Any) -> bool:
    """The work folder's split also recognises re-encoded copies, but it may be another run's."""
    return {*Split.from_dict(folders).entries} >= {*Split.from_dict(checkpoints).entries}


def read_plan(run: str | os.PathLike[str]) -> Plan | None:
    """The plan of a work folder or a checkpoint, without its split."""
    return plan_of(read_checkpoint(run), with_split=False)


def plan_in_config(source: SourceConfig) -> Plan:
    """The plan in a run's final config, with the split of the work folder that holds that file."""
    config, folder = source.cfg.to_dict(), Path(source.name).absolute().parent
    folder = folder if (folder / "prepared").is_dir() else folder.parent  # the copy beside a log
    with _naming_faults(Path(source.name), trusted=True):
        plan = _plan_in(config, task_for(config).name, config.get("class_names") or ())
        return replace(plan, split=_split_in(folder, config) if plan.data else None)


def _plan_in(config: Mapping[str, Any], task: str, classes: Sequence[str]) -> Plan:
    """A migrated plan leaves out the values that its config gives."""
    cfg, stored = Config(dict(config)), config["plan"]
    names = (*_INPUTS, "pixels", "batch_size", "accumulate", "lr", "backbone_share")
    stated = {name: SETTINGS[name].read(cfg) for name in names if name not in stored}
    stated.update(task=task, classes=classes, layers=layers_of(config["model"]))
    return Plan.from_dict(stated | stored)


def _split_in(folder: Path, config: Mapping[str, Any]) -> dict[str, Any] | None:
    if record := config["plan"].get("trained_with"):
        from ..migrations.splits import split_of_old_run

        return split_of_old_run(folder, record).to_dict()
    try:
        return json.loads((folder / SPLIT_FILE).read_bytes())
    except (OSError, ValueError):  # each checkpoint has its own copy
        return None


@dataclass(frozen=True)
class OpenedModel:
    """A checkpoint, and the config that runs it as it was trained."""

    checkpoint: Checkpoint
    trained: Plan | None  # None for another program's checkpoint
    source: SourceConfig
    choices: Choices
    trusted: bool  # the config is a file of the user's, and not the checkpoint's own

    def config(self) -> Config:
        """A new copy of the config, with the plan and the flags applied."""
        with _naming_faults(Path(self.source.name), self.trusted):
            cfg = copy.deepcopy(self.source.cfg)
            task_for(cfg).use_our_metric(cfg)
            cfg.train_dataloader = None
            fit_model(cfg, self.choices.plan())
            cfg.model = without_training_heads(cfg.model)
            # They would be fetched, perhaps from a stranger's address, only to be overwritten.
            set_backbone_weights(cfg.model, None)
        if self.trusted or self.choices.overrides:
            _warn_of_another_model(cfg, self.checkpoint)
        return cfg

    @contextmanager
    def building(self, cfg: Config) -> Iterator[None]:
        """The context in which to build parts of `cfg`."""
        name = Path(self.source.name)
        with (
            _naming_faults(name, self.trusted),
            nullcontext() if self.trusted else accepted_types(name),
            _building(cfg),
        ):
            yield

    def build_model(self, cfg: Config) -> Any:
        """The model with its weights. `cfg` gets the checkpoint's number of classes if it must.

        Upstream trains happily with more outputs than names, so the names do not decide alone.
        """

        def build() -> Any:
            with self.building(cfg):
                model = MODELS.build(copy.deepcopy(cfg.model))
            load_model_weights(model, self.checkpoint, fine_tune=False)
            return model

        names = self.checkpoint.classes
        try:
            return build()
        except CheckpointError:
            if not (self.trusted and names) or len(names) == class_count(cfg.model):
                raise
        set_num_classes(cfg.model, len(names))
        return build()


def open_model(
    checkpoint: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    *,
    flags: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    tta: bool = False,
    scoring: bool = False,
) -> OpenedModel:
    """Open a checkpoint for `test`, `predict`, `export` or `serve`.

    Args:
        checkpoint: a file, a work folder for its best checkpoint, or a shipped config's name.
        config: a config to trust. Without one, the checkpoint's own is used, and is not trusted.
        flags: values to use in place of the plan's, under its names.
        overrides: config values by their dotted keys.
        tta: whether test-time augmentation is wanted.
        scoring: whether the dataset and the metrics are needed too.
    """
    config = config or published_config(checkpoint)
    given = read_source(Path(config)) if config else None
    opened = read_checkpoint(checkpoint)
    trained = plan_of(opened, with_split=scoring)
    source = given or _stored_source(opened, tta=tta, scoring=scoring)
    with _naming_faults(Path(source.name), trusted=bool(given)):
        task = task_for(source.cfg).name
        if opened.task not in (None, task):
            raise ConfigError(
                f"{opened.path} is a {opened.task} model, but {source.name} is for {task}. "
                "Give the config that it was trained with."
            )
        task_for(source.cfg).require_applicable({**(flags or {}), "tta": tta})
        if tta and not (source.cfg.get("tta_model") and source.cfg.get("tta_pipeline")):
            raise ConfigError(
                f"{option('tta')} needs `tta_model` and `tta_pipeline`, and {source.name} has "
                "none. The shipped detectors and segmentors have them."
            )
        choices = Choices(source, flags or {}, overrides or {}, trained, same_run=True)
        choices.carry_overrides(_TEST_TIME_KEYS)
        choices.values.update(
            task=task, config=trained.config if trained else Path(source.name).name
        )
        for name in _INPUTS:
            choices.choose(name)
        choices.values["tile"] = choices.values["tile"] or None
        if trained:
            kept = ("recipe", "data", "classes", "stuff_classes", "masks", "stuff_maps", "pixels")
            choices.values.update({name: getattr(trained, name) for name in kept})
    return OpenedModel(opened, trained, source, choices, trusted=bool(given))


def _stored_source(checkpoint: Checkpoint, *, tta: bool, scoring: bool) -> SourceConfig:
    if checkpoint.config is None:
        raise CheckpointError(
            f"{checkpoint.path} was not written by `swin-dense train`, so it carries no config "
            "that is safe to use. Give its config file, or a shipped config's name, "
            f"{how_to_give_config()}."
        )
    with _naming_faults(checkpoint.path, trusted=False):
        cfg = stored_config(checkpoint.config, checkpoint.path, tta=tta, scoring=scoring)
    cfg.plan = {}  # it is applied already
    return SourceConfig(str(checkpoint.path), cfg)


def _warn_of_another_model(cfg: Config, checkpoint: Checkpoint) -> None:
    """Many settings change a model's output and none of its weights' shapes."""
    if checkpoint.config is None:
        return
    models = without_training_heads(copy.deepcopy(checkpoint.config["model"])), to_plain(cfg.model)
    use_fast_types(models[0])
    ignored = {*NOT_THE_MODEL, "train_cfg", "test_cfg", "drop_path_rate", "frozen_stages", "size"}
    ignored |= {"arch", "batch_augments", "sampler", "ignore_empty_masks"}
    ignored |= {key for node in nodes(models) for key in node if str(key).startswith("loss")}
    if changes := [str(change) for change in differences(*models, "model", ignored)]:
        _log.warning(
            f"This is not the model that was trained: {'; '.join(changes[:3])}. "
            "Leave the config out to use the checkpoint's own."
        )


def try_loading(cfg: Config, checkpoint: Checkpoint) -> None:
    """Raise CheckpointError if the config's model cannot start from this checkpoint."""
    settings = copy.deepcopy(cfg.model)
    set_backbone_weights(settings, None)
    with _building(cfg):
        model = MODELS.build(settings)
    load_model_weights(model, checkpoint, fine_tune=True, quiet=True)


@contextmanager
def _building(cfg: Config) -> Iterator[None]:
    scope = DefaultScope.overwrite_default_scope(cfg.get("default_scope") or task_for(cfg).scope)
    filterwarnings("ignore", module="mmdet|mmseg")  # about losses, and their own old code
    # Layers draw initial values, which must not move the caller's random numbers on.
    with scope, PrivateGenerator():
        yield


@contextmanager
def _naming_faults(name: Path, trusted: bool) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # upstream's constructors check their arguments in every way
        cause = f"{type(error).__name__}: {error}"
        if trusted:
            raise ConfigError(f"{name} cannot be used with this model. {cause}") from error
        raise CheckpointError(
            f"The config inside {name} cannot be used. {cause}\n"
            f"Give the model's config file {how_to_give_config()}."
        ) from error
