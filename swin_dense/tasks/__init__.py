"""Which of the three tasks a config is for."""

from collections.abc import Mapping
from typing import Any


def task_of(cfg: Mapping[str, Any]) -> str:
    """Return "detection", "segmentation" or "classification", going by the model's parts."""
    model = cfg["model"]
    model = model.get("module", model)  # inside a test-time augmentation wrapper
    if "decode_head" in model:
        return "segmentation"
    return "classification" if "head" in model else "detection"
