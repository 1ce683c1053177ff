"""Validation and testing on whole images, stitched from tiles by the code of `predict`."""

import copy
from typing import Any

import numpy as np
import torch
from mmengine.model import is_model_wrapper
from mmengine.runner import TestLoop, ValLoop
from mmengine.structures import InstanceData, PixelData

from ..config.walk import nodes, type_name
from ..inference.checkpoint_model import CheckpointModel
from ..inference.running import predict_tiled
from ..results import Result
from ..tasks.classification.result import Classification
from ..tasks.segmentation.result import Segmentation
from ..tiles import Tiling


class _Stitching:
    """The loader gives only each image's path and labels. Its batch size counts tiles."""

    phase: str
    runner: Any
    evaluator: Any

    def __init__(self, runner: Any, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        loader = copy.deepcopy(dataloader)
        for dataset in nodes(loader["dataset"]):
            if "pipeline" in dataset:
                dataset["pipeline"] = label_steps(dataset["pipeline"])
        self._batch_size = loader.get("batch_size", 1)
        loader.update(batch_size=1, num_workers=0, persistent_workers=False, prefetch_factor=None)
        super().__init__(runner, loader, *args, **kwargs)  # type: ignore[call-arg]
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        self._model = CheckpointModel(model, runner.cfg, runner.cfg.class_names)

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        where = dict(batch_idx=idx, data_batch=data_batch)
        self.runner.call_hook(f"before_{self.phase}_iter", **where)
        (sample,) = outputs = data_batch["data_samples"]
        tiling = Tiling.of(self.runner.cfg.tile)
        add_result(sample, predict_tiled(self._model, sample.img_path, tiling, self._batch_size))
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook(f"after_{self.phase}_iter", **where, outputs=outputs)


class TiledValLoop(_Stitching, ValLoop):
    phase = "val"


class TiledTestLoop(_Stitching, TestLoop):
    phase = "test"

    def run_iter(self, idx: int, data_batch: Any) -> None:
        with self.runner.precision.autocast():
            super().run_iter(idx, data_batch)


def label_steps(pipeline: list[dict]) -> list[dict]:
    """Masks are left out: the metric reads them as run lengths, not as image-sized arrays."""
    return [
        {**step, "with_mask": False} if step.get("with_mask") else step
        for step in pipeline
        if type_name(step).startswith(("LoadAnnotations", "LoadLabelMap", "Pack"))
    ]


def add_result(sample: Any, result: Result) -> None:
    """Puts a result where the model's own `predict` would."""
    size = result.height, result.width
    sample.set_metainfo(dict(ori_shape=size, img_shape=size, scale_factor=(1.0, 1.0)))
    if isinstance(result, Segmentation):
        labels = result.label_map
        labels = labels if labels.dtype == np.uint8 else labels.astype(np.int32)
        sample.pred_sem_seg = PixelData(data=torch.from_numpy(labels)[None])
        return
    if isinstance(result, Classification):
        sample.pred_score = torch.from_numpy(result.scores)
        return
    from ..openmmlab.det.masks import RleMasks

    arrays = dict(bboxes=result.boxes, scores=result.scores, labels=result.labels)
    found = InstanceData(**{name: torch.from_numpy(values) for name, values in arrays.items()})
    if result.masks is not None:
        found.masks = RleMasks(result.masks, size)
    sample.pred_instances = found
