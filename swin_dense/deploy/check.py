"""Comparing an exported file in ONNX Runtime with the model in PyTorch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.nn import functional as F

from .detection import SCORE_THRESHOLD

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


def comparisons(file: bytes, model: Any, task: str) -> Iterator[Comparison]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if task == "detection":  # it finds nothing in noise, and two empty lists would prove nothing
        file = _without_score_threshold(file)
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    for size in SIZES:
        images = _noise(model, *size)
        expected = in_pytorch(model, task, images, score_thr=0.0)
        result = compare(in_runtime(session, images), expected)
        yield Comparison(result.passed, f"{'x'.join(map(str, images.shape))}: {result.summary}")


def _without_score_threshold(file: bytes) -> bytes:
    model = onnx.load_from_string(file)
    (constant,) = (each for each in model.graph.initializer if each.name == SCORE_THRESHOLD)
    constant.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, np.float32), SCORE_THRESHOLD))
    return model.SerializeToString()


def in_runtime(session: onnxruntime.InferenceSession, images: np.ndarray) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


@torch.no_grad()
def in_pytorch(model: Any, task: str, images: np.ndarray, score_thr: float | None = None) -> Arrays:
    """What testing gives for these raw RGB pixels, in the form of the file's outputs."""
    height, width = size = images.shape[2:]
    as_loaded = images[:, ::-1] if images.shape[1] == 3 else images
    inputs = list(torch.from_numpy(as_loaded.copy()))
    shapes = dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
    if task == "detection":
        return _detections(model, inputs, shapes, score_thr)
    from mmseg.structures import SegDataSample

    samples = [SegDataSample(metainfo=shapes) for _ in inputs]
    x = model.data_preprocessor(dict(inputs=inputs, data_samples=samples))["inputs"]
    if task == "backbone":
        levels = zip(model.backbone.strides, model.backbone(x[..., :height, :width]), strict=True)
        return {f"stride{stride}": level.numpy() for stride, level in levels}
    if task == "classification":
        return {"logits": model(x).numpy()}
    logits = model.inference(x, [dict(shapes, img_shape=x.shape[2:])])
    return {"logits": logits[..., :height, :width].numpy()}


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
    random, bands = torch.Generator().manual_seed(0), model.backbone.in_channels
    blobs = torch.randn(batch, bands, height // 16 + 2, width // 16 + 2, generator=random)
    x = F.interpolate(blobs, (height, width), mode="bilinear")
    x += 0.2 * torch.randn(x.shape, generator=random)
    preprocessor = model.data_preprocessor
    return (x * getattr(preprocessor, "std", 58) + getattr(preprocessor, "mean", 116)).numpy()


def _detections(model: Any, inputs: list, shapes: dict, score_thr: float | None) -> Arrays:
    from mmdet.structures import DetDataSample

    cfg = model.roi_head.test_cfg
    usual = cfg.score_thr
    cfg.score_thr = usual if score_thr is None else score_thr
    try:
        samples = [DetDataSample(metainfo=shapes) for _ in inputs]
        samples = model.test_step(dict(inputs=inputs, data_samples=samples))
    finally:
        cfg.score_thr = usual
    found = [sample.pred_instances for sample in samples]
    fields = dict(boxes="bboxes", scores="scores", labels="labels")
    if model.roi_head.with_mask:
        fields["masks"] = "masks"
    arrays = {k: np.concatenate([x.get(v).numpy() for x in found]) for k, v in fields.items()}
    return arrays | {"image_index": np.repeat(np.arange(len(found)), [len(x) for x in found])}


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
