"""What a run is, as one frozen value that its checkpoints store."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from ..config.model import Anchors, Masks, Pixels
from ..config.schedule import Length
from ..messages import option

# Where a value came from, in falling order of precedence.
Origin = Literal["cfg_options", "flag", "config", "earlier run", "data", "device", "recipe"]


@dataclass(frozen=True)
class DataSource:
    """What `--data`, `--images`, `--labels` and `--unlabelled` said, with absolute paths."""

    roots: tuple[str, ...] = ()
    images: str | None = None
    labels: str | None = None
    unlabelled: Literal["background", "skip"] | None = None

    def __str__(self) -> str:
        return ", ".join(self.roots) or self.images or self.labels or ""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every choice that makes a run what it is. `print(plan)` gives the main ones.

    `origins` says where each value came from, and `reasons` why a rule chose it.
    """

    config: str = ""
    task: str
    recipe: Literal["finetune", "paper"] = "paper"

    data: DataSource | None = None  # None: the config's own dataset
    fingerprint: str | None = None  # of the images and labels, wherever they lie
    split: dict[str, Any] | None = field(default=None, repr=False)  # each image's side
    classes: tuple[str, ...] = ()
    stuff_classes: int = 0  # for a panoptic model: so many of the last `classes` are stuff
    masks: Masks = "all"
    stuff_maps: bool = True
    pixels: Pixels = field(default_factory=Pixels)
    layers: dict[str, Any] = field(default_factory=dict, repr=False)  # widths, by dotted key

    image_size: int | None = None  # the crop, or else the short side at test time
    tile: int | None = None
    anchors: Anchors | None = None
    proposals: int | None = None  # that an R-CNN's second stage looks at, in each image
    max_dets: int | None = None
    flip: bool = True
    augment: tuple[str, ...] = ()

    load_from: str | None = None  # a whole model
    pretrained: str | None = None  # the backbone's weights; "imagenet" for those of its size
    freeze: int | None = None

    batch_size: int = 1  # images per process
    accumulate: int = 1
    processes: int = 1
    length: Length | None = None
    lr: float | None = None
    backbone_share: float = 1.0  # of `lr`
    muon: bool = False  # for the heads' hidden layers
    auto_scale_lr: bool = False
    layer_decay: float | None = None
    class_weights: tuple[float, ...] | None = None
    validations: int = 0  # the least number in the run
    ema: bool = False
    patience: int | None = None
    val_loss: bool = False
    log_to: tuple[str, ...] = ()
    seed: int | None = None

    device: str = "cpu"
    device_name: str = ""  # in full, with the GPU's model
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    workers: int | None = None  # that load images, in each process

    overrides: dict[str, Any] = field(default_factory=dict)  # config values by dotted key
    origins: dict[str, Origin] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Plan":
        """Raises ValueError for a value of the wrong type."""
        return _adapter().validate_python(dict(values))

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain data, without the split, which can be megabytes long."""
        return _adapter().dump_python(replace(self, split=None), exclude={"split"})

    def settings(self) -> dict[str, str]:
        """The main values in words, under the labels that a run prints."""
        rows = {label: text for label, text, _ in self._rows() if text}
        return dict(config=self.config, recipe=self.recipe) | rows

    def test_settings(self) -> str:
        """The values that matter to a test, in one line."""
        labels = ("device", "precision", "size", "detections", "mirroring")
        return ", ".join(
            f"{label} {text}" for label, text in self.settings().items() if label in labels
        )

    def __str__(self) -> str:
        lines = [f"Plan: {self.config}, with {self._recipe_in_words()}"]
        for label, text, names in self._rows():
            notes = dict.fromkeys(filter(None, map(self._note, names.split())))
            if text:
                lines.append(f"  {label:<12}{text}" + (f"  ({'; '.join(notes)})" if notes else ""))
        return "\n".join(lines)

    def _recipe_in_words(self) -> str:
        is_own = self.recipe == "paper" and self.origins.get("recipe") == "config"
        return "its own recipe" if is_own else f"the {self.recipe} recipe"

    def _note(self, name: str) -> str | None:
        words = dict(flag="as asked", cfg_options=f"from {option('cfg_options')}")
        words |= {"config": "from the config", "earlier run": "as in the earlier run"}
        return self.reasons.get(name) or words.get(self.origins.get(name, ""))

    def _rows(self) -> list[tuple[str, Any, str]]:
        """Each line's label, its text if it has one, and the fields whose reasons it gives."""

        def unless_usual(name: str, text: object) -> str | None:
            is_usual = self.origins.get(name, "recipe") in ("recipe", "config")
            return None if is_usual or getattr(self, name) is None else str(text)

        size = f"tiles of {self.tile}" if self.tile else self.image_size
        parts = f"{self.processes} process(es) x {self.batch_size} x {self.accumulate} accumulated"
        batch = self.processes * self.batch_size * self.accumulate
        lr, length, pixels = self.lr or 0, self.length, self.pixels
        anchors = (
            self.anchors
            and f"scales {_listed(self.anchors.scales)}, ratios {_listed(self.anchors.ratios)}"
        )
        weights = (
            self.class_weights and f"{min(self.class_weights):.2f} to {max(self.class_weights):.2f}"
        )
        return [
            ("device", self.device_name or self.device, "device"),
            ("precision", self.precision, "precision"),
            ("pixels", pixels.mean and f"{pixels.channels} channel(s) of {pixels.type}", "pixels"),
            ("size", f"{size} pixels" if size else None, "tile" if self.tile else "image_size"),
            ("anchors", unless_usual("anchors", anchors), "anchors"),
            ("proposals", unless_usual("proposals", self.proposals), "proposals"),
            ("detections", unless_usual("max_dets", f"{self.max_dets} at most"), "max_dets"),
            ("mirroring", unless_usual("flip", "on" if self.flip else "off"), "flip"),
            ("augment", ", ".join(self.augment), "augment"),
            ("batch", str(batch) + f" = {parts}" * (batch != self.batch_size), "batch_size"),
            ("length", length and f"{length.steps:,} steps, {length.epochs:.1f} epochs", "length"),
            ("rates", f"{lr:.2g}, the backbone's {lr * self.backbone_share:.2g}", "lr"),
            ("optimizer", self.muon and "AdamW, with Muon in the heads", "muon"),
            ("weights", weights or None, "class_weights"),
            ("start", self._start(), "load_from" if self.load_from else "pretrained"),
            ("frozen", f"{self.freeze} stage(s)" if self.freeze else None, "freeze"),
        ]  # fmt: skip

    def _start(self) -> str:
        if self.load_from:
            return f"the whole model {Path(self.load_from).name}"
        if not self.pretrained:
            return "random weights"
        backbone = "trained on ImageNet" if self.pretrained == "imagenet" else self.pretrained
        return f"the backbone {backbone}, and new heads"


@cache
def _adapter() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)


def _listed(numbers: tuple[float, ...]) -> str:
    return " ".join(f"{number:g}" for number in numbers)
