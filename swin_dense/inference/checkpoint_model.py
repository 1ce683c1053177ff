"""An OpenMMLab model behind the interface that `Predictor` uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import BaseTTAModel
from mmengine.registry import DefaultScope

from ..config.inference_steps import at_native_size, steps_after_loading
from ..openmmlab.loading import LoadImage
from ..tasks import task_for
from .label_maps import WHOLE_VALUES
from .model import ClassScores, Output, Prepared


class CheckpointModel:
    """`model` is built from `config` and in eval mode. In a TTA wrapper, it takes the TTA steps."""

    def __init__(
        self,
        model: Any,
        config: Config,
        class_names: Sequence[str],
        *,
        path: Path = Path(),
        tile: int | None = None,
        best_threshold: float | None = None,
    ) -> None:
        self.model, self.config, self.path = model, config, path
        self.class_names, self.tile, self.best_threshold = tuple(class_names), tile, best_threshold
        self._task, self._tta = task_for(config), isinstance(model, BaseTTAModel)
        self.task = self._task.name
        self.channels = config.model.get("module", config.model).backbone.get("in_channels", 3)
        self.pixel_type = config.get("pixel_type", "uint8" if self.channels == 3 else None)
        self.test_steps = steps_after_loading(config)
        steps = steps_after_loading(config, tta=self._tta)
        native = at_native_size(steps, self.test_steps) if self._task.can_tile else []
        with DefaultScope.overwrite_default_scope(config.get("default_scope") or self._task.scope):
            self._resizing, self._native = Compose(steps), Compose(native)

    def prepare(self, pixels: np.ndarray, *, native_size: bool) -> Prepared:
        # Upstream's packing steps insist on an id and a path.
        loaded = LoadImage(self.channels)({"img": pixels, "img_id": 0, "img_path": None})
        packed: Any = (self._native if native_size else self._resizing)(loaded)
        views = packed["inputs"] if self._tta else [packed["inputs"]]
        return Prepared(packed, tuple(view.shape for view in views), pixels.shape[:2])

    @torch.no_grad()  # not inference mode, since blending changes the scores in place
    def run(self, batch: Sequence[Prepared]) -> list[Output]:
        network = self.model.module if self._tta else self.model
        if hasattr(network, "decode_head"):  # whose `test_step` holds all classes at full size
            return [*self._class_scores(network, batch)]
        samples = self.model.test_step(pseudo_collate([each.data for each in batch]))
        results: list[Any] = [self._task.result_of(sample, self.class_names) for sample in samples]
        return results

    def _class_scores(self, segmentor: Any, batch: Sequence[Prepared]) -> list[ClassScores]:
        from ..openmmlab.seg import tta

        inputs, samples = ([each.data[key] for each in batch] for key in ("inputs", "data_samples"))
        if self._tta:
            maps = []
            for views, metas, each in zip(inputs, samples, batch, strict=True):
                size = each.size
                if segmentor.out_channels * size[0] * size[1] > WHOLE_VALUES:
                    size = min(size, max(view.shape[1:] for view in views))
                maps.append(tta.mean_probabilities(segmentor, views, metas, size))
        else:
            maps = tta.upright_logits(segmentor, inputs, samples)
        if segmentor.out_channels == 1:  # two classes, of which the second wins above a threshold
            threshold = maps[0].new_tensor(tta.binary_threshold(segmentor))
            threshold = threshold if self._tta else threshold.logit()
            maps = [torch.cat([threshold.expand_as(each), each]) for each in maps]
        # Heads that classify masks, such as Mask2Former's, give probabilities.
        are_logits = not self._tta and not hasattr(segmentor.decode_head, "query_embed")
        return [ClassScores(each, segmentor.align_corners, are_logits) for each in maps]
