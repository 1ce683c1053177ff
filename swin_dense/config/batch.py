"""Precision and the effective batch."""

from mmengine.config import Config
from mmengine.dist import get_world_size

from ..errors import ConfigError
from ..messages import option
from .walk import type_name


def scale_rate_with_batch(cfg: Config) -> None:
    if not (cfg.get("auto_scale_lr") or {}).get("base_batch_size"):
        raise ConfigError(
            f"{option('auto_scale_lr')} needs `auto_scale_lr.base_batch_size` in the config."
        )
    cfg.auto_scale_lr.enable = True


def take_over_amp(cfg: Config) -> None:
    """A config's own `AmpOptimWrapper` means `amp`, which also works without a GPU."""
    wrapper = cfg.optim_wrapper
    if "optimizer" not in wrapper:
        raise ConfigError("A config with several optimizers needs OpenMMLab's own tools/train.py.")
    if type_name(wrapper) == "AmpOptimWrapper":
        wrapper["type"] = "OptimWrapper"
        wrapper.pop("loss_scale", None)
        stated = {"float16": "fp16", "bfloat16": "bf16"}.get(wrapper.pop("dtype", None), "auto")
        cfg.amp = cfg.get("amp") or stated


def describe_batch(cfg: Config, *, compare: bool) -> str:
    """The effective batch, and with `compare`, how to match the one of the config's recipe."""
    processes, each = get_world_size(), cfg.train_dataloader.get("batch_size", 1)
    accumulate = (cfg.get("accumulate") or 1) * cfg.optim_wrapper.get("accumulative_counts", 1)
    effective = processes * each * accumulate
    text = (
        f"Effective batch: {effective} = {processes} process(es) x {each} image(s) x "
        f"{accumulate} accumulated."
    )
    scaling = cfg.get("auto_scale_lr") or {}
    recipe = scaling.get("base_batch_size")
    if not recipe or not (compare or scaling.get("enable")):
        return text
    if recipe == effective:
        return f"{text} That is the recipe's."
    text += f" The recipe's is {recipe}"
    if scaling.get("enable"):
        return f"{text}, so the learning rate is scaled by {effective / recipe:g}."
    match = ""
    if recipe % (processes * each) == 0:
        match = f"{option('accumulate', recipe // (processes * each))} would match it, and "
    elif recipe % processes == 0:
        single = f"{option('batch_size', 1)} {option('accumulate', recipe // processes)}"
        match = f"{single} would match it, and "
    return f"{text}: {match}{option('auto_scale_lr', True)} would adapt the learning rate."
