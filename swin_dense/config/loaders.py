"""Points a config's loaders at a prepared dataset, or checks the config's own."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from ..data import Prepared, PreparedSplit
from ..errors import ConfigError, DataError
from ..messages import option
from .pipelines import drop_steps, replace_step
from .walk import innermost_dataset, nodes, steps_of, type_name

_READ_CAPTIONS = ("RandomSamplingNegPos", "LoadTextAnnotations")


def use_split(cfg: Config, phase: str, data: Prepared, split: PreparedSplit) -> None:
    """Make `phase` ("train", "val" or "test") read `split`."""
    loader = cfg[f"{phase}_dataloader"]
    require_single_dataset(cfg, phase)
    old = innermost_dataset(loader)
    dataset = dict(
        type="PreparedDataset",
        ann_file=str(split.file),
        metainfo=dict(classes=list(data.classes)),
        pipeline=old["pipeline"],
        test_mode=phase != "train",
    )
    # The recipe skips its own dataset's empty images. In other data they are there on purpose.
    with contextlib.suppress(FileNotFoundError):  # some datasets keep their classes in a file
        if phase == "train" and old.get("filter_cfg") and classes_of(cfg, phase) == data.classes:
            dataset["filter_cfg"] = old["filter_cfg"]
    wrapper = next((node for node in nodes(loader["dataset"]) if node.get("dataset") is old), None)
    (wrapper or loader)["dataset"] = dataset
    for step in steps_of(cfg):  # pixels are read exactly as the data checks read them
        if type_name(step) == "LoadImageFromFile":
            replace_step(step, type="LoadImage")
        if type_name(step) == "LoadMultipleRSImageFromFile":
            raise ConfigError(
                f"The config reads pairs of images with {type_name(step)}, and {option('data')} "
                f"gives single ones. Leave {option('data')} out, or stack each pair in one TIFF "
                "and train upernet_swin_t_ade20k on those."
            )
    drop_steps(cfg, lambda step: type_name(step) in _READ_CAPTIONS)  # the classes are the prompt


def require_single_dataset(cfg: Config, phase: str) -> None:
    """Refuse to put one dataset in the place of several that the config joins."""
    for joined in nodes(cfg[f"{phase}_dataloader"]["dataset"]):
        if len(joined.get("datasets", ())) > 1:
            raise ConfigError(
                f"The config's {phase}_dataloader joins {len(joined['datasets'])} datasets in a "
                f"{type_name(joined)}, and {option('data')} would discard them. Leave "
                f"{option('data')} out, or remove the {type_name(joined)} and give "
                f"{option('data')} once for each dataset."
            )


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
            f"Put or link it there, or give any dataset's folder with {option('data')}."
            + (" `swin-dense stuff-maps` makes the stuff maps." if stuff else "")
        )
