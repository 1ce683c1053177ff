"""Metrics as the user reads them."""

import math
from collections.abc import Mapping
from typing import Any

from ..tasks import TASKS

_DECIMALS = {key: task.decimals for task in TASKS.values() for key in task.headlines}
# The main scores' keys, and their names in print.
HEADLINES = {key: name for task in TASKS.values() for key, name in task.headlines.items()}
HEADLINES["val_loss"] = "validation loss"
_TIMERS = ("time", "data_time")  # mmengine's logger hook adds these to the scores


def plain_scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are numbers, without float32's trailing digits."""
    numbers = {
        key: round(float(value), 6)
        for key, value in metrics.items()
        if key not in _TIMERS and not isinstance(value, str) and not getattr(value, "ndim", 0)
    }
    return {key: value for key, value in numbers.items() if math.isfinite(value)}


def headline_scores(scores: Mapping[str, float]) -> dict[str, str]:
    """The main scores by printed name, or all of them if a config's metric is none of ours."""
    keys = [key for key in HEADLINES if key in scores] or list(scores)
    return {HEADLINES.get(key, key): f"{scores[key]:.{_DECIMALS.get(key, 2)}f}" for key in keys}


def score_line(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value}" for name, value in headline_scores(scores).items())
