"""Finding things in a config."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mmengine.config import Config


def nodes(value: Any) -> Iterator[dict]:
    """Every dict in a config or a piece of one, outermost first."""
    if isinstance(value, Config):
        value = [value[key] for key in value]
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nodes(item)


def type_name(node: Mapping[str, Any]) -> str:
    """A node's `type` without its scope, whether it is given as a string or as a class."""
    kind = node.get("type", "")
    return kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__


def as_list(value: Any) -> list:
    """For the keys under which upstream takes one item or a list of them."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def innermost_dataset(loader: Mapping[str, Any]) -> dict:
    """The dataset that reads the files, inside any wrappers that repeat or join datasets."""
    dataset = loader["dataset"]
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


def pipelines_of(cfg: Config) -> Iterator[list]:
    for node in (cfg, *nodes(cfg)):
        for key, value in node.items():
            if str(key).endswith("pipeline") and isinstance(value, list):
                yield value


def steps_of(cfg: Config) -> list[dict]:
    """Every step of every pipeline, each once."""
    return list({id(step): step for step in nodes(list(pipelines_of(cfg)))}.values())


def metrics_of(cfg: Config) -> Iterator[dict]:
    return nodes([cfg.get("val_evaluator"), cfg.get("test_evaluator")])


def differences(before: Any, now: Any, where: str, ignored: Collection[str] = ()) -> Iterator[str]:
    """Each setting that differs between two pieces of plain config, in words."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in sorted({*before, *now} - {*ignored}, key=str):
            yield from differences(
                before.get(key), now.get(key), f"{where}.{key}".lstrip("."), ignored
            )
    elif (
        isinstance(before, list | tuple)
        and isinstance(now, list | tuple)
        and len(before) == len(now)
    ):
        for index, (old, new) in enumerate(zip(before, now, strict=True)):
            yield from differences(old, new, f"{where}.{index}", ignored)
    elif before != now:
        yield f"{where} was {before!r:.60} and is now {now!r:.60}"
