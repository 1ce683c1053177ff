"""Options that any recipe can take: averaging, early stopping, layer rates, precision, loggers."""

import math
from collections.abc import Sequence

from mmengine.config import Config

from ..errors import ConfigError
from ..installation import require_packages
from ..messages import option
from .families import family_of
from .walk import as_list, type_name, value_at

LOGGERS = ("tensorboard", "mlflow", "wandb")


def use_ema(cfg: Config) -> None:
    """Average over about the last tenth of the steps so far, and at most the last 5,000."""
    if _hook(cfg, "EMAHook") is None:
        _add_hook(
            cfg,
            "ema",
            type="EMAHook",
            ema_type="MomentumAnnealingEMA",  # step n weighs max(momentum, gamma / (gamma + n))
            gamma=9,
            momentum=2e-4,
            update_buffers=True,
        )


def stop_early(cfg: Config, patience: int, key: str | None) -> None:
    """Stop after `patience` validations in a row without a better `key`."""
    if not cfg.get("val_dataloader"):
        raise ConfigError(f"{option('patience')} needs validation, which this config lacks.")
    if key is None:
        raise ConfigError(
            f"{option('patience')} cannot tell which of this config's scores to watch. "
            "Add mmengine's EarlyStoppingHook to its `custom_hooks`."
        )
    if (hook := _hook(cfg, "EarlyStoppingHook")) is not None:
        hook["patience"] = patience
    else:  # mmengine's own `min_delta` is ten points of mAP, and at 0 a tie counts as better
        settings = dict(monitor=key, patience=patience, min_delta=1e-9)
        _add_hook(cfg, "early_stopping", type="EarlyStoppingHook", **settings)


def patience_of(cfg: Config) -> int | None:
    hook = _hook(cfg, "EarlyStoppingHook")
    return None if hook is None else hook.get("patience", 5)


def decay_by_layer(cfg: Config, rate: float) -> None:
    """Each block of the backbone learns at `rate` times the rate of the one after it."""
    if not 0 < rate <= 1:
        raise ConfigError(f"{option('layer_decay', rate)} must be above 0 and at most 1.")
    _set_rates(cfg, layer_decay=rate)


def set_backbone_share(cfg: Config, share: float) -> None:
    """Set the backbone's share of the rate, and leave what `custom_keys` says of its decay."""
    by_key = value_at(cfg, "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult") or 1
    _set_rates(cfg, backbone_lr_mult=share / by_key)


def backbone_share_of(cfg: Config) -> float:
    """The backbone's learning rate, as a share of the heads'."""
    keys = ("backbone_lr_mult", "custom_keys.backbone.lr_mult")
    shares = (value_at(cfg, f"optim_wrapper.paramwise_cfg.{key}") for key in keys)
    return math.prod(share for share in shares if share is not None)


def has_muon(cfg: Config) -> bool:
    return value_at(cfg, "optim_wrapper.optimizer.type") == "MuonAdamW"


def use_muon(cfg: Config) -> None:
    """Update the hidden layers of the neck and the heads by Muon, and the rest by AdamW."""
    layers = value_at(cfg, "optim_wrapper.paramwise_cfg.muon_layers")
    if not (layers := layers or family_of(cfg.model).muon_layers):
        raise ConfigError(
            "MuonAdamW needs the names of this model's hidden layers, in "
            "`optim_wrapper.paramwise_cfg.muon_layers`."
        )
    cfg.optim_wrapper.optimizer.type = "MuonAdamW"
    _set_rates(cfg, muon_layers=list(layers))


def scale_rate_with_batch(cfg: Config) -> None:
    if not value_at(cfg, "auto_scale_lr.base_batch_size"):
        raise ConfigError(
            f"{option('auto_scale_lr')} needs `auto_scale_lr.base_batch_size` in the config."
        )
    cfg.auto_scale_lr.enable = True


def amp_of(cfg: Config) -> str | None:
    """The config's own `amp`, or what its `AmpOptimWrapper` stands for."""
    wrapper = cfg.get("optim_wrapper") or {}
    if cfg.get("amp") or type_name(wrapper) != "AmpOptimWrapper":
        return cfg.get("amp")
    return {"float16": "fp16", "bfloat16": "bf16"}.get(wrapper.get("dtype", ""), "auto")


def set_precision(cfg: Config, precision: str) -> None:
    """Our runner does the work of `AmpOptimWrapper`, which insists on a GPU."""
    cfg.amp = None if precision == "fp32" else precision
    if type_name(wrapper := cfg.get("optim_wrapper") or {}) == "AmpOptimWrapper":
        wrapper["type"] = "OptimWrapper"
        for key in ("loss_scale", "dtype"):
            wrapper.pop(key, None)


def log_val_loss(cfg: Config) -> None:
    if _hook(cfg, "ValLossHook") is None:
        cfg.custom_hooks = [*as_list(cfg.get("custom_hooks")), dict(type="ValLossHook")]


def log_to(cfg: Config, names: Sequence[str]) -> None:
    for name in names:
        if name not in LOGGERS:
            raise ConfigError(f"{option('log_to', name)} is none of {', '.join(LOGGERS)}.")
        if name != "tensorboard":
            require_packages(option("log_to", name), name)
    cfg.log_to = list(dict.fromkeys([*(cfg.get("log_to") or ()), *names]))


def _set_rates(cfg: Config, **settings: object) -> None:
    wrapper, ours = cfg.optim_wrapper, "LayerRateConstructor"
    if wrapper.get("constructor", ours) not in (ours, "DefaultOptimWrapperConstructor"):
        raise ConfigError(
            f"The config's own {wrapper['constructor']} sets each layer's learning rate. "
            "Give the rates in its `paramwise_cfg`, or remove it."
        )
    wrapper.update(
        constructor=ours, paramwise_cfg={**(wrapper.get("paramwise_cfg") or {}), **settings}
    )


def _hook(cfg: Config, kind: str) -> dict | None:
    hooks = [*(cfg.get("default_hooks") or {}).values(), *(cfg.get("custom_hooks") or ())]
    return next((hook for hook in hooks if hook and type_name(hook) == kind), None)


def _add_hook(cfg: Config, name: str, **settings: object) -> None:
    """By name, so that it outlives a new list of `custom_hooks`, and its values can be set."""
    cfg.default_hooks = {**(cfg.get("default_hooks") or {}), name: settings}
