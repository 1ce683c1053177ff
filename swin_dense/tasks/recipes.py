"""The `finetune` recipe: a rule that adapts a config to a small dataset and a run of any length.

A short run is limited by how fast the new heads learn, so it gets higher rates and little
regularisation. As the run grows, both return towards the config's own. Each task has its `Recipe`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mmengine.config import Config

from ..config.families import family_of
from ..config.schedule import Length
from ..config.source import OWN_SIZES, OWN_STEPS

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


def scales_are_free(cfg: Config, is_set: IsSet) -> bool:
    """Whether a recipe may change the range of scales that training sees."""
    pads_to_its_crop = (cfg.model.get("data_preprocessor") or {}).get("batch_augments")
    return not (is_set(OWN_SIZES, *_PIPELINES) or pads_to_its_crop)


def steps_are_free(is_set: IsSet) -> bool:
    """Whether the user has left the training pipeline as it was."""
    return not is_set(OWN_STEPS, *_PIPELINES)
