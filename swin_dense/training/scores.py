"""Metrics as the user reads them, and `metrics.json`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..outputs import atomic_file

# Upstream's keys and their names in print. COCO's scores are fractions; the others, percentages.
HEADLINES = {
    "coco/bbox_mAP": "box mAP",
    "coco/bbox_mAP_50": "box AP50",
    "coco/segm_mAP": "mask mAP",
    "coco/segm_mAP_50": "mask AP50",
    "mIoU": "mIoU",
    "aAcc": "pixel accuracy",
    "accuracy/top1": "top-1",
    "accuracy/top5": "top-5",
    "val_loss": "validation loss",
}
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
    return {
        HEADLINES.get(key, key): f"{scores[key]:.{2 if key[:5] != 'coco/' else 3}f}" for key in keys
    }


def score_line(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value}" for name, value in headline_scores(scores).items())


def write_scores(work_dir: Path, scores: Mapping[str, float]) -> None:
    with atomic_file(work_dir / "metrics.json") as file:
        file.write(json.dumps(scores, indent=2).encode() + b"\n")
