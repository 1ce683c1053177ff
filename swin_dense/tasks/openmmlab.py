"""The half of a task that knows OpenMMLab's models, samples and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from PIL import Image

from ..config.walk import metrics_of, nodes, type_name
from ..data import Prepared as PreparedData
from ..data import PreparedSplit
from ..errors import DataError
from ..results import Result
from .base import Output, Prepared, Task
from .recipes import Recipe
from .traceable import Traceable


class OpenMMLabTask(Task, ABC):
    scope: ClassVar[str]  # of the registries that build its models
    metric: ClassVar[str]  # ours: upstream's arguments and scores, and findings for the report
    upstream_metric: ClassVar[str | None] = None
    dump_metric: ClassVar[str] = "DumpResults"
    recipe: ClassVar[Recipe]  # for fine-tuning
    traceable: ClassVar[type[Traceable]]  # a model as it is exported
    keeps_image_size: ClassVar[bool] = False  # that of its weights, whatever the data's is
    counted_size: ClassVar[tuple[int, int] | None] = None  # for FLOPs; None: the test size

    @abstractmethod
    def recognises(self, model: Mapping[str, Any]) -> bool:
        """Whether a model's config is of this task."""

    def predict(self, model: Any, batch: Sequence[Prepared], names: Sequence[str]) -> list[Output]:
        """Run a model, which may be in a TTA wrapper, and return the output of each image."""
        samples = model.test_step(pseudo_collate([each.data for each in batch]))
        return [self.result_of(sample, names) for sample in samples]

    def last_stage_settings(self, network: Any) -> list[dict[str, Any]]:
        """Return the dicts from which a built model reads its final `score_thr` and `nms`."""
        return []

    def result_of(self, sample: Any, class_names: Sequence[str]) -> Result:
        """Convert a model's output sample, or the dict that metrics get, to a typed result."""
        sample = sample if isinstance(sample, Mapping) else sample.to_dict()
        height, width = map(int, sample["ori_shape"][:2])
        image = Path(sample["img_path"]) if sample.get("img_path") else None
        common: dict[str, Any] = dict(
            class_names=tuple(class_names), height=height, width=width, image=image
        )
        return self.result_type(**common | self._result_fields(sample, class_names))

    @abstractmethod
    def _result_fields(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict: ...

    def put_result(self, sample: Any, result: Result) -> None:
        """Put a result into a dataset's sample, where the model's own `predict` would."""
        size = result.height, result.width
        sample.set_metainfo(dict(ori_shape=size, img_shape=size, scale_factor=(1.0, 1.0)))
        self._put_fields(sample, result)

    def _put_fields(self, sample: Any, result: Any) -> None:
        raise NotImplementedError  # only tiles and export need it

    @abstractmethod
    def draw_comparison(
        self, found: Any, dataset: Any, index: int, max_side: int, score_thr: float | None
    ) -> tuple[Image.Image, Image.Image]:
        """Draw the labels of the dataset's image `index`, and `found`, which holds its pixels."""

    def label_steps(self, pipeline: list[dict]) -> list[dict]:
        """Cut a test pipeline down to what a metric needs beside a result: the path and labels.

        Masks are left out, because the metric reads them as run lengths from the label file.
        """
        return [
            {**step, "with_mask": False} if step.get("with_mask") else step
            for step in pipeline
            if not self.can_tile  # then the images are small, and packing needs their pixels
            or type_name(step).startswith(("LoadAnnotations", "LoadLabelMap", "Pack"))
        ]

    def use_our_metric(self, cfg: Config) -> None:
        for metric in metrics_of(cfg):
            if type_name(metric) == self.upstream_metric:
                metric["type"] = self.metric

    def complete_config(self, cfg: Config) -> None:
        """Set what follows from the model's settings, once the plan has fixed those."""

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

    def evaluator_for(self, cfg: Config, old: Any, data: PreparedData, split: PreparedSplit) -> Any:
        """What scores `split`, in place of the config's `old` evaluator."""
        if not split.labelled:
            raise DataError(
                f"The split {split.name} has no labels to score against. "
                "`swin-dense predict CHECKPOINT FOLDER --out DIR` writes its predictions."
            )
        return old
