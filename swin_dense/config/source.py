"""A config as the user gave it: which shipped config it inherits, and what it sets itself."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..migrations.runs import upgrade_config
from ..shipped import find_config, shipped_configs, shipped_name
from .files import load_config
from .pipelines import is_flip, sets_size
from .walk import as_list, differences, nodes, overlaps, value_at

# OpenMMLab's configs copy these variables into their loaders, so that setting one in a config that
# inherits them has no effect. We make the same copies again.
_PIPELINES = {
    "train_pipeline": ("train_dataloader",),
    "test_pipeline": ("val_dataloader", "test_dataloader"),
}

# Keys that stand for what the user's config has changed in its pipelines.
OWN_STEPS, OWN_SIZES, OWN_FLIPS = "pipelines.steps", "pipelines.sizes", "pipelines.flips"


@dataclass(frozen=True)
class SourceConfig:
    name: str  # a shipped config's name, or a path
    cfg: Config
    shipped: str | None = None  # the shipped config that this one is, or inherits
    own_keys: frozenset[str] = frozenset()  # the dotted keys that it sets on top of that one

    @property
    def is_final(self) -> bool:
        """Whether a run wrote this config, with its plan already applied."""
        return "plan" in self.cfg

    def sets(self, *keys: str) -> bool:
        """Whether the user's own files set a value at, under or above one of these keys."""
        return overlaps(self.own_keys, keys)


def read_source(name_or_path: str | Path) -> SourceConfig:
    cfg = load_config(name_or_path)
    if name := shipped_name(name_or_path):
        return SourceConfig(name, cfg, name)
    # `cfg.text` has the path of each file that was read, bases first, on a line above its text.
    names = {path.resolve(): name for name, path in shipped_configs().items()}
    files = [Path(line) for line in cfg.text.splitlines() if _is_config_file(line)]
    inherited = [place for place, file in enumerate(files) if file.resolve() in names]
    shipped = names[files[inherited[-1]].resolve()] if inherited else None
    own_files = files[inherited[-1] + 1 :] if inherited else [find_config(name_or_path)]
    keys = {key for file in own_files for key in _assigned_keys(file)}
    base = load_config(shipped) if shipped else None
    if base is not None:
        keys |= {change.key for change in differences(base.to_dict(), cfg.to_dict())}
    if "trained_with" in cfg:
        cfg.update(upgrade_config(cfg.to_dict()))
        cfg.pop("trained_with")
    if "plan" not in cfg:
        keys |= copy_variables(cfg, keys)
    if base is not None and (in_pipelines := {key for key in keys if "pipeline" in key}):
        keys = (keys - in_pipelines) | _changed_aspects(base, cfg)
    return SourceConfig(str(name_or_path), cfg, shipped, frozenset(keys if shipped else ()))


def _changed_aspects(base: Config, cfg: Config) -> set[str]:
    """A pipeline can only be set whole, though the user may have changed one step of it."""
    aspects = {OWN_STEPS: lambda step: True, OWN_SIZES: sets_size, OWN_FLIPS: is_flip}
    loaders = [
        [each.get(name) for names in _PIPELINES.values() for name in names] for each in (base, cfg)
    ]
    before, now = ([*nodes([node.get("pipeline") for node in nodes(each)])] for each in loaders)
    return {key for key, has in aspects.items() if [*filter(has, before)] != [*filter(has, now)]}


def copy_variables(cfg: Config, keys: set[str]) -> set[str]:
    """Put the pipelines and the `data_root` that `keys` set into the loaders, and say where."""
    copied = set()
    for variable, names in _PIPELINES.items():
        for name in names if overlaps(keys, [variable]) else ():
            datasets = [node for node in nodes(cfg.get(name)) if "pipeline" in node]
            own = any(_sets_pipeline(key, name) for key in keys)
            if datasets and not own:
                datasets[0]["pipeline"] = copy.deepcopy(cfg[variable])
                copied.add(f"{name}.dataset.pipeline")
    root = cfg.get("data_root")
    for phase in ("train", "val", "test") if "data_root" in keys and root else ():
        loader = f"{phase}_dataloader"
        if overlaps(
            keys, [f"{loader}.dataset.{key}" for key in ("data_root", "dataset", "datasets")]
        ):
            continue
        for dataset in (node for node in nodes(cfg.get(loader)) if node.get("data_root")):
            for metric in as_list(cfg.get(f"{phase}_evaluator")):
                labels = Path(value_at(metric, "ann_file") or "")
                if labels.is_relative_to(dataset["data_root"]):
                    metric["ann_file"] = str(root / labels.relative_to(dataset["data_root"]))
            dataset["data_root"] = root
    return copied


def _sets_pipeline(key: str, loader: str) -> bool:
    whole = (loader, f"{loader}.dataset", f"{loader}.dataset.datasets")
    return key in whole or (key.startswith(loader) and "pipeline" in key)


def _is_config_file(line: str) -> bool:
    return line.endswith((".py", ".json", ".yaml", ".yml")) and Path(line).is_absolute()


def _assigned_keys(file: Path) -> Iterator[str]:
    """The keys that a file spells out. A value equal to the base's is still the user's choice."""
    if file.suffix != ".py" or not file.is_file():
        return
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.Assign):
            for target in statement.targets:
                yield from _keys_under(ast.unparse(target).removeprefix("_base_."), statement.value)


def _keys_under(key: str, value: ast.expr) -> Iterator[str]:
    items: list[tuple[Any, ast.expr]] = []
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "dict":
        items = [(keyword.arg, keyword.value) for keyword in value.keywords]
    elif isinstance(value, ast.Dict):
        names = (getattr(name, "value", None) for name in value.keys)
        items = [*zip(names, value.values, strict=True)]
    if not items or any(name == "_delete_" for name, _ in items):
        yield key
    for name, inner in items:
        yield from _keys_under(f"{key}.{name}", inner)
