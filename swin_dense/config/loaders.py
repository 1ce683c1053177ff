"""Points a config's loaders and metrics at a prepared dataset, or checks the config's own."""

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from ..data import Prepared, PreparedSplit
from ..errors import DataError
from .model import predicts_masks
from .pipelines import steps_of
from .walk import innermost_dataset, nodes, type_name

_log = logging.getLogger("swin_dense")

# Subclasses with upstream's arguments and scores, which also keep what the report shows.
_OUR_METRICS = {"CocoMetric": "FastCocoMetric", "IoUMetric": "DetailedIoUMetric"}


def use_our_metrics(cfg: Config) -> None:
    for metric in nodes([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if type_name(metric) in _OUR_METRICS:
            metric["type"] = _OUR_METRICS[type_name(metric)]


def use_split(cfg: Config, phase: str, data: Prepared, split: PreparedSplit) -> None:
    """Make `phase` ("train", "val" or "test") read `split`."""
    loader = cfg[f"{phase}_dataloader"]
    old = innermost_dataset(loader)
    dataset = dict(
        type="PreparedDataset",
        ann_file=str(split.file),
        metainfo=dict(classes=list(data.classes)),
        pipeline=old["pipeline"],
        test_mode=phase != "train",
    )
    # The recipe skips its own dataset's empty images. In other data they are there on purpose.
    if phase == "train" and old.get("filter_cfg") and classes_of(cfg, "train") == data.classes:
        dataset["filter_cfg"] = old["filter_cfg"]
    wrapper = next((node for node in nodes(loader["dataset"]) if node.get("dataset") is old), None)
    (wrapper or loader)["dataset"] = dataset
    if phase != "train":
        cfg[f"{phase}_evaluator"] = _metric_for(cfg, cfg[f"{phase}_evaluator"], data, split)


def read_as_prepared(cfg: Config) -> None:
    """Make the pipelines read pixels and labels exactly as the data checks did."""
    for step in steps_of(cfg):
        if type_name(step) == "LoadImageFromFile":
            _become(step, type="LoadImage")
        elif type_name(step) == "LoadAnnotations" and cfg.task == "segmentation":
            _become(step, type="LoadLabelMap")
        elif step.get("poly2mask") is False:  # or upstream ignores each instance given as RLE
            step["poly2mask"] = True


def _become(step: dict, **settings: Any) -> None:
    step.clear()
    step.update(settings)


def _metric_for(cfg: Config, old: Any, data: Prepared, split: PreparedSplit) -> Any:
    unscored = {} if split.labelled else dict(format_only=True)
    if cfg.task == "detection":
        with_masks = predicts_masks(cfg) and (data.has_masks or not split.labelled)
        metric = next((m for m in nodes(old) if type_name(m) == "FastCocoMetric"), {})
        metric = {**metric, "type": "FastCocoMetric", "ann_file": str(split.file), **unscored}
        metric["metric"] = ["bbox", "segm"] if with_masks else ["bbox"]
        if unscored:
            metric["outfile_prefix"] = str(Path(cfg.work_dir, split.name))
            _log.info(f"No labels to score against: writing {metric['outfile_prefix']}.*.json")
        return metric
    if unscored:
        raise DataError(
            f"The split {split.name} has no labels to score against. "
            "`swin-dense predict CHECKPOINT FOLDER --out DIR` writes its predictions."
        )
    return old


def classes_of(cfg: Config, phase: str) -> list[str]:
    """The class names of the config's own dataset."""
    dataset = innermost_dataset(cfg[f"{phase}_dataloader"])
    with _building(cfg):
        built = DATASETS.build({**dataset, "pipeline": [], "lazy_init": True})
        if not built.metainfo.get("classes"):  # a folder per class
            built.full_init()
    return list(built.metainfo.get("classes") or [])


def training_images(cfg: Config) -> int:
    dataset = Config(dict(loader=cfg.train_dataloader)).to_dict()["loader"]["dataset"]
    with _building(cfg):
        return len(DATASETS.build(dataset))


@contextlib.contextmanager
def _building(cfg: Config) -> Iterator[None]:
    scope = DefaultScope.overwrite_default_scope(cfg.get("default_scope"))
    with scope, contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints
        yield


def require_own_files(cfg: Config, phases: tuple[str, ...]) -> None:
    """Say what the config's dataset needs where, before anything is downloaded or built."""
    missing: dict[Path, None] = {}
    for phase in phases:
        for dataset in nodes((cfg.get(f"{phase}_dataloader") or {}).get("dataset")):
            root = str(dataset.get("data_root") or "")
            if dataset.get("backend_args") or "://" in root:
                continue
            prefix = dataset.get("data_prefix") or {}
            folders = [prefix] if isinstance(prefix, str) else prefix.values()
            paths = [Path(root, part) for part in (dataset.get("ann_file"), *folders) if part]
            paths = paths or [Path(root)]
            missing.update(dict.fromkeys(path for path in paths if not path.exists()))
    if missing:
        listing = "".join(f"  {path}\n" for path in missing)
        stuff = any("stuffthingmaps" in path.parts for path in missing)
        raise DataError(
            f"The config's dataset is missing. From {Path.cwd()}, it expects:\n{listing}"
            "Put or link it there, or give any dataset's folder with --data DIR."
            + (" `swin-dense stuff-maps` makes the stuff maps." if stuff else "")
        )
