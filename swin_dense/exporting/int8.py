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
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, DefaultScope

from ..checkpoints import published_config, read_checkpoint
from ..config.files import load_config
from ..config.stored import stored_test_config
from ..config.walk import innermost_dataset
from ..data.description import spread
from ..data.folder import Folder
from ..data.inspection import inspect_dataset
from ..errors import DataError
from ..evaluation.scores import plain_scores
from ..inference.exported_model import ExportedModel
from ..inference.inputs import Failure, open_image, still_of
from ..inference.running import predict_tiled, predict_whole
from ..messages import option
from ..options import EvaluateOptions
from ..progress import tracked
from ..results import Result
from ..tasks import TASKS, task_for
from ..tiles import Tiling
from ..training.isolation import isolated
from ..training.remembered import recall
from ..training.resolve import resolve_for_testing
from ..training.tiled_evaluation import add_result, label_steps
from .export import Trial
from .quantization import quantize

_log = logging.getLogger("swin_dense")

CALIBRATION_IMAGES = 32
_UNRESIZED_TILE = 512  # for a backbone without a config, whose images may be of any size
_MOST_POINTS_LOST = 1


def quantize_and_try(
    model: onnx.ModelProto, options: EvaluateOptions
) -> tuple[dict[str, Trial], tuple[str, ...]]:
    """Changes `model`. Gives the trials of "fp32" and "int8", and the layers kept in fp32."""
    checkpoint = options.checkpoint
    config = options.config or published_config(checkpoint)
    options = replace(options, config=str(config) if config else None)
    # Metrics and pycocotools print their own tables.
    with isolated(), TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        MMLogger.get_instance("export", log_level="ERROR")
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
    return {k: Trial(scores[k], sizes[k], statistics.median(seconds[k])) for k in files}, kept


@contextmanager
def _unlogged() -> Iterator[None]:
    before, _log.disabled = _log.disabled, True
    try:
        yield
    finally:
        _log.disabled = before


def _runnable(model: onnx.ModelProto, checkpoint: Any) -> ExportedModel:
    return ExportedModel(copy.deepcopy(model), Path(checkpoint), "cpu")


def _split(options: EvaluateOptions, folder: str) -> tuple[Any, Any]:
    """The dataset that `test` would read, and its metrics' config."""
    checkpoint = read_checkpoint(options.checkpoint)
    cfg = (
        load_config(options.config) if options.config else stored_test_config(checkpoint, tta=False)
    )
    cfg.work_dir = folder
    resolve_for_testing(cfg, recall(cfg, options, checkpoint), checkpoint)
    task, dataset = task_for(cfg), innermost_dataset(cfg.test_dataloader)
    if task.can_tile:  # and so its images may be huge
        dataset["pipeline"] = label_steps(dataset["pipeline"])
    DefaultScope.get_instance(f"export-{options.split}", scope_name=task.scope)
    return DATASETS.build(dataset), cfg.test_evaluator


def _images_of(options: EvaluateOptions, folder: str) -> list[Any]:
    dataset, _ = _split(options, folder)
    chosen = spread(range(len(dataset)), CALIBRATION_IMAGES)
    return [dataset.get_data_info(number)["img_path"] for number in chosen]


def _backbone_images(options: EvaluateOptions, folder: str) -> list[list[Any]]:
    """Of train and val. Any dataset will do, whatever its task and classes."""
    splits = "train", "val"
    if options.data:
        dataset, _ = inspect_dataset(Folder(options.data, Path(folder)), stuff_classes=None)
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
    """The images as the network gets them, or else tiles of them."""
    tile = model.tile or (None if model.test_steps else _UNRESIZED_TILE)
    count, tiles = CALIBRATION_IMAGES if model.tile else len(paths), random.Random(0)
    for number in tracked(range(count), label, count):
        image = open_image(still_of(paths[number % len(paths)]), model)
        rows, columns = (slice(0, side) for side in image.size)
        if tile:
            rows, columns = tiles.choice(Tiling.of(tile).windows(image.size))
        pixels, _ = image.read(rows)
        yield model.prepare(pixels[:, columns], native_size=bool(tile)).data[None]


def _scores(files: dict[str, ExportedModel], dataset: Any, metrics: Any) -> tuple[dict, dict]:
    """Each file's scores, and its seconds for each image. They take turns."""
    evaluators, seconds = {name: Evaluator(metrics) for name in files}, defaultdict(list)
    for evaluator in evaluators.values():
        evaluator.dataset_meta = dataset.metainfo
    for number in tracked(range(len(dataset)), "scoring", len(dataset)):
        for name, model in files.items():
            sample, start = dataset[number]["data_samples"], time.perf_counter()
            result = _predicted(model, sample.img_path)
            seconds[name].append(time.perf_counter() - start)
            add_result(sample, result)
            evaluators[name].process([sample])
    return {k: plain_scores(each.evaluate(len(dataset))) for k, each in evaluators.items()}, seconds


def _predicted(model: ExportedModel, path: str) -> Result:
    if model.tile:
        return predict_tiled(model, path, Tiling.of(model.tile))
    (result,) = predict_whole(model, [still_of(path)], 1, False)
    if isinstance(result, Failure):
        raise result.error
    return result


def _feature_errors(files: dict[str, ExportedModel], paths: list[Any]) -> tuple[dict, dict]:
    """A backbone has no score: each level's distance from fp32, as a share of its norm."""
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
