"""The length of a run, and the schedule redrawn to fit it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from mmengine.dist import get_world_size

from ..checkpoints import to_plain
from ..errors import ConfigError
from ..messages import option
from .walk import as_list, type_name

_log = logging.getLogger("swin_dense")

# Positions that a scheduler counts from its own start.
_LENGTHS = ("T_max", "step_size", "total_steps")
_WARM_UP_SHARE = 0.1  # the most of a run that a warm-up of fixed length may take
_STEPS_PER_VALIDATION = 250  # or more, so that a short run does not mostly validate
_STEPS_PER_CHECKPOINT = 5  # or more
_CHECKPOINTS = 4  # in a run too short to validate that often
_LOG_LINES = 12  # or more


@dataclass(frozen=True)
class Length:
    steps: int
    steps_per_epoch: int
    by_epoch: bool

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch


def steps_per_epoch(cfg: Config, images: int, batch_size: int, accumulate: int) -> int:
    batches = math.ceil(images / get_world_size()) / batch_size
    batches = math.floor(batches) if cfg.train_dataloader.get("drop_last") else math.ceil(batches)
    return max(1, math.ceil(batches / accumulate))


def length_of(cfg: Config, per_epoch: int, iters: int | None, epochs: int | None) -> Length:
    """The length that was asked for, or else the config's."""
    if not iters and not epochs:
        iters, epochs = cfg.train_cfg.get("max_iters"), cfg.train_cfg.get("max_epochs")
    return Length(epochs * per_epoch if epochs else iters or 0, per_epoch, by_epoch=bool(epochs))


def fitted_steps(cfg: Config) -> int | None:
    """The steps that a final config's schedule was fitted to, if it was."""
    return (cfg.get("fitted_from") or {}).get("steps")


def fit_schedule(cfg: Config, length: Length, *, least_validations: int = 0) -> None:
    """Redraw the rate, the validations and the checkpoints over `length`."""
    source = _source(cfg)
    cfg.param_scheduler = _refit(source, length.steps) or None
    cfg.fitted_from = dict(source, steps=length.steps)

    validations = max(
        min(source["validations"], length.steps // _STEPS_PER_VALIDATION),
        min(least_validations, length.steps // _STEPS_PER_CHECKPOINT),
    )
    checkpoints = max(1, validations, min(_CHECKPOINTS, length.steps // _STEPS_PER_CHECKPOINT))
    count = round(length.epochs) if length.by_epoch else length.steps
    loop, unit = ("Epoch", "epochs") if length.by_epoch else ("Iter", "iters")
    cfg.train_cfg = {
        "type": f"{loop}BasedTrainLoop",
        f"max_{unit}": count,
        "val_interval": math.ceil(count / max(1, validations)),
    }

    hooks = cfg.setdefault("default_hooks", {})
    checkpoint = hooks.setdefault("checkpoint", dict(type="CheckpointHook"))
    checkpoint.update(by_epoch=length.by_epoch, interval=math.ceil(count / checkpoints))
    logger = hooks.setdefault("logger", dict(type="LoggerHook"))
    logger["interval"] = max(1, min(logger.get("interval", 50), length.steps // _LOG_LINES))
    logger["log_metric_by_epoch"] = length.by_epoch
    cfg.log_processor = {**(cfg.get("log_processor") or {}), "by_epoch": length.by_epoch}
    sampler = cfg.train_dataloader["sampler"]
    if type_name(sampler) in ("DefaultSampler", "InfiniteSampler"):
        sampler["type"] = "DefaultSampler" if length.by_epoch else "InfiniteSampler"


def refuse_ambiguous_units(cfg: Config, length: Length, overrides: Mapping[str, Any]) -> None:
    """Fitted schedulers count steps, so a position typed in epochs would be misread."""
    schedulers = _source(cfg)["schedulers"]
    for index, scheduler in enumerate(schedulers if length.by_epoch else ()):
        for name in ("milestones", "begin", "end", *_LENGTHS):
            key = f"param_scheduler.{index}.{name}"
            values = as_list(overrides.get(key))
            if values and scheduler.get("by_epoch", True) and max(values) <= length.epochs:
                steps = ",".join(str(value * length.steps_per_epoch) for value in values)
                raise ConfigError(
                    f"{key}={overrides[key]} could count epochs, as the config does, or steps, as "
                    f"a schedule fitted to {option('epochs')} does. For epochs, give {steps}. "
                    f"For steps, set the length with {option('iters', length.steps)}."
                )


def warn_if_rate_never_decays(cfg: Config, length: Length) -> None:
    for scheduler in as_list(cfg.get("param_scheduler")):
        in_epochs = scheduler.get("by_epoch", True)
        first = scheduler.get("begin", 0) + min(scheduler.get("milestones") or [0])
        if first >= (length.epochs if in_epochs else length.steps) and length.steps > 9:
            _log.warning(
                f"The run ends before {type_name(scheduler)} lowers the rate at "
                f"{'epoch' if in_epochs else 'step'} {first}. Set the length with "
                f"{option('epochs')} or {option('iters')}, and the schedule fits to it."
            )


def _source(cfg: Config) -> dict:
    """The curve to redraw: its schedulers, and the length that they are drawn over."""
    schedulers = to_plain(as_list(cfg.get("param_scheduler")))
    if any("type" not in scheduler for scheduler in schedulers):
        raise ConfigError("A schedule can be fitted only to a config with a single optimizer.")
    by_epoch = bool(cfg.train_cfg.get("max_epochs"))
    length = cfg.train_cfg["max_epochs" if by_epoch else "max_iters"]
    validations = math.ceil(length / cfg.train_cfg.get("val_interval", 1))
    if steps := fitted_steps(cfg):
        earlier = to_plain(cfg.fitted_from)
        if "schedulers" in earlier and _refit(earlier, steps) == schedulers:  # not edited since
            return earlier
        if not any(scheduler.get("by_epoch", True) for scheduler in schedulers):
            by_epoch, length = False, steps
    return dict(schedulers=schedulers, by_epoch=by_epoch, length=length, validations=validations)


def _refit(source: dict, steps: int) -> list[dict]:
    """The same curve over `steps`, every scheduler counting steps."""
    length = source["length"]
    warm_ups = {s["end"] for s in source["schedulers"] if _is_fixed_warm_up(s)}
    refitted = []
    for old in source["schedulers"]:
        in_epochs = old.get("by_epoch", True)
        if in_epochs != source["by_epoch"] and not _is_fixed_warm_up(old):
            raise ConfigError(
                f"{type_name(old)} counts {'epochs' if in_epochs else 'steps'} and the loop does "
                f"not, so {option('iters')} and {option('epochs')} cannot rescale it. "
                f"Set the length and the schedule with {option('cfg_options')}."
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
