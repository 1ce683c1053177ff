"""Comparing an exported file in ONNX Runtime with the model in PyTorch."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch.nn import functional as F

from ..errors import CheckpointError
from ..inference.onnx_files import outputs_of, session_of, set_constant
from ..tasks.traceable import Traceable

Arrays = Mapping[str, np.ndarray]

# Batch, height, width. No side is a multiple of 7 or 32; the last is smaller than a window.
SIZES = ((1, 237, 331), (2, 150, 101), (1, 19, 45))
TOLERANCE = 1e-3  # of an output's largest value, and of a score
BOX_TOLERANCE = 0.1  # pixels
MASK_TOLERANCE = 0.01  # of the pixels in either mask
# Rounding can swap two near-equal scores, and then NMS keeps another box.
LEAST_MATCHED = 0.9


@dataclass(frozen=True)
class Comparison:
    passed: bool
    summary: str


def checked(model: onnx.ModelProto, net: Traceable, checkpoint: object) -> tuple[str, ...]:
    """What differs at each size. Raises if that is too much."""
    summaries = []
    with net.probing() as constants, torch.no_grad():
        probe = copy.deepcopy(model)
        for name, value in constants.items():
            set_constant(probe, name, value)
        session = session_of(probe)
        for size in SIZES:
            images = _noise(net.model, *size)
            result = compare(outputs_of(session, images), net.tested(images))
            summaries.append(f"{'x'.join(map(str, images.shape))}: {result.summary}")
            if not result.passed:
                raise CheckpointError(
                    f"The export of {checkpoint} differs from the model, so it was not written. "
                    f"{summaries[-1]}. Check with `swin-dense predict` that the checkpoint gives "
                    "finite results; if it does, this is a fault in swin-dense."
                )
    return tuple(summaries)


def compare(actual: Arrays, expected: Arrays) -> Comparison:
    if "boxes" in expected:
        return _compare_detections(actual, expected)
    passed, differences, values = True, [], []
    for name, value in expected.items():
        if actual[name].shape != value.shape:
            return Comparison(False, f"{name} is {actual[name].shape}, not {value.shape}")
        differences.append(np.abs(actual[name] - value).max())
        values.append(np.abs(value).max())
        passed &= bool(differences[-1] <= TOLERANCE * values[-1])
    summary = f"largest difference {np.max(differences):.1e}, in values up to {np.max(values):.3g}"
    return Comparison(passed, summary)


def _noise(model: Any, batch: int, height: int, width: int) -> np.ndarray:
    """Blobs and grain, in the range of the training images."""
    random, channels = torch.Generator().manual_seed(0), model.backbone.in_channels
    blobs = torch.randn(batch, channels, height // 16 + 2, width // 16 + 2, generator=random)
    x = F.interpolate(blobs, (height, width), mode="bilinear")
    x += 0.2 * torch.randn(x.shape, generator=random)
    preprocessor = model.data_preprocessor
    return (x * getattr(preprocessor, "std", 58) + getattr(preprocessor, "mean", 116)).numpy()


def _compare_detections(actual: Arrays, expected: Arrays) -> Comparison:
    total = max(len(actual["boxes"]), len(expected["boxes"]))
    if total == 0:
        return Comparison(True, "neither finds anything")
    free = np.ones(len(actual["boxes"]), bool)
    box_gaps, score_gaps, wrong_pixels, pixels = [], [], 0, 0
    for i, box in enumerate(expected["boxes"]):
        box_gap = np.abs(actual["boxes"] - box).max(axis=1)
        score_gap = np.abs(actual["scores"] - expected["scores"][i])
        fits = free & (box_gap <= BOX_TOLERANCE) & (score_gap <= TOLERANCE)
        for name in ("labels", "image_index"):
            fits &= actual[name] == expected[name][i]
        if not fits.any():
            continue
        twin = np.where(fits, box_gap, np.inf).argmin()
        free[twin] = False
        box_gaps.append(box_gap[twin])
        score_gaps.append(score_gap[twin])
        if "masks" in expected:
            wrong_pixels += int((actual["masks"][twin] != expected["masks"][i]).sum())
            pixels += int((actual["masks"][twin] | expected["masks"][i]).sum())
    summary = f"{len(box_gaps)} of {total} detections match"
    if box_gaps:
        summary += f"; largest difference {max(score_gaps):.1e} in scores"
        summary += f", {max(box_gaps):.1e} px in boxes"
    if box_gaps and "masks" in expected:
        summary += f"; {wrong_pixels:,} of {pixels:,} mask pixels differ"
    passed = len(box_gaps) >= LEAST_MATCHED * total and wrong_pixels <= MASK_TOLERANCE * pixels
    return Comparison(passed, summary)
