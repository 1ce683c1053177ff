"""Finding things in a config."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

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


def value_at(settings: Any, key: str) -> Any:
    """The value under a dotted key such as "roi_head.bbox_head.0", or None if there is none."""
    for part in key.split("."):
        if isinstance(settings, list | tuple) and part.isdecimal() and int(part) < len(settings):
            settings = settings[int(part)]
        elif isinstance(settings, Mapping | Config):
            settings = settings.get(part)
        else:
            return None
    return settings


def overlaps(keys: Iterable[str], others: Collection[str]) -> bool:
    """Whether one of the dotted `keys` lies at, under or above one of `others`."""
    return any(
        f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")
        for key in keys
        for other in others
    )


class Difference(NamedTuple):
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} was {self.before!r:.60} and is now {self.now!r:.60}"


def differences(
    before: Any, now: Any, where: str = "", ignored: Collection[str] = ()
) -> Iterator[Difference]:
    """Each setting that differs between two pieces of config, but for those named in `ignored`."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in sorted({*before, *now} - {*ignored}, key=str):
            inner = f"{where}.{key}".lstrip(".")
            yield from differences(before.get(key), now.get(key), inner, ignored)
    elif (
        isinstance(before, list | tuple)
        and isinstance(now, list | tuple)
        and len(before) == len(now)
    ):
        for index, (old, new) in enumerate(zip(before, now, strict=True)):
            yield from differences(old, new, f"{where}.{index}", ignored)
    elif before != now:
        yield Difference(where, before, now)
