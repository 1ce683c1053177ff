"""A model's parameters and multiply-adds, part by part, counted without computing anything."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..tasks import task_for

# The load behind published figures: mmdet 2 counted this many boxes and masks per image.
PROPOSALS = 1000
MASKS = 100
_FALLBACK_SIZE = (1280, 800)  # where the test pipeline names none


@dataclass(frozen=True)
class PartCost:
    name: str
    parameters: int
    multiply_adds: int | None  # None for a part that needs more than feature maps to run


def published_size(cfg: Config) -> tuple[int, int]:
    """The width and height at which the paper counts a model like this one."""
    if size := task_for(cfg).counted_size:
        return size
    for step in cfg.get("test_pipeline", ()):
        if isinstance(sides := step.get("crop_size") or step.get("scale"), tuple | list):
            return max(sides), min(sides)
    return _FALLBACK_SIZE


def count_costs(cfg: Config, size: tuple[int, int]) -> list[PartCost]:
    """Counts every convolution and matrix product of one test pass, attention's included.

    The model takes its textbook form, in which padded tokens are computed like any other.
    """
    model = _build_without_weights(cfg)
    channels = cfg.model.backbone.get("in_channels", 3)
    features: Any = torch.empty(1, channels, size[1], size[0], device="meta")
    costs = []
    for name, part in _parts(model):
        parameters = sum(parameter.numel() for parameter in part.parameters())
        if name in ("backbone", "neck"):
            features, multiply_adds = _counted(part, features)
        elif run := _HEADS.get(name):
            try:
                _, multiply_adds = _counted(run, part, model, features)
            except (TypeError, AttributeError):  # another project's head, with other arguments
                multiply_adds = None
        else:
            multiply_adds = None
        costs.append(PartCost(name, parameters, multiply_adds))
    for name, parameter in model.named_parameters(recurse=False):  # as DINO's level embedding
        costs.append(PartCost(name, parameter.numel(), 0))
    return costs


def _build_without_weights(cfg: Config) -> nn.Module:
    settings = copy.deepcopy(cfg.model)
    if str(settings.backbone.type).endswith("SwinDense"):
        settings.backbone.update(backend="reference", pretrained=None)
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        try:
            with torch.device("meta"):
                model = MODELS.build(copy.deepcopy(settings))
        except RuntimeError:  # some of upstream's constructors read a tensor's values
            model = MODELS.build(settings)
    return model.to("meta").eval()


def _parts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in model.named_children():
        for part_name, part in child.named_children() if name == "roi_head" else [(name, child)]:
            if any(True for _ in part.parameters()):
                yield (f"roi_head.{part_name}" if name == "roi_head" else name), part


def _counted(run: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    with FlopCounterMode(display=False) as counter:
        output = run(*arguments)
    return output, counter.get_total_flops() // 2


def _on_features(head: nn.Module, model: nn.Module, features: Any) -> None:
    head(features)


def _proposal_head(head: nn.Module, model: nn.Module, features: Any) -> None:
    if not hasattr(head, "num_proposals"):  # Sparse R-CNN's proposals are learned constants
        head(features)


def _training_only(head: nn.Module, model: nn.Module, features: Any) -> None:
    """Costs nothing in a test pass."""


def _box_heads(heads: nn.Module, model: Any, features: Any) -> None:
    learned = getattr(model.rpn_head, "num_proposals", None)
    crops = _crops(model.roi_head.bbox_roi_extractor, learned or PROPOSALS)
    for head in _stages(heads):
        if learned:
            head(crops, crops.new_empty(1, learned, crops.shape[1]))
        else:
            head(crops)


def _mask_heads(heads: nn.Module, model: Any, features: Any) -> None:
    crops = _crops(model.roi_head.mask_roi_extractor, MASKS)
    for head in _stages(heads):
        if getattr(head, "with_conv_res", False):  # HTC passes on the stage before's features
            head(crops, crops)
        else:
            head(crops)


def _stages(part: nn.Module) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def _crops(extractors: nn.Module, count: int) -> Tensor:
    extractor = _stages(extractors)[0]
    size = extractor.roi_layers[0].output_size
    return torch.empty(count, extractor.out_channels, *size, device="meta")


_HEADS: dict[str, Callable[[Any, Any, Any], None]] = {
    "head": _on_features,
    "bbox_head": _on_features,
    "decode_head": _on_features,
    "auxiliary_head": _training_only,
    "rpn_head": _proposal_head,
    "roi_head.bbox_head": _box_heads,
    "roi_head.mask_head": _mask_heads,
    "roi_head.semantic_head": _on_features,
}
