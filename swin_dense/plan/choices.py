"""The order of precedence: where each value of a plan comes from."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmengine.config import Config

from ..config import addons, model, pipelines
from ..config.files import override
from ..config.model import Anchors
from ..config.source import OWN_FLIPS, OWN_SIZES, SourceConfig, copy_variables
from ..config.stored import is_safe_override
from ..config.walk import overlaps, value_at
from ..errors import CheckpointError
from ..messages import option
from .plan import Origin, Plan

_log = logging.getLogger("swin_dense")

# Fitting the schedule writes these keys, so the user's values for them are set after it.
SCHEDULE_KEYS = (
    "train_cfg",
    "param_scheduler",
    "default_hooks",
    "log_processor",
    "train_dataloader.sampler",
)
# These change how a model is started or run, but not what it computes.
NOT_THE_MODEL = ("init_cfg", "pretrained", "with_cp", "backend")
_FOR_ONE_COMMAND = ("work_dir", "resume", "load_from", "device", "launcher")


@dataclass(frozen=True)
class Setting:
    """How a config states a field of the plan."""

    keys: tuple[str, ...]
    read: Callable[[Config], Any]
    # The flag edits many keys, so it still applies where `--cfg-options` sets one of them.
    edits_many: bool = False


class Ruling(NamedTuple):
    """What a rule has chosen, and why."""

    value: Any
    reason: str = ""
    origin: Origin = "data"


def _at(key: str, default: Any = None) -> Setting:
    return Setting(
        (key,), lambda cfg: default if value_at(cfg, key) is None else value_at(cfg, key)
    )


def _anchors_of(cfg: Config) -> Anchors | None:
    generator = model.anchor_generator(cfg.model)
    return Anchors(tuple(generator["scales"]), tuple(generator["ratios"])) if generator else None


def _pipelines(*phases: str) -> tuple[str, ...]:
    places = ("dataset.pipeline", "dataset.dataset.pipeline")
    return tuple(f"{phase}_dataloader.{place}" for phase in phases for place in places)


_SIZE_KEYS = (OWN_SIZES, *_pipelines("val", "test"), "model.data_preprocessor.size")
_RATE_FACTORS = "optim_wrapper.paramwise_cfg"
SETTINGS = {
    "image_size": Setting(_SIZE_KEYS, pipelines.image_size_of, edits_many=True),
    "tile": _at("tile"),
    "anchors": Setting(("model.rpn_head.anchor_generator",), _anchors_of),
    "proposals": Setting(
        ("model.test_cfg.rpn.max_per_img", "model.test_cfg.rpn.nms_pre"),
        lambda cfg: model.proposals_of(cfg.model),
    ),
    "max_dets": Setting(
        tuple(
            f"model.test_cfg.{key}" for key in ("rcnn.max_per_img", "max_per_img", "max_per_image")
        ),
        lambda cfg: model.max_dets_of(cfg.model),
        edits_many=True,
    ),
    "flip": Setting((OWN_FLIPS, *_pipelines("train")), pipelines.flips, edits_many=True),
    "pixels": Setting(
        ("model.data_preprocessor.mean", "model.data_preprocessor.std"), model.pixels_of
    ),
    "load_from": _at("load_from"),
    "pretrained": Setting(
        ("model.pretrained", "model.backbone.pretrained", "model.backbone.init_cfg"),
        lambda cfg: model.backbone_weights(cfg.model),
    ),
    "batch_size": _at("train_dataloader.batch_size", 1),
    "accumulate": _at("accumulate", 1),
    "lr": _at("optim_wrapper.optimizer.lr"),
    "backbone_share": Setting(
        (
            f"{_RATE_FACTORS}.backbone_lr_mult",
            f"{_RATE_FACTORS}.custom_keys.backbone",
            "optim_wrapper.constructor",
        ),
        addons.backbone_share_of,
    ),
    "muon": Setting(("optim_wrapper.optimizer.type", "optim_wrapper.constructor"), addons.has_muon),
    "auto_scale_lr": _at("auto_scale_lr.enable", False),
    "layer_decay": _at(f"{_RATE_FACTORS}.layer_decay"),
    "seed": _at("randomness.seed"),
    "precision": Setting(("amp", "optim_wrapper.type"), addons.amp_of),
    "workers": Setting(
        tuple(f"{phase}_dataloader.num_workers" for phase in ("train", "val", "test")),
        lambda cfg: value_at(cfg, "train_dataloader.num_workers"),
    ),
    "freeze": Setting(
        ("model.backbone.frozen_stages",),
        lambda cfg: max(0, value_at(cfg, "model.backbone.frozen_stages") or 0),
    ),
}
_UNSTATED = Setting((), lambda cfg: None)


class Choices:
    """Collects the values of a plan, each from the first place that has one.

    Args:
        flags: what the user's flags say, under the plan's names. None stands for no flag.
        earlier: the plan of the run that is resumed, tested or continued.
        same_run: whether that run is this one, and not only where the weights come from.

    Rules have a say only while `follows_rules` is true.
    """

    def __init__(
        self,
        source: SourceConfig,
        flags: Mapping[str, Any],
        overrides: Mapping[str, Any],
        earlier: Plan | None = None,
        *,
        same_run: bool = False,
    ) -> None:
        self.source, self.earlier, self.same_run = source, earlier, same_run
        self.flags = {name: value for name, value in flags.items() if value is not None}
        self.overrides = dict(overrides)
        self.follows_rules = True
        self._held_overrides: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}
        self.reasons: dict[str, str] = {}
        self._apply_overrides()
        self._new_keys = self._overridden  # as against those that are carried over

    def _apply_overrides(self) -> None:
        """Keep a copy of the config as the overrides will leave it, for the rules to look at."""
        self.cfg = copy.deepcopy(self.source.cfg)
        override(
            self.cfg, {k: v for k, v in self.overrides.items() if not k.startswith(SCHEDULE_KEYS)}
        )
        self._overridden = {*self.overrides, *copy_variables(self.cfg, {*self.overrides})}

    def user_sets(self, *keys: str) -> bool:
        return self.source.sets(*keys) or overlaps(self._overridden, keys)

    def carry_overrides(self, prefixes: tuple[str, ...]) -> None:
        """Repeat the earlier run's overrides under these prefixes, and its layers' widths."""
        if self.earlier is None:
            return
        if self.source.is_final:  # which holds them already, unless the user has edited it
            held = {k: v for k, v in self.earlier.overrides.items() if value_at(self.cfg, k) == v}
            self._held_overrides = {k: v for k, v in held.items() if k.startswith("model.")}
            return
        flagged = [key for name in self.flags for key in SETTINGS.get(name, _UNSTATED).keys]
        flagged += ["train_cfg.max_iters", "train_cfg.max_epochs"] * ("length" in self.flags)
        sizes = (
            model.layers_to_adopt(self.cfg.model, self.earlier.layers)
            if self.source.shipped
            else {}
        )
        carried, dropped = {}, []
        for key, value in {**self.earlier.overrides, **sizes}.items():
            by_config = self.source.sets(key) and (
                key not in self.earlier.overrides or not self.same_run
            )
            if (
                by_config
                or key in self.overrides
                or overlaps([key], flagged)
                or not key.startswith(prefixes)
            ):
                continue
            if key in _FOR_ONE_COMMAND or {*key.split(".")} & {*NOT_THE_MODEL}:
                continue
            if is_safe_override(key, value):
                carried[key] = value
            elif key.startswith("model.") and not self.user_sets(key):
                raise CheckpointError(
                    f"The run was trained with {option('cfg_options', {key: value})}. That is not "
                    "taken from a checkpoint, because it could name code to run. If you trust it, "
                    "put it into the config."
                )
            else:
                dropped.append(key)
        if dropped:
            _log.warning(
                f"Not taken from the checkpoint, as it could run code: {', '.join(dropped)}."
            )
        self.overrides = carried | self.overrides
        self._apply_overrides()

    def stated(self, name: str) -> Any:
        """What the config says, after the overrides."""
        return SETTINGS.get(name, _UNSTATED).read(self.cfg)

    def choose(
        self,
        name: str,
        rule: Callable[[], Ruling | None] | None = None,
        *,
        with_weights: bool = False,
        setting: Setting | None = None,
    ) -> Any:
        """Record and return a field's value.

        `with_weights` marks what trained weights depend on. That also carries over to a new run.
        """
        setting = setting or SETTINGS.get(name, _UNSTATED)
        stated = setting.read(self.cfg)
        if overlaps(self._overridden, setting.keys) and not (
            setting.edits_many and name in self.flags
        ):
            is_new = overlaps(self._new_keys, setting.keys)
            if is_new or not self._earlier_wins(name, setting, with_weights):
                return self.record(name, stated, "cfg_options")
        if name in self.flags:
            return self.record(name, self.flags[name], "flag")
        if self.earlier and self._earlier_wins(name, setting, with_weights):
            value = getattr(self.earlier, name)
            if self.same_run:
                origin = self.earlier.origins.get(name, "earlier run")
                return self.record(name, value, origin, self.earlier.reasons.get(name, ""))
            return self.record(name, value, "earlier run")
        if self.source.sets(*setting.keys):
            return self.record(name, stated, "config")
        if rule and self.follows_rules and (ruling := rule()):
            return self.record(name, ruling.value, ruling.origin, ruling.reason)
        return self.record(name, stated, "recipe" if self.source.shipped else "config")

    def _earlier_wins(self, name: str, setting: Setting, with_weights: bool) -> bool:
        """A config that was there all along does not undo the flags that the run was given."""
        if self.earlier is None or not (self.same_run or with_weights):
            return False
        origin = self.earlier.origins.get(name)
        if origin == "device" and name in ("precision", "workers"):
            return False
        if self.source.is_final and setting.keys:  # it holds that run's values, or the user's edits
            return self.same_run and setting.read(self.cfg) == getattr(self.earlier, name)
        if self.source.shipped is None:  # such a config states everything
            return origin not in (None, "config") and (self.same_run or origin != "recipe")
        if self.source.sets(*setting.keys):
            return self.same_run and origin in ("flag", "cfg_options")
        return origin is not None

    def is_left_to_device(self, name: str) -> bool:
        """Whether nobody has chosen this value. A final config holds the earlier device's."""
        if self.source.is_final and self.earlier and self.origins[name] == "config":
            return self.earlier.origins.get(name) == "device"
        return self.origins[name] == "recipe" or self.values[name] is None

    def record(self, name: str, value: Any, origin: Origin, reason: str = "") -> Any:
        self.values[name], self.origins[name] = value, origin
        self.reasons.pop(name, None)
        if reason:
            self.reasons[name] = reason
        return value

    def plan(self) -> Plan:
        """The plan as far as it has been chosen."""
        values = {name: value for name, value in self.values.items() if value is not None}
        origins, reasons = dict(self.origins), dict(self.reasons)
        return Plan(
            **values,
            overrides=self._held_overrides | self.overrides,
            origins=origins,
            reasons=reasons,
        )
