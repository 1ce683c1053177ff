"""What a model costs: its parameters and multiply-adds, part by part, and its latency."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..config.model import class_count, set_backbone_weights
from ..config.stored import without_training_heads
from ..config.walk import value_at
from ..inference.checkpoint_model import CheckpointModel
from ..openmmlab.fast_types import use_fast_types
from ..openmmlab.loading import LoadImage
from ..openmmlab.prompts import set_prompt
from ..tasks import task_for
from ..tasks.base import Prepared, Request

# The load behind published figures: mmdet 2 counted this many boxes and masks per image.
_PROPOSALS = 1000
MASKS = 100
_SECONDS_TIMED, _LEAST_RUNS, _MOST_RUNS = 3.0, 3, 50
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


def proposals_of(test_cfg: Any) -> int:
    """How many boxes an RPN hands to the box head."""
    return value_at(test_cfg, "rpn.max_per_img") or _PROPOSALS


def total_of(parts: list[PartCost]) -> PartCost:
    counts = [part.multiply_adds for part in parts if part.multiply_adds is not None]
    parameters = sum(part.parameters for part in parts)
    return PartCost("total", parameters, sum(counts) if len(counts) == len(parts) else None)


def count_costs(cfg: Config, size: tuple[int, int]) -> list[PartCost]:
    """Counts every convolution and matrix product of one test pass, attention's included.

    Nothing is computed. The model takes its textbook form, which treats padded tokens like others.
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
    crops = _crops(model.roi_head.bbox_roi_extractor, learned or proposals_of(model.test_cfg))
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


class UntrainedModel:
    """A config's model with random weights, run as `predict` runs it, on an image of noise.

    An untrained detector finds nothing, which would spare its NMS and its mask head their work.
    So its threshold is lowered until it finds as many objects as its config allows.
    """

    def __init__(self, cfg: Config, size: tuple[int, int], device: torch.device) -> None:
        settings = without_training_heads(copy.deepcopy(cfg.model))
        set_backbone_weights(settings, None)
        use_fast_types(settings)
        torch.manual_seed(0)
        MMLogger.get_current_instance().setLevel("WARNING")  # or each initialised weight is logged
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
            network = MODELS.build(settings)
            network.init_weights()
            self.network = revert_sync_batchnorm(network).to(device).eval()
            names = [str(number) for number in range(class_count(settings) or 1)]
            set_prompt(self.network, names)
            self.model = CheckpointModel(self.network, cfg, names)
            self.model.configure(amp=None, nms_iou=None)
            self.image = self._noise(size)
        self.scores: Any = None  # of the objects that a detector finds, highest first
        self._task = task_for(cfg)
        if self._task.finds_objects:
            self.scores = np.sort(self.model.run([self.image], 0.0)[0].scores)[::-1]

    def _noise(self, size: tuple[int, int]) -> Prepared:
        """Smooth noise of exactly this size, so that neighbours are alike, as in a photo."""
        coarse = np.random.default_rng(0).integers(0, 256, (self.model.channels, 16, 16), np.uint8)
        pixels = np.dstack([cv2.resize(band, size) for band in coarse])
        sample = dict(img=pixels, img_id=0, img_path=None, scale_factor=(1.0, 1.0))
        steps: Any = [LoadImage(self.model.channels), self.model.test_steps[-1]]
        packed: Any = Compose(steps)(sample)
        return Prepared(packed, (packed["inputs"].shape,), pixels.shape[:2])

    def predict(self, objects: int | None = None) -> Any:
        """From pixels to a result on the host. A detector finds `objects`, or as many as it can."""
        lowest = 0.0 if self.scores is None else self.scores[:objects].min(initial=1)
        (output,) = self.model.run([self.image], float(lowest) * (1 - 1e-5))
        return self._task.finish(output, self.image.size, None, Request(self.model.class_names))

    def seconds(self) -> list[float]:
        """The times of a few seconds' worth of predictions, after one that warms up."""
        self.predict()
        times: list[float] = []
        while len(times) < _LEAST_RUNS or (sum(times) < _SECONDS_TIMED and len(times) < _MOST_RUNS):
            start = time.perf_counter()
            self.predict()
            times.append(time.perf_counter() - start)
        return times


def describe_latency(cfg: Config, size: tuple[int, int], device: torch.device) -> str:
    model = UntrainedModel(cfg, size, device)
    times = [1000 * each for each in model.seconds()]
    found = "" if model.scores is None else f", and finds {len(model.predict())} objects"
    return (
        f"Latency: {statistics.median(times):,.1f} ms for one image on {model.model.description}\n"
        f"The median of {len(times)} runs, from {min(times):,.1f} to {max(times):,.1f} ms, "
        f"without reading or resizing.\nThe model has random weights{found}."
    )
