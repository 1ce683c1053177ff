"""--iters and --epochs: the whole schedule is redrawn to the new length."""

import math

from mmengine.config import Config

from ..errors import ConfigError
from .walk import type_name

# Positions that a scheduler counts from its own start.
_LENGTHS = ("T_max", "step_size", "total_steps")
_WARM_UP_SHARE = 0.1  # the most of a run that a warm-up of fixed length may take
_STEPS_PER_VALIDATION = 250  # at least, so that a short run does not mostly validate
_STEPS_PER_CHECKPOINT = 5  # at least
_CHECKPOINTS = 4  # in a run too short to validate that often
_LOG_LINES = 12  # at least


def run_for_steps(cfg: Config, steps: int) -> None:
    validations, checkpoints = _fit(cfg, steps)
    cfg.train_cfg = dict(
        type="IterBasedTrainLoop", max_iters=steps, val_interval=math.ceil(steps / validations)
    )
    _count_in(cfg, epochs=False, checkpoint_interval=math.ceil(steps / checkpoints))


def run_for_epochs(cfg: Config, epochs: int, steps_per_epoch: int) -> None:
    validations, checkpoints = _fit(cfg, epochs * steps_per_epoch)
    cfg.train_cfg = dict(
        type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=math.ceil(epochs / validations)
    )
    _count_in(cfg, epochs=True, checkpoint_interval=math.ceil(epochs / checkpoints))


def _fit(cfg: Config, steps: int) -> tuple[int, int]:
    """Refit the schedulers, and return how many validations and checkpoints the run gets."""
    by_epoch = bool(cfg.train_cfg.get("max_epochs"))
    length = cfg.train_cfg["max_epochs" if by_epoch else "max_iters"]
    schedulers = cfg.get("param_scheduler") or []
    if isinstance(schedulers, dict):
        if "type" not in schedulers:
            raise ConfigError("--iters and --epochs need a config with a single optimizer.")
        schedulers = [schedulers]
    cfg.param_scheduler = _refit(schedulers, by_epoch, length, steps) or None

    logger = cfg.default_hooks.setdefault("logger", dict(type="LoggerHook"))
    logger["interval"] = max(1, min(logger.get("interval", 50), steps // _LOG_LINES))
    recipe_validations = math.ceil(length / cfg.train_cfg.get("val_interval", 1))
    validations = max(1, min(recipe_validations, steps // _STEPS_PER_VALIDATION))
    return validations, max(validations, min(_CHECKPOINTS, steps // _STEPS_PER_CHECKPOINT))


def _refit(schedulers: list[dict], by_epoch: bool, length: int, steps: int) -> list[dict]:
    """The same curve over `steps`, every scheduler counting steps."""
    warm_ups = {s["end"] for s in schedulers if _is_fixed_warm_up(s)}
    refitted = []
    for old in schedulers:
        in_epochs = old.get("by_epoch", True)
        if in_epochs != by_epoch and not _is_fixed_warm_up(old):
            raise ConfigError(
                f"{type_name(old)} counts {'epochs' if in_epochs else 'steps'} and the loop does "
                "not, so --iters and --epochs cannot rescale it. Set it with --cfg-options."
            )

        def position(value: float, in_epochs: bool = in_epochs) -> int:
            if not in_epochs and value in warm_ups:
                return min(int(value), int(steps * _WARM_UP_SHARE))
            return round(value / length * steps)

        new = {key: value for key, value in old.items() if key != "convert_to_iter_based"}
        begin, end = position(old.get("begin", 0)), min(steps, position(old.get("end", length)))
        new.update(by_epoch=False, begin=begin, end=end)
        for key in _LENGTHS:
            if old.get(key):
                new[key] = max(1, round(old[key] / length * steps))
        if "milestones" in old:
            new["milestones"] = [max(1, round(m / length * steps)) for m in old["milestones"]]
        if "periods" in old:
            new["periods"] = [max(1, math.ceil(p / length * steps)) for p in old["periods"]]
        if end - begin > 1:  # a ramp over one step would never leave its starting factor
            refitted.append(new)
    return refitted


def _is_fixed_warm_up(scheduler: dict) -> bool:
    """A ramp up over a number of steps, which lets Adam's moments settle in a run of any length."""
    ramps_up = scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1.0)
    return (
        (("Linear" in type_name(scheduler) and ramps_up) or "Warmup" in type_name(scheduler))
        and not scheduler.get("by_epoch", True)
        and not scheduler.get("begin")
        and "end" in scheduler
    )


def _count_in(cfg: Config, *, epochs: bool, checkpoint_interval: int) -> None:
    hooks = cfg.default_hooks
    checkpoint = hooks.setdefault("checkpoint", dict(type="CheckpointHook"))
    checkpoint.update(by_epoch=epochs, interval=checkpoint_interval)
    hooks["logger"]["log_metric_by_epoch"] = epochs
    cfg.log_processor = {**(cfg.get("log_processor") or {}), "by_epoch": epochs}
    sampler = cfg.train_dataloader["sampler"]
    if type_name(sampler) in ("DefaultSampler", "InfiniteSampler"):
        sampler["type"] = "DefaultSampler" if epochs else "InfiniteSampler"
