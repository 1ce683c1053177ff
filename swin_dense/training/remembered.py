"""The training flags that `test` repeats, so that a checkpoint scores as it did in training."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..weights.checkpoint import Checkpoint
from .options import RunOptions, ScoreOptions

_log = logging.getLogger("swin_dense")


def remember(cfg: Config, options: RunOptions) -> None:
    """Record the flags in the final config, which goes into each checkpoint."""
    flags = dict(
        data=str(options.data.absolute()) if options.data else None,
        image_size=options.image_size,
        max_dets=options.max_dets,
        no_flip=options.no_flip,
    )
    earlier = cfg.get("trained_with") or {}  # when a final config is run again
    cfg.trained_with = dict(
        {name: value or earlier.get(name) for name, value in flags.items()},
        model_options=[
            *earlier.get("model_options", []),
            *([key, value] for key, value in options.cfg_options.items() if key[:6] == "model."),
        ],
    )


def recall(cfg: Config, options: ScoreOptions, checkpoint: Checkpoint) -> ScoreOptions:
    """Fill the flags that were left out from those that the checkpoint was trained with."""
    record = (checkpoint.config or {}).get("trained_with") or {}
    found: dict[str, Any] = {}
    if record.get("data") and not options.data:
        found["data"] = Path(record["data"])
    if "trained_with" not in cfg:  # a final config has the rest applied already
        for name in ("image_size", "max_dets", "no_flip"):
            if isinstance(record.get(name), int) and record[name] and not getattr(options, name):
                found[name] = record[name]
    spelled = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in found.items()
    ]
    if spelled:
        _log.info(f"As in training: {' '.join(spelled)}")
    # Numbers only: a string from a stranger's checkpoint could name code to run.
    numeric = {
        key: value
        for key, value in record.get("model_options", [])
        if key.startswith("model.") and _is_numeric(value) and key not in options.cfg_options
    }
    if numeric:
        _log.info(f"As in training: --cfg-options for {', '.join(numeric)}")
    return replace(options, **found, cfg_options={**numeric, **options.cfg_options})


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)
