"""A dry run: how long the run would take, and pictures of the samples that it would learn from."""

import contextlib
import copy
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from PIL import Image

from ..config.model import set_backbone_weights
from ..errors import OutputError
from ..images import rle
from ..images.colours import colour_of
from ..images.drawing import draw_caption, draw_instances, draw_label_map
from ..messages import option
from ..options import TrainOptions
from ..outputs import OUTPUT_MARKER, OwnFiles, claim_output
from .engine.runner import DenseRunner
from .processes import on_rank_zero

_log = logging.getLogger("swin_dense")

_PICTURES = [f"sample_{number:02d}.jpg" for number in range(16)]
_GREY = (128, 128, 128)
_BATCHES = 6  # the first two pay for starting workers and for allocating memory


class _Measured(Exception):
    """Ends a loop without the checkpoint that stopping it in good order would write."""


class _Stopwatch(Hook):
    def __init__(self) -> None:
        self._times: list[float] = []

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        torch.ones(1, device=runner.cfg.device).item()  # waits for the device
        self._times.append(time.perf_counter())
        if len(self._times) > _BATCHES:
            raise _Measured

    after_val_iter = after_train_iter

    def seconds_per_batch(self, loop: Callable[[], Any]) -> float:
        self._times = [time.perf_counter()]
        with contextlib.suppress(_Measured):
            loop()
        gaps = [later - earlier for earlier, later in pairwise(self._times)]
        return statistics.median(gaps[2:] or gaps[-1:])


def folder_for_samples(options: TrainOptions) -> OwnFiles | None:
    """Refuse a `show_dir` in which the pictures would replace a file or join the dataset."""
    if (folder := options.show_dir) is None:
        return None
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{option('show_dir', folder)} is a file. Give a folder.")
    is_in_data = any(folder.resolve().is_relative_to(root.resolve()) for root in options.data or ())
    if is_in_data and any(folder.glob("*")) and not (folder / OUTPUT_MARKER).exists():
        raise OutputError(
            f"{option('show_dir', folder)} is part of the dataset. Choose a folder of its own."
        )
    pictures = OwnFiles(folder, "dry-run")
    pictures.require_free(_PICTURES)
    return pictures


def rehearse(cfg: Config, pictures: OwnFiles | None = None) -> str:
    """Run a few steps from random weights in `cfg.work_dir`, and return a time estimate in words.

    The run's first samples are drawn into `pictures`.
    """
    cfg = copy.deepcopy(cfg)
    cfg.update(load_from=None, log_to=None, custom_hooks=None)
    cfg.default_hooks = dict(cfg.get("default_hooks") or {}, checkpoint=None)
    cfg.default_hooks.pop("early_stopping", None)
    set_backbone_weights(cfg.model, None)
    runner, stopwatch = DenseRunner.from_cfg(cfg), _Stopwatch()
    runner.register_hook(stopwatch)
    if pictures:  # from a loader of their own, since an InfiniteSampler can be read only once
        loader = runner.build_train_loop(copy.deepcopy(cfg.train_cfg)).dataloader
        on_rank_zero(lambda: _draw_first_samples(loader, cfg, pictures))
    loop = runner.train_loop
    steps = loop.max_iters
    validations = math.ceil((cfg.train_cfg.get("max_epochs") or steps) / loop.val_interval)
    loop.val_begin = math.inf
    step = stopwatch.seconds_per_batch(runner.train)
    validation = 0.0
    if runner.val_loop is not None:
        validation = stopwatch.seconds_per_batch(runner.val_loop.run) * len(runner.val_dataloader)
    total = timedelta(seconds=round(steps * step + validations * validation))
    return (
        f"about {total}: {steps:,} steps of {step:.2f} s, and {validations} validation(s) of "
        f"{validation:.0f} s"
    )


def _draw_first_samples(loader: Any, cfg: Config, pictures: OwnFiles) -> None:
    claim_output(pictures.folder)
    with contextlib.closing(loader.from_step(0)) as steps:
        batches = (batch for step in steps for batch in step)
        samples = (s for b in batches for s in zip(b["inputs"], b["data_samples"], strict=True))
        for name, (pixels, sample) in zip(_PICTURES, samples, strict=False):
            drawn = _draw(pixels, sample, cfg.class_names, cfg.task)
            picture = draw_caption(drawn, [Path(sample.img_path).name])
            with pictures.writing(name) as file:
                picture.save(file, "JPEG", quality=90)
    _log.info(f"Drew the first {len(_PICTURES)} training samples in {pictures.folder}")


def _draw(pixels: torch.Tensor, sample: Any, names: Sequence[str], task: str) -> Image.Image:
    """Draw a sample as the model gets it. Ignored objects are grey, and ignored pixels bare."""
    image = (pixels.flip(0) if len(pixels) == 3 else pixels).permute(1, 2, 0).numpy()  # from BGR
    if "gt_label" in sample:
        return draw_caption(image, [names[int(sample.gt_label)]])
    if "gt_instances" not in sample:
        return draw_label_map(image, sample.gt_sem_seg.data[0].numpy(), names)
    if task == "panoptic":
        labels, things = sample.gt_sem_seg.sem_seg[0].numpy(), sample.gt_instances.masks.masks
        objects = np.concatenate([np.zeros_like(labels)[None], things]).argmax(axis=0)
        return draw_label_map(image, labels, names, objects=objects)
    groups = [each for each in (sample.gt_instances, sample.ignored_instances) if len(each)]
    boxes = [box.tolist() for each in groups for box in getattr(each.bboxes, "tensor", each.bboxes)]
    masks = [rle.encode(m) for each in groups if "masks" in each for m in each.masks.to_ndarray()]
    labels = sample.gt_instances.labels.tolist()
    colours = [colour_of(label if len(names) > 1 else i) for i, label in enumerate(labels)]
    ignored = len(boxes) - len(labels)
    return draw_instances(
        image,
        boxes,
        labels + [len(names)] * ignored,
        [*(names if len(names) > 1 else [""]), "ignored"],  # one class needs no tags
        masks=masks or None,
        colours=colours + [_GREY] * ignored,
    )
