"""A config, flags and a dataset in; the one config that the runner runs out."""

import copy
import logging
import math
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import get_world_size
from mmengine.utils import import_modules_from_strings

from ..config import loaders as datasets
from ..config import pipelines, schedule
from ..config.batch import apply_batch_options, describe_batch, take_over_amp
from ..config.model import ModelShape, fit_model
from ..config.walk import innermost_dataset, set_max_dets, use_tta
from ..data import Prepared, prepare
from ..errors import ConfigError, DataError
from ..tasks import task_of
from ..weights.checkpoint import Checkpoint, find_checkpoint
from .options import RunOptions, ScoreOptions, TrainOptions
from .processes import on_first_process
from .remembered import remember

_log = logging.getLogger("swin_dense")

_TRAINING_ONLY = [
    "train_dataloader",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "val_dataloader",
    "val_cfg",
    "val_evaluator",
    "amp",
]


def fit_for_training(cfg: Config, options: TrainOptions) -> None:
    _start(cfg, options, "train")
    if options.data:
        data = _prepare(cfg, options, options.data, "train")
        datasets.read_as_prepared(cfg)
        for phase, split in (("train", "train"), ("val", "val"), ("test", "val")):
            if cfg.get(f"{phase}_dataloader"):
                datasets.use_split(cfg, phase, data, data.splits[split])
        fit_model(cfg, ModelShape.of_data(data))
    _apply_shared_flags(cfg, options)
    _apply_start_flags(cfg, options)
    if options.batch_size:
        cfg.train_dataloader.batch_size = options.batch_size
    if options.lr:
        cfg.optim_wrapper.optimizer.lr = options.lr
    if options.val_loss:
        cfg.custom_hooks = [*(cfg.get("custom_hooks") or []), dict(type="ValLossHook")]
    if options.tensorboard:
        visualizer = cfg.setdefault("visualizer", dict(type="Visualizer"))
        backends = visualizer.get("vis_backends") or [dict(type="LocalVisBackend")]
        cfg.visualizer["vis_backends"] = [*backends, dict(type="TensorboardVisBackend")]

    overridden = copy.deepcopy(cfg)  # what --cfg-options will make of the data and the batch
    _override(overridden, options)
    datasets.require_own_files(overridden, ("train", "val"))
    if options.iters:
        schedule.run_for_steps(cfg, options.iters)
    elif options.epochs:
        schedule.run_for_epochs(cfg, options.epochs, _steps_per_epoch(overridden, options))
    apply_batch_options(
        cfg, amp=options.amp, accumulate=options.accumulate, auto_scale_lr=options.auto_scale_lr
    )
    remember(cfg, options)
    _override(cfg, options)
    cfg.class_names = datasets.classes_of(cfg, "train")
    take_over_amp(cfg)
    describe_batch(cfg)


def fit_for_testing(cfg: Config, options: ScoreOptions, checkpoint: Checkpoint) -> None:
    _start(cfg, options, "test")
    if checkpoint.task not in (None, cfg.task):
        raise ConfigError(
            f"{checkpoint.path} is a {checkpoint.task} model, but {options.config} is for "
            f"{cfg.task}. Give the config that it was trained with."
        )
    shape = None
    if checkpoint.classes:
        shape = ModelShape(checkpoint.classes)
        if checkpoint.config:
            shape = ModelShape.of_trained(checkpoint.config, checkpoint.classes)
    root = options.data
    if options.split and not root:
        root = Path(innermost_dataset(cfg.test_dataloader).get("data_root") or "data")
    if root:
        split = options.split or "val"
        data = _prepare(cfg, options, root, "test", classes=checkpoint.classes, splits=[split])
        shape = shape or ModelShape(data.classes)
        _require_same_pixels(data, shape, root)
        datasets.read_as_prepared(cfg)
        fit_model(cfg, shape)
        datasets.use_split(cfg, "test", data, next(iter(data.splits.values())))
    _apply_shared_flags(cfg, options)
    if options.batch_size:
        cfg.test_dataloader.batch_size = options.batch_size
    if options.out:
        dump = "FastDumpDetResults" if cfg.task == "detection" else "DumpResults"
        metrics = cfg.test_evaluator
        metrics = list(metrics) if isinstance(metrics, list) else [metrics]
        cfg.test_evaluator = [*metrics, dict(type=dump, out_file_path=str(options.out))]
    cfg.update(dict.fromkeys(_TRAINING_ONLY), load_from=str(checkpoint.path), resume=False)
    apply_batch_options(cfg, amp=options.amp, accumulate=None, auto_scale_lr=False)
    _override(cfg, options)
    datasets.require_own_files(cfg, ("test",))
    cfg.class_names = datasets.classes_of(cfg, "test")
    if options.tta:
        use_tta(cfg)


def _start(cfg: Config, options: RunOptions, phase: str) -> None:
    if not cfg.get(f"{phase}_dataloader"):
        raise ConfigError(
            f"{options.config} has no `{phase}_dataloader`: it is not a whole config."
        )
    cfg.task = task_of(cfg)
    cfg.launcher = options.launcher
    datasets.use_our_metrics(cfg)


def _prepare(
    cfg: Config, options: RunOptions, root: Path, purpose: str, **choices: Any
) -> Prepared:
    source = zlib.crc32(repr((root.absolute(), choices)).encode(errors="replace"))
    folder = Path(cfg.work_dir, "prepared", f"{purpose}-{source:08x}")
    data = on_first_process(partial(prepare, root, cfg.task, folder, **choices))
    sizes = ", ".join(f"{split.images} {name}" for name, split in data.splits.items())
    _log.info(f"Data: {root} ({data.format}): {len(data.classes)} classes; {sizes} images")
    for note in data.notes:
        _log.info(note)
    heeded = {
        "--no-flip": options.no_flip,
        "--max-dets": (options.max_dets or 0) >= data.max_objects,
    }
    for warning in data.warnings:
        if not any(given and flag in warning for flag, given in heeded.items()):
            _log.warning(warning)
    return data


def _require_same_pixels(data: Prepared, shape: ModelShape, root: Path) -> None:
    if data.pixel_type != shape.pixel_type or (data.bands not in (1, shape.bands)):
        raise DataError(
            f"The images in {root} have {data.bands} band(s) of {data.pixel_type}, but the model "
            f"was trained on {shape.bands} of {shape.pixel_type}. Test it on images of that kind."
        )


def _apply_shared_flags(cfg: Config, options: RunOptions) -> None:
    if options.image_size:
        pipelines.set_image_size(cfg, options.image_size)
    if options.no_flip:
        pipelines.forbid_flips(cfg)
    if options.max_dets:
        set_max_dets(cfg, options.max_dets)
    if options.seed is not None:
        cfg.randomness = {**(cfg.get("randomness") or {}), "seed": options.seed}


def _apply_start_flags(cfg: Config, options: TrainOptions) -> None:
    if options.pretrained:
        cfg.model.backbone.pop("pretrained", None)
        cfg.model.backbone["init_cfg"] = (
            None
            if options.pretrained.lower() == "none"
            else dict(type="Pretrained", checkpoint=options.pretrained)
        )
    if options.load_from:
        remote = "://" in options.load_from
        cfg.load_from = options.load_from if remote else str(find_checkpoint(options.load_from))


def _steps_per_epoch(cfg: Config, options: TrainOptions) -> int:
    images = math.ceil(datasets.training_images(cfg) / get_world_size())
    batches = images / cfg.train_dataloader.get("batch_size", 1)
    batches = math.floor(batches) if cfg.train_dataloader.get("drop_last") else math.ceil(batches)
    return max(1, math.ceil(batches / (options.accumulate or 1)))


def _override(cfg: Config, options: RunOptions) -> None:
    for key, value in options.cfg_options.items():
        try:
            cfg.merge_from_dict({key: copy.deepcopy(value)})
        except (KeyError, TypeError, IndexError, AssertionError) as error:
            raise ConfigError(f"--cfg-options {key} does not fit the config: {error}") from error
    if any(key.startswith("custom_imports") for key in options.cfg_options):
        import_modules_from_strings(**cfg.custom_imports)
