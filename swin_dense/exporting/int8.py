"""`export --int8`: calibrating on the training split, and trying both files on val."""

import copy
import io
import logging
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import numpy as np
import onnx
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, DefaultScope

from ..checkpoints import published_config, read_checkpoint
from ..config.walk import innermost_dataset
from ..data.description import spread
from ..data.inspection import inspect_datasets
from ..errors import DataError
from ..evaluation.loop import predictions
from ..evaluation.scores import plain_scores
from ..inference.exported_model import ExportedModel
from ..inference.inputs import as_input, open_image
from ..inference.options import PredictorOptions
from ..inference.predictor import Predictor
from ..messages import option
from ..options import EvaluateOptions
from ..plan.testing import config_for_test, open_for_test
from ..progress import tracked
from ..tasks import TASKS, task_for
from ..tiles import Tiling
from .quantization import quantize

_log = logging.getLogger("swin_dense")

CALIBRATION_IMAGES = 32
_UNRESIZED_TILE = 512  # for a backbone without a config, whose images may be of any size
_MOST_POINTS_LOST = 1


def quantize_and_try(
    model: onnx.ModelProto, options: EvaluateOptions
) -> tuple[dict[str, dict], tuple[str, ...]]:
    """Change `model`. Return a `Trial`'s fields for "fp32" and "int8", and the fp32 layers."""
    checkpoint = options.checkpoint
    config = options.config or published_config(checkpoint)
    options = replace(options, config=str(config) if config else None)
    with _silent_metrics(), TemporaryDirectory() as folder:
        files, sizes = {"fp32": _runnable(model, checkpoint)}, {"fp32": model.ByteSize()}
        if (task := files["fp32"].task) == "backbone":
            train, val = _backbone_images(options, folder)
        else:
            val, metrics = _split(options, folder)
            with _unlogged():  # or the dataset's problems would be listed again
                train = _images_of(replace(options, split="train"), folder)
        kept = quantize(model, _inputs(files["fp32"], train, "calibrating"))
        files["int8"], sizes["int8"] = _runnable(model, checkpoint), model.ByteSize()
        if task == "backbone":
            scores, seconds = _feature_errors(files, val)
        else:
            scores, seconds = _scores(files, val, metrics)
            _warn_of_losses(task, **scores)
    medians = {name: statistics.median(seconds[name]) for name in files}
    return {k: dict(scores=scores[k], size=sizes[k], seconds=medians[k]) for k in files}, kept


@contextmanager
def _silent_metrics() -> Iterator[None]:
    """Metrics log their tables to mmengine's latest logger, and pycocotools prints its own."""
    MMLogger.get_instance(name := f"export-{uuid4()}", log_level="ERROR")
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        del MMLogger._instance_dict[name]


@contextmanager
def _unlogged() -> Iterator[None]:
    before, _log.disabled = _log.disabled, True
    try:
        yield
    finally:
        _log.disabled = before


def _runnable(model: onnx.ModelProto, checkpoint: Any) -> ExportedModel:
    return ExportedModel(copy.deepcopy(model), Path(checkpoint), PredictorOptions(device="cpu"))


def _split(options: EvaluateOptions, folder: str) -> tuple[Any, Any]:
    """Build the dataset that `test` would read, and return it with its metrics' config."""
    cfg = config_for_test(open_for_test(options), options, Path(folder))
    task, dataset = task_for(cfg), innermost_dataset(cfg.test_dataloader)
    dataset["pipeline"] = task.label_steps(dataset["pipeline"])
    with DefaultScope.overwrite_default_scope(task.scope):
        return DATASETS.build(dataset), cfg.test_evaluator


def _images_of(options: EvaluateOptions, folder: str) -> list[Any]:
    dataset, _ = _split(options, folder)
    chosen = spread(range(len(dataset)), CALIBRATION_IMAGES)
    return [dataset.get_data_info(number)["img_path"] for number in chosen]


def _backbone_images(options: EvaluateOptions, folder: str) -> list[list[Any]]:
    """Choose images of train and of val. Any dataset will do, whatever its task and classes."""
    splits = "train", "val"
    if options.data:
        dataset = inspect_datasets(options.data, Path(folder), stuff_classes=None).dataset
        chosen = (spread(dataset.splits().get(name, []), CALIBRATION_IMAGES) for name in splits)
        if all(images := [[sample.image for sample in samples] for samples in chosen]):
            return images
    elif options.config or read_checkpoint(options.checkpoint).config:
        return [_images_of(replace(options, split=name), folder) for name in splits]
    raise DataError(
        f"{option('int8', True)} needs training and validation images like those that the backbone "
        f"will see. Give a dataset that `swin-dense check` accepts with {option('data')}."
    )


def _inputs(model: ExportedModel, paths: list[Any], label: str) -> Iterator[np.ndarray]:
    """Yield the images as the network gets them, or else tiles of them."""
    tile = model.tile or (None if model.test_steps else _UNRESIZED_TILE)
    count, tiles = CALIBRATION_IMAGES if model.tile else len(paths), random.Random(0)
    for number in tracked(range(count), label, count):
        image = open_image(as_input(paths[number % len(paths)]), model)
        rows, columns = (slice(0, side) for side in image.size)
        if tile:
            rows, columns = tiles.choice(Tiling.of(tile).windows(image.size))
        pixels, _ = image.read(rows)
        yield model.prepare(pixels[:, columns], native_size=bool(tile)).data[None]


def _scores(files: dict[str, ExportedModel], dataset: Any, metrics: Any) -> tuple[dict, dict]:
    """Return each file's scores, and its seconds for each image. The files take turns."""
    task, numbers, runs = TASKS[files["fp32"].task].openmmlab, range(len(dataset)), {}
    with DefaultScope.overwrite_default_scope(task.scope):
        evaluators, seconds = {name: Evaluator(metrics) for name in files}, defaultdict(list)
    for evaluator in evaluators.values():
        evaluator.dataset_meta = dataset.metainfo
    for name, model in files.items():
        samples = (dataset[number]["data_samples"] for number in numbers)
        runs[name] = predictions(Predictor.for_scoring(model), samples, attrgetter("img_path"))
    for _ in tracked(numbers, "scoring", len(dataset)):
        for name, run in runs.items():
            start = time.perf_counter()
            sample, result = next(run)
            seconds[name].append(time.perf_counter() - start)
            task.put_result(sample, result)
            evaluators[name].process([sample])
    return {k: plain_scores(each.evaluate(len(dataset))) for k, each in evaluators.items()}, seconds


def _feature_errors(files: dict[str, ExportedModel], paths: list[Any]) -> tuple[dict, dict]:
    """A backbone has no score, so measure each level's distance from fp32, by its norm."""
    errors, seconds = defaultdict(list), defaultdict(list)
    for images in _inputs(files["fp32"], paths, "comparing"):
        levels = {}
        for name, model in files.items():
            start = time.perf_counter()
            levels[name] = model.outputs(images)
            seconds[name].append(time.perf_counter() - start)
        for key, exact in levels["fp32"].items():
            gap = np.linalg.norm(levels["int8"][key] - exact) / np.linalg.norm(exact)
            errors[f"{key} error"].append(float(gap))
    means = {key: statistics.mean(values) for key, values in errors.items()}
    return {"fp32": dict.fromkeys(means, 0.0), "int8": means}, seconds


def _warn_of_losses(task: str, fp32: dict[str, float], int8: dict[str, float]) -> None:
    points = 100 if TASKS[task].decimals > 2 else 1  # COCO's scores are fractions
    lost = {
        name: points * (fp32[key] - int8.get(key, 0))
        for key, name in TASKS[task].headlines.items()
        if key in fp32
    }
    if much := [f"{x:.1f} of {name}" for name, x in lost.items() if x > _MOST_POINTS_LOST]:
        _log.warning(
            f"int8 loses more than a point on val: {', '.join(much)}. Where that matters, export "
            "in fp32."
        )
