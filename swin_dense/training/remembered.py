"""The training options that `test` repeats, so that a checkpoint scores as it did in training."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from mmengine.config import Config

from ..checkpoints import Checkpoint, to_plain
from ..config.stored import is_safe_override
from ..config.walk import differences, nodes
from ..data import Prepared
from ..errors import CheckpointError, DataError
from ..messages import option
from ..options import EvaluateOptions, RunOptions

Options = TypeVar("Options", bound=RunOptions)

_log = logging.getLogger("swin_dense")

_PATHS = ("data", "images", "labels")
_EDITS = ("image_size", "max_dets", "no_flip", "tile")  # a final config has these applied already
# Settings that change how a model is started or run, but not what it computes.
NOT_THE_MODEL = ("init_cfg", "pretrained", "with_cp", "backend")


def remember(cfg: Config, options: RunOptions, data: Prepared | None, **facts: Any) -> None:
    """Record the options and `facts` in the final config, which goes into each checkpoint."""
    record = dict(cfg.get("trained_with") or {})  # when a final config is run again
    if data:
        root = options.data and str(options.data.absolute())
        record.update(data=root, images=data.images, labels=data.labels)
    record.update({name: getattr(options, name) or record.get(name) for name in _EDITS})
    record["model_options"] = [
        *record.get("model_options", []),
        *([key, value] for key, value in options.cfg_options.items() if key.startswith("model.")),
    ]
    cfg.trained_with = dict(record, fingerprint=data and data.fingerprint, **facts)


def keeps_old_split(record: Mapping[str, Any] | None) -> bool:
    """Whether release 0.1 began this run, whose dataset must then be read and split as it did."""
    return bool(record and record.get("legacy", record.get("data")))


def recall_data(options: Options, final_config: Mapping[str, Any]) -> Options:
    """`options` with the dataset of training, unless they name one."""
    record = final_config.get("trained_with") or {}
    if options.names_data:
        return options
    if record.get("data") and not Path(record["data"]).exists():
        raise DataError(
            f"The run was trained on {record['data']}, which is no longer there. "
            f"Say where it is now with {option('data')}."
        )
    paths: dict[str, Any] = {name: record.get(name) for name in _PATHS}
    return replace(options, **paths)


def recall(cfg: Config, options: EvaluateOptions, checkpoint: Checkpoint) -> EvaluateOptions:
    """Fill the options that were left out from those that the checkpoint was trained with."""
    record = (checkpoint.config or {}).get("trained_with") or {}
    found = recall_data(options, checkpoint.config or {})
    overrides = {}
    if "trained_with" not in cfg:
        sized = ("image_size", "tile") if options.image_size or options.tile else ()
        left_out = [name for name in _EDITS if not getattr(options, name) and name not in sized]
        found = replace(found, **{name: record[name] for name in left_out if record.get(name)})
        overrides = _model_overrides(record, options, checkpoint.path)
    repeated = [
        option(name, getattr(found, name))
        for name in (*_PATHS, *_EDITS)
        if getattr(found, name) != getattr(options, name)
    ]
    if repeated or overrides:
        repeated += [option("cfg_options", overrides)] if overrides else []
        _log.info(f"As in training: {' '.join(repeated)}")
    return replace(found, cfg_options={**overrides, **options.cfg_options})


def warn_of_another_model(cfg: Config, checkpoint: Checkpoint) -> None:
    """Many settings change a model's output and none of its weights' shapes."""
    if checkpoint.config is None:
        return
    models = checkpoint.config["model"], to_plain(cfg.model)
    ignored = {*NOT_THE_MODEL, "train_cfg", "test_cfg", "drop_path_rate", "size", "batch_augments"}
    ignored |= {key for node in nodes(models) for key in node if str(key).startswith("loss")}
    if changes := list(differences(*models, "model", ignored)):
        _log.warning(
            f"The model being tested is not the one that was trained: {'; '.join(changes[:3])}. "
            "Leave the config out to test the checkpoint's own."
        )


def _model_overrides(record: Mapping[str, Any], options: RunOptions, path: Path) -> dict[str, Any]:
    overrides = {}
    for key, value in record.get("model_options", []):
        ignored = not key.startswith("model.") or {*key.split(".")} & {*NOT_THE_MODEL}
        if ignored or key in options.cfg_options:
            continue
        if is_safe_override(key, value):
            overrides[key] = value
        elif key.endswith(".type") or isinstance(value, Mapping):
            raise CheckpointError(
                f"{path} was trained with {option('cfg_options', {key: value})}. That is not taken "
                "from a checkpoint, because it could name code to run. Repeat it if you trust it."
            )
    return overrides
