"""--amp, --accumulate and --auto-scale-lr, and saying how the batch compares with the recipe's."""

import logging

from mmengine.config import Config
from mmengine.dist import get_world_size

from ..errors import ConfigError
from .walk import type_name

_log = logging.getLogger("swin_dense")


def apply_batch_options(
    cfg: Config, *, amp: str | None, accumulate: int | None, auto_scale_lr: bool
) -> None:
    if amp:
        cfg.amp = amp
    if accumulate:
        cfg.accumulate = accumulate
    if auto_scale_lr:
        if not (cfg.get("auto_scale_lr") or {}).get("base_batch_size"):
            raise ConfigError(
                "--auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config."
            )
        cfg.auto_scale_lr.enable = True


def take_over_amp(cfg: Config) -> None:
    """A config's own `AmpOptimWrapper` means --amp, which also works without a GPU."""
    wrapper = cfg.optim_wrapper
    if "optimizer" not in wrapper:
        raise ConfigError("A config with several optimizers needs OpenMMLab's own tools/train.py.")
    if type_name(wrapper) == "AmpOptimWrapper":
        wrapper["type"] = "OptimWrapper"
        wrapper.pop("loss_scale", None)
        stated = {"float16": "fp16", "bfloat16": "bf16"}.get(wrapper.pop("dtype", None), "auto")
        cfg.amp = cfg.get("amp") or stated


def describe_batch(cfg: Config) -> None:
    processes, each = get_world_size(), cfg.train_dataloader.get("batch_size", 1)
    accumulate = (cfg.get("accumulate") or 1) * cfg.optim_wrapper.get("accumulative_counts", 1)
    effective = processes * each * accumulate
    text = (
        f"Effective batch: {effective} = {processes} process(es) x {each} image(s) x "
        f"{accumulate} accumulated."
    )
    scaling = cfg.get("auto_scale_lr") or {}
    recipe = scaling.get("base_batch_size")
    if recipe == effective:
        text += " That is the recipe's."
    elif recipe and scaling.get("enable"):
        text += (
            f" The recipe's is {recipe}, so the learning rate is scaled by {effective / recipe:g}."
        )
    elif recipe:
        if recipe % (processes * each) == 0:
            flags = f"--accumulate {recipe // (processes * each)} would match it, and "
        elif recipe % processes == 0:
            flags = f"--batch-size 1 --accumulate {recipe // processes} would match it, and "
        else:
            flags = ""
        text += f" The recipe's is {recipe}: {flags}--auto-scale-lr would adapt the learning rate."
    _log.info(text)
