"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mmengine.config import Config
from PIL import Image

from ..config.walk import metrics_of, nodes, type_name
from ..data import Prepared, PreparedSplit
from ..errors import DataError
from ..results import Result
from .base import Task
from .recipes import Recipe
from .traceable import Traceable


class OpenMMLabTask(Task, ABC):
    scope: ClassVar[str]  # of the registries that build its models
    metric: ClassVar[str]  # ours: upstream's arguments and scores, and findings for the report
    upstream_metric: ClassVar[str | None] = None
    dump_metric: ClassVar[str] = "DumpResults"
    draw_comparison: ClassVar[Callable[..., tuple[Image.Image, Image.Image]]]
    recipe: ClassVar[Recipe]  # for fine-tuning
    traceable: ClassVar[type[Traceable]]  # a model as it is exported
    counted_size: ClassVar[tuple[int, int] | None] = None  # for FLOPs; None: the test size

    @abstractmethod
    def recognises(self, model: Mapping[str, Any]) -> bool:
        """Whether a model's config is of this task."""

    def result_of(self, sample: Any, class_names: Sequence[str]) -> Result:
        """A model's output sample, or the dict that metrics get, as a typed result."""
        sample = sample if isinstance(sample, Mapping) else sample.to_dict()
        height, width = map(int, sample["ori_shape"][:2])
        image = Path(sample["img_path"]) if sample.get("img_path") else None
        common = dict(class_names=tuple(class_names), height=height, width=width, image=image)
        return self.result_type(**common | self._result_fields(sample, class_names))

    @abstractmethod
    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict: ...

    def use_our_metric(self, cfg: Config) -> None:
        for metric in metrics_of(cfg):
            if type_name(metric) == self.upstream_metric:
                metric["type"] = self.metric

    def choose_best_key(self, cfg: Config) -> None:
        """mmengine's "auto" takes whichever score comes first, such as pixel accuracy."""
        hook = cfg.get("default_hooks", {}).get("checkpoint") or {}
        if hook.get("save_best") == "auto" and (key := self.main_score(cfg)):
            hook.update(save_best=key, rule="greater")

    def main_score(self, cfg: Config) -> str | None:
        """The key of the validation score to go by. None for a metric of the user's own."""
        ours = (m for m in nodes(cfg.get("val_evaluator")) if type_name(m) == self.metric)
        metric = next(ours, None)
        return None if metric is None or metric.get("prefix") else self._main_score_of(metric)

    @abstractmethod
    def _main_score_of(self, metric: Mapping[str, Any]) -> str | None: ...

    def read_labels_as_prepared(self, steps: Sequence[dict]) -> None:
        """Make pipeline steps read labels exactly as the data checks did."""

    def evaluator_for(self, cfg: Config, old: Any, data: Prepared, split: PreparedSplit) -> Any:
        """What scores `split`, in place of the config's `old` evaluator."""
        if not split.labelled:
            raise DataError(
                f"The split {split.name} has no labels to score against. "
                "`swin-dense predict CHECKPOINT FOLDER --out DIR` writes its predictions."
            )
        return old
