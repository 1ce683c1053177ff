"""The `finetune` recipe: a rule that adapts a config to a small dataset and a run of any length.

A short run is limited by how fast the new heads learn, so it gets higher rates and little
regularisation. As the run grows, both return towards the config's own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from ..config.families import family_of
from ..config.pipelines import drop_steps, test_scale
from ..config.schedule import Length
from ..config.source import OWN_SIZES, OWN_STEPS
from ..config.walk import as_list, innermost_dataset, nodes, type_name

IsSet = Callable[..., bool]  # whether the user has set any of these dotted keys

_NOMINAL_STEPS = 10_000  # any length will do: the schedule is fitted afterwards
_PIPELINES = ("train_dataloader.dataset.pipeline", "train_dataloader.dataset.dataset.pipeline")


@dataclass(frozen=True)
class Recipe:
    lr: float  # of heads of the paper's width, in a short run
    backbone_share: float  # of that rate
    adapt: Callable[[Config, float, IsSet], None]  # given the share of regularisation to keep
    batch_size: int = 2  # that the rate was chosen for

    def apply(self, cfg: Config, length: Length, is_set: IsSet) -> None:
        """Set the augmentation, the losses and the schedule's shape. The plan has the rates."""
        regularisation = min(1.0, max(0.0, (length.epochs - 10) / 40))
        backbone, wrapper = cfg.model.backbone, cfg.optim_wrapper
        if "drop_path_rate" in backbone and not is_set("model.backbone.drop_path_rate"):
            backbone.drop_path_rate = round(backbone.drop_path_rate * regularisation, 3)
        self.adapt(cfg, regularisation, is_set)
        if not family_of(cfg.model).matches_queries:  # those bring their own clipping
            if "betas" in wrapper.optimizer and not is_set("optim_wrapper.optimizer.betas"):
                wrapper.optimizer.betas = (
                    0.9,
                    0.99,
                )  # 0.999 remembers the first steps for too long
            if not is_set("optim_wrapper.clip_grad.max_norm"):
                wrapper.clip_grad = dict(wrapper.get("clip_grad") or {}, max_norm=5.0)
            if cfg.get("auto_scale_lr") and not is_set("auto_scale_lr.base_batch_size"):
                cfg.auto_scale_lr.base_batch_size = self.batch_size
        if is_set("param_scheduler"):
            return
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


def _scales_are_free(cfg: Config, is_set: IsSet) -> bool:
    pads_to_its_crop = (cfg.model.get("data_preprocessor") or {}).get("batch_augments")
    return not (is_set(OWN_SIZES, *_PIPELINES) or pads_to_its_crop)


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
    if not roi_head or family_of(cfg.model).matches_queries:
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
    if roi_head.get("mask_head") and not is_set("optim_wrapper.paramwise_cfg.custom_keys.roi_head"):
        keys = cfg.optim_wrapper.setdefault("paramwise_cfg", {}).setdefault("custom_keys", {})
        keys["roi_head.mask_head"] = dict(lr_mult=2.0)


def _adapt_segmentor(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    for step in innermost_dataset(cfg.train_dataloader)["pipeline"]:
        if "ratio_range" in step and _scales_are_free(cfg, is_set):
            low, high = 1.0 - 0.5 * regularisation, 1.4 + 0.6 * regularisation
            step["ratio_range"] = (round(low, 3), round(high, 3))
    if not regularisation and not is_set(OWN_STEPS, *_PIPELINES):
        drop_steps(cfg, lambda step: type_name(step) == "PhotoMetricDistortion")
    # Cross-entropy alone leaves small classes unlearnt for thousands of steps.
    head = as_list(cfg.model.decode_head)[-1]
    losses = as_list(head.get("loss_decode"))
    if len(losses) == 1 and not is_set("model.decode_head.loss_decode.type"):
        head["loss_decode"] = [*losses, dict(type="BatchDiceLoss", loss_weight=1.5)]


def _adapt_classifier(cfg: Config, regularisation: float, is_set: IsSet) -> None:
    if not regularisation and not is_set("model.train_cfg"):
        cfg.model.train_cfg = dict.fromkeys(cfg.model.get("train_cfg") or (), 0.0)  # no mixup
    if not regularisation and not is_set(OWN_STEPS, *_PIPELINES):
        drop_steps(cfg, lambda step: type_name(step) == "RandAugmentPhoto")


FOR_DETECTORS = Recipe(3e-4, 0.5, _adapt_detector)
FOR_SEGMENTORS = Recipe(6e-4, 0.25, _adapt_segmentor)
FOR_CLASSIFIERS = Recipe(6e-4, 0.25, _adapt_classifier, batch_size=32)
