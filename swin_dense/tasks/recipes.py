"""The `finetune` recipe: a rule that adapts a config to a small dataset and a run of any length.

A short run is limited by how fast the new heads learn, so it gets higher rates and little
regularisation. As the run grows, both return towards the config's own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from ..config.addons import slow_backbone
from ..config.pipelines import drop_steps, test_scale
from ..config.schedule import Length
from ..config.walk import as_list, innermost_dataset, nodes, type_name

IsSet = Callable[..., bool]  # whether the user has set any of these dotted keys

_TUNED_STEPS = 120  # the length at which the rates were chosen
_NOMINAL_STEPS = 10_000  # any length will do: the schedule is fitted afterwards
_PIPELINE = "train_dataloader.dataset"


@dataclass(frozen=True)
class Recipe:
    lr: float  # of the heads
    backbone_factor: float
    full_dataset: tuple[int, int]  # classes and training images of the paper's own
    adapt: Callable[[Config, float, IsSet], None]  # given the share of regularisation to keep
    max_batch_size: int = 2

    def apply(self, cfg: Config, length: Length, is_set: IsSet) -> None:
        regularisation = min(1.0, max(0.0, (length.epochs - 10) / 40))
        backbone = cfg.model.backbone
        if "drop_path_rate" in backbone and not is_set("model.backbone.drop_path_rate"):
            backbone.drop_path_rate = round(backbone.drop_path_rate * regularisation, 3)
        self.adapt(cfg, regularisation, is_set)
        if not _matches_queries(cfg):  # those diverge at higher rates, and bring their own clipping
            self._set_optimizer(cfg, length.steps, is_set)
        cfg.pop("fitted_from", None)
        cfg.param_scheduler = [
            dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=200),
            dict(
                type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False, begin=0, end=_NOMINAL_STEPS
            ),
        ]
        cfg.train_cfg = dict(
            type="IterBasedTrainLoop", max_iters=_NOMINAL_STEPS, val_interval=_NOMINAL_STEPS // 10
        )

    def _set_optimizer(self, cfg: Config, steps: int, is_set: IsSet) -> None:
        wrapper = cfg.optim_wrapper
        if not is_set("optim_wrapper.optimizer.lr"):
            slower = min(1.0, _TUNED_STEPS / steps) ** 0.2
            wrapper.optimizer.lr = float(f"{self.lr * slower:.2g}")
        if "betas" in wrapper.optimizer and not is_set("optim_wrapper.optimizer.betas"):
            wrapper.optimizer.betas = (0.9, 0.99)  # 0.999 remembers the first steps for too long
        if not is_set("optim_wrapper.clip_grad"):
            wrapper.clip_grad = dict(max_norm=5.0)
        backbone = cfg.model.backbone
        pretrained = cfg.get("load_from") or backbone.get("init_cfg") or backbone.get("pretrained")
        if pretrained and not is_set("optim_wrapper.paramwise_cfg", "optim_wrapper.constructor"):
            slow_backbone(cfg, self.backbone_factor)


def default_steps(images: int, steps_per_epoch: int) -> int:
    """24 epochs of 100 images, more of fewer, and 12 from 400 images on."""
    return max(300, steps_per_epoch * max(12, round(240 / math.sqrt(images))))


def _matches_queries(cfg: Config) -> bool:
    return any(type_name(node) == "HungarianAssigner" for node in nodes(cfg.model))


def _scales_are_free(cfg: Config, is_set: IsSet) -> bool:
    pads_to_its_crop = (cfg.model.get("data_preprocessor") or {}).get("batch_augments")
    return not (is_set(_PIPELINE) or pads_to_its_crop)


def _stages(value: Any, key: str) -> list[tuple[str, dict]]:
    """One setting, or a cascade's list of them, each with its dotted key."""
    if isinstance(value, list):
        return [(f"{key}.{index}", stage) for index, stage in enumerate(value)]
    return [(key, value)] if value else []


def _adapt_detector(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    pipeline = innermost_dataset(cfg.train_dataloader)["pipeline"]
    scale = test_scale(cfg)
    geometric = [
        step for step in pipeline if any("Resize" in type_name(inner) for inner in nodes(step))
    ]
    if scale and len(geometric) == 1 and _scales_are_free(cfg, is_set):
        ratios = (round(0.8 - 0.2 * regularisation, 3), 1.1)
        pipeline[pipeline.index(geometric[0])] = dict(
            type="RandomResize", scale=scale, ratio_range=ratios, keep_ratio=True
        )
    roi_head = cfg.model.get("roi_head")
    if not roi_head or _matches_queries(cfg):
        return
    # Nearly all sampled RoIs are background, which is learnt within a few steps. Boxes and masks
    # are not, so they get a larger share of the gradient.
    for key, stage in _stages(
        (cfg.model.get("train_cfg") or {}).get("rcnn"), "model.train_cfg.rcnn"
    ):
        if not is_set(f"{key}.sampler.num"):
            stage["sampler"]["num"] = min(stage["sampler"]["num"], 256)
    for name, loss in (("bbox_head", "loss_bbox"), ("mask_head", "loss_mask")):
        for key, head in _stages(roi_head.get(name), f"model.roi_head.{name}"):
            weight = (head.get(loss) or {}).get("loss_weight")
            if weight == 1 and not is_set(f"{key}.{loss}.loss_weight"):
                head[loss]["loss_weight"] = 2.0
    if roi_head.get("mask_head") and not is_set("optim_wrapper.paramwise_cfg"):
        keys = cfg.optim_wrapper.setdefault("paramwise_cfg", {}).setdefault("custom_keys", {})
        keys["roi_head.mask_head"] = dict(lr_mult=2.0)


def _adapt_segmentor(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    for step in innermost_dataset(cfg.train_dataloader)["pipeline"]:
        if "ratio_range" in step and _scales_are_free(cfg, is_set):
            low, high = 1.0 - 0.5 * regularisation, 1.4 + 0.6 * regularisation
            step["ratio_range"] = (round(low, 3), round(high, 3))
    if not regularisation and not is_set(_PIPELINE):
        drop_steps(cfg, lambda step: type_name(step) == "PhotoMetricDistortion")
    # Cross-entropy alone leaves small classes unlearnt for thousands of steps.
    head = as_list(cfg.model.decode_head)[-1]
    losses = as_list(head.get("loss_decode"))
    if len(losses) == 1 and not is_set("model.decode_head.loss_decode"):
        head["loss_decode"] = [*losses, dict(type="BatchDiceLoss", loss_weight=1.5)]


def _adapt_classifier(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    backbone = cfg.model.backbone
    if "init_cfg" not in backbone and "pretrained" not in backbone:  # the paper's starts at random
        backbone.pretrained = True
    if not regularisation and not is_set("model.train_cfg"):
        cfg.model.train_cfg = dict.fromkeys(cfg.model.get("train_cfg") or (), 0.0)  # no mixup
    if not regularisation and not is_set(_PIPELINE):
        drop_steps(cfg, lambda step: type_name(step) == "RandAugmentPhoto")


FOR_DETECTORS = Recipe(3e-4, 0.5, (80, 118_287), _adapt_detector)
FOR_SEGMENTORS = Recipe(6e-4, 0.25, (150, 20_210), _adapt_segmentor)
FOR_CLASSIFIERS = Recipe(6e-4, 0.25, (1000, 1_281_167), _adapt_classifier, max_batch_size=32)
