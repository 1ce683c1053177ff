"""The final configs and the work folders of releases that had no plan."""

from collections.abc import Mapping
from typing import Any

from ..outputs import OwnFiles


def upgrade_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that make an earlier release's final config one of today's.

    Its `plan` lacks the values that the config itself gives, and keeps the old record, from which
    `splits.split_of_old_run` finds the split.
    """
    if "plan" in config:
        return {}
    entries: dict[str, Any] = dict(plan=_plan(config))
    return entries | dict(fitted_from=fitted) if (fitted := _fitted_schedule(config)) else entries


def adopt_old_results(own: OwnFiles) -> None:
    """The first release kept no checksums, so its report is known by its title."""
    report = own.folder / "report.html"
    if own.is_new and report.is_file() and b": swin-dense report</title>" in report.read_bytes():
        own.record("metrics.json")
        own.record("report.html")


def _plan(config: Mapping[str, Any]) -> dict[str, Any]:
    record = config.get("trained_with") or {}
    roi_head = config["model"].get("roi_head")
    plan: dict[str, Any] = dict(
        recipe=record.get("recipe", "paper"),
        fingerprint=record.get("fingerprint"),
        overrides=dict(record.get("model_options", [])),
        masks="none" if roi_head and not roi_head.get("mask_head") else "all",
        stuff_maps=bool(roi_head and roi_head.get("semantic_head")),
        precision={"auto": "bf16"}.get(config.get("amp") or "", config.get("amp") or "fp32"),
    )
    if any(record.get(name) for name in ("data", "images", "labels")):
        roots = [record["data"]] if record.get("data") else []
        # Those releases took an image without labels for background.
        plan["data"] = dict(
            roots=roots,
            images=record.get("images"),
            labels=record.get("labels"),
            unlabelled="background",
        )
    kept = ("recipe", "pixels", "batch_size", "accumulate", "lr", "backbone_share", "precision")
    origins = dict.fromkeys(kept, "earlier run")
    origins |= {
        name: "flag" if record.get(name) else "config"
        for name in ("image_size", "max_dets", "tile")
    }
    origins |= dict(flip="flag" if record.get("no_flip") else "config", anchors="config")
    if fitted := _fitted_schedule(config):
        loop = config["train_cfg"]
        epochs = loop.get("max_epochs")
        per_epoch = max(1, fitted["steps"] // (epochs or 1))
        plan["length"] = dict(
            steps=fitted["steps"], steps_per_epoch=per_epoch, by_epoch=bool(epochs)
        )
        origins["length"] = "earlier run"
    return plan | dict(origins=origins, trained_with=dict(record))


def _fitted_schedule(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The config's `fitted_from`. The first release kept none, but its loop gives the steps."""
    if config.get("fitted_from") or "trained_with" not in config:
        return config.get("fitted_from")
    schedulers = config.get("param_scheduler") or []
    schedulers = [schedulers] if isinstance(schedulers, Mapping) else schedulers
    # Only fitting leaves no scheduler that counts epochs in a loop that does.
    if not schedulers or any(each.get("by_epoch", True) for each in schedulers):
        return None
    steps = config["train_cfg"].get("max_iters") or max(each.get("end", 0) for each in schedulers)
    return dict(steps=steps) if steps else None
