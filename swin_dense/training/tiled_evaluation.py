"""Validation and testing on whole images, stitched from tiles by the code of `predict`."""

import copy
from operator import attrgetter
from typing import Any

import torch
from mmengine.model import is_model_wrapper
from mmengine.runner import TestLoop, ValLoop

from ..config.walk import nodes
from ..evaluation.loop import predictions
from ..inference.checkpoint_model import CheckpointModel
from ..inference.predictor import Predictor
from ..tasks import task_for


class _Stitching:
    """The loader gives only each image's path and labels. Its batch size counts tiles."""

    phase: str
    runner: Any
    evaluator: Any

    def __init__(self, runner: Any, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        loader, self._task = copy.deepcopy(dataloader), task_for(runner.cfg)
        for dataset in nodes(loader["dataset"]):
            if "pipeline" in dataset:
                dataset["pipeline"] = self._task.label_steps(dataset["pipeline"])
        self._batch_size = loader.get("batch_size", 1)
        loader.update(batch_size=1, num_workers=0, persistent_workers=False, prefetch_factor=None)
        super().__init__(runner, loader, *args, **kwargs)  # type: ignore[call-arg]
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        self._predictor = Predictor.for_scoring(
            CheckpointModel(model, runner.cfg, runner.cfg.class_names, tile=runner.cfg.tile)
        )

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        where = dict(batch_idx=idx, data_batch=data_batch)
        self.runner.call_hook(f"before_{self.phase}_iter", **where)
        outputs = data_batch["data_samples"]
        for sample, result in predictions(
            self._predictor, outputs, attrgetter("img_path"), batch_size=self._batch_size
        ):
            self._task.put_result(sample, result)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook(f"after_{self.phase}_iter", **where, outputs=outputs)


class TiledValLoop(_Stitching, ValLoop):
    phase = "val"


class TiledTestLoop(_Stitching, TestLoop):
    phase = "test"

    def run_iter(self, idx: int, data_batch: Any) -> None:
        with self.runner.precision.autocast():
            super().run_iter(idx, data_batch)
