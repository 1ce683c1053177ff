"""An OpenMMLab model behind the interface that `Predictor` uses."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import BaseTTAModel
from mmengine.registry import DefaultScope

from ..config.inference_steps import at_native_size, steps_after_loading
from ..config.model import max_dets_of
from ..errors import ConfigError
from ..messages import option
from ..openmmlab.loading import LoadImage
from ..ops.devices import autocast, choose_precision, cpu_has_bf16, describe_device
from ..tasks import task_for
from ..tasks.base import Output, Prepared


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
        validation: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.config, self.path = model, config, path
        self.class_names, self.tile, self.validation = tuple(class_names), tile, validation or {}
        self._task, self._tta = task_for(config), isinstance(model, BaseTTAModel)
        self._network = model.module if self._tta else model
        self.task, self.precision = self._task.name, "fp32"
        self.channels = config.model.get("module", config.model).backbone.get("in_channels", 3)
        self.pixel_type = config.get("pixel_type", "uint8" if self.channels == 3 else None)
        self._settings = self._task.last_stage_settings(self._network)
        self.score_thr = min((each.get("score_thr", 0) for each in self._settings), default=0)
        unwrapped = config.model.get("module", config.model)
        self.max_dets = max_dets_of(unwrapped) if self._task.finds_objects else None
        self._one_at_a_time = threading.Lock()  # a run's threshold is set on the shared model

        self.test_steps = steps_after_loading(config)
        steps = steps_after_loading(config, tta=self._tta)
        native = at_native_size(steps, self.test_steps) if self._task.can_tile else []
        with DefaultScope.overwrite_default_scope(config.get("default_scope") or self._task.scope):
            self._resizing, self._native = Compose(steps), Compose(native)
            self._one_view = Compose(self.test_steps)

    @property
    def device(self) -> torch.device:
        return next(self._network.parameters()).device

    @property
    def description(self) -> str:
        return f"{describe_device(self.device)}, {self.precision}"

    def configure(self, *, amp: str | None, nms_iou: float | None) -> None:
        if amp == "auto" and self.device.type == "cpu" and not cpu_has_bf16():
            amp = "off"  # emulated, it is slower than fp32
        self.precision = choose_precision(amp, self.device)
        if nms_iou is None or not self._task.finds_objects:
            return
        with_nms = [each for each in self._settings if each.get("nms")]
        if not with_nms:
            raise ConfigError(
                f"{option('nms_iou')} cannot be used: the {type(self._network).__name__} in "
                f"{self.path} has no NMS."
            )
        for settings in with_nms:
            settings["nms"] = {**settings["nms"], "iou_threshold": nms_iou}

    def prepare(self, pixels: np.ndarray, *, native_size: bool) -> Prepared:
        packed = self._pack(pixels, self._native if native_size else self._resizing)
        views = packed["inputs"] if self._tta else [packed["inputs"]]
        return Prepared(packed, tuple(view.shape for view in views), pixels.shape[:2])

    @torch.no_grad()  # not inference mode, since blending changes the scores in place
    def run(self, batch: Sequence[Prepared], score_thr: float) -> list[Output]:
        with self._threshold(score_thr), autocast(self.device, self.precision):
            return self._task.predict(self.model, batch, self.class_names)

    @torch.no_grad()
    def pooled_features(self, pixels: np.ndarray) -> np.ndarray:
        batch = pseudo_collate([self._pack(pixels, self._one_view)])
        with self._one_at_a_time, autocast(self.device, self.precision):
            levels = self._network.backbone(self._network.data_preprocessor(batch)["inputs"])
        return levels[-1][0].float().mean(dim=(1, 2)).cpu().numpy()

    def _pack(self, pixels: np.ndarray, steps: Compose) -> Any:
        # Upstream's packing steps insist on an id and a path.
        return steps(LoadImage(self.channels)({"img": pixels, "img_id": 0, "img_path": None}))

    @contextmanager
    def _threshold(self, score_thr: float) -> Iterator[None]:
        changed = self._settings if score_thr != self.score_thr else []
        with self._one_at_a_time:
            try:
                for settings in changed:
                    settings["score_thr"] = score_thr
                yield
            finally:
                for settings in changed:
                    settings["score_thr"] = self.score_thr
