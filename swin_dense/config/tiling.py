"""Training and testing at the images' own resolution, in tiles."""

import re
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..errors import ConfigError
from ..messages import option
from ..tiles import Tiling
from .augmenting import mixes_any_size
from .pipelines import round_up_padding
from .walk import metrics_of, nodes, type_name

# Steps that change an image's scale or extent, or tidy up after those that do.
_RESHAPES = re.compile("Resize|Crop|Mosaic|^(Pad|Expand|RandomAffine|FilterAnnotations)$")
_ALL_DETECTIONS = 1_000_000


def use_tiles(cfg: Config, size: int) -> None:
    """Train on tiles, and score whole images that are stitched from tiles. It can be repeated.

    The test pipelines stay plain: the runner and `predict` go by `cfg.tile`.
    """
    cfg.tile = Tiling.of(size).size
    for metric in metrics_of(cfg):
        if type_name(metric) == "FastCocoMetric":  # the model's cap now holds for each tile
            metric["max_dets"] = _ALL_DETECTIONS
    if not cfg.get("train_dataloader"):
        return
    load_tiles(cfg.train_dataloader, cfg)
    for padding in nodes(cfg.model.get("data_preprocessor")):
        if padding.get("size"):
            padding["size"] = (size, size)
    round_up_padding(cfg)
    for assigner in nodes(cfg.model.get("train_cfg")):
        if assigner.get("ignore_iof_thr", 1) <= 0:  # or slivers of objects would be background
            assigner["ignore_iof_thr"] = 0.5


def load_tiles(loader: dict[str, Any], cfg: Config) -> None:
    """Make a loader yield tiles with their labels, at the images' own scale."""
    loader["dataset"] = _tiled(loader["dataset"], cfg)


def _tiled(dataset: dict[str, Any], cfg: Config) -> dict[str, Any]:
    if type_name(dataset) == "TiledDataset":
        dataset = dataset["dataset"]
    if "datasets" in dataset:
        return {**dataset, "datasets": [_tiled(each, cfg) for each in dataset["datasets"]]}
    if "dataset" in dataset:
        if type_name(dataset) != "RepeatDataset" and not mixes_any_size(dataset):
            raise ConfigError(
                f"{option('tile')} cannot be used with {type_name(dataset)}, which works on "
                "whole images. Give the config a plain dataset."
            )
        return {**dataset, "dataset": _tiled(dataset["dataset"], cfg)}
    steps = [
        {**step, "poly2mask": True} if "poly2mask" in step else step  # tiles' masks are RLE
        for step in dataset["pipeline"]
        if not any(_RESHAPES.search(type_name(node)) for node in nodes(step))
    ]
    return dict(
        type="TiledDataset",
        tile=cfg.tile,
        cache_dir=str(Path(cfg.work_dir, "prepared", "decoded")),
        dataset={**dataset, "pipeline": steps},
    )
