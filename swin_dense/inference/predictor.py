"""A trained model as a function from images to typed results."""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..console import user_facing
from ..errors import ConfigError
from ..installation import require_packages
from ..messages import option
from ..options import SOURCE
from ..results import DRAWN_SCORE
from ..tasks import TASKS
from ..tasks.base import Request, Threshold
from ..tiles import Tiling
from .input_files import OnError
from .inputs import Failure, ImageSource, Input, as_input, inputs_in, open_image
from .options import PER_CLASS, CallOptions, PredictorOptions
from .running import Model, OnTile, Run

if TYPE_CHECKING:
    import torch

_log = logging.getLogger("swin_dense")

_USUAL_MAX_DETS = 100


class Predictor:
    """Runs a trained detector, segmentor or classifier on images and videos.

    >>> predictor = Predictor("work_dirs/mask_rcnn_swin_t_coco")  # doctest: +SKIP
    >>> predictor("photo.jpg").draw().save("shown.jpg")  # doctest: +SKIP

    Args:
        checkpoint: a file, a work folder, a shipped config's name for its published weights, or
            an exported .onnx file, which runs without torch.
        config: a path or a shipped config's name, for a checkpoint that swin-dense did not write.
        device: where to run. The default is a CUDA GPU if there is one.
        amp: mixed precision, which is the default on a CUDA GPU. True also uses it on a CPU with
            bf16 instructions, False never does, and "fp16" or "bf16" chooses the type.
        score_thr: the lowest score of a detection: a number, a dict by class name, or "per-class"
            for each class's best in validation. The default, also for the classes that a dict
            leaves out, is the threshold with the best F1 in validation, or else 0.3.
        classes: the names of the classes to keep. The default is all. For a model that takes
            text, such as Grounding DINO, they are the prompt, and may be any names.
        image_size: the short side that images are resized to. The default is validation's.
        nms_iou: the IoU above which a box suppresses another. The default is the model's own.
        max_dets: the most detections per image. The default is the model's own, per tile.
        tta: merge the predictions on the config's scaled and mirrored views.
        tile: predict at the image's own resolution, in overlapping tiles of this many pixels.
            The default is the size that the model was trained on, if any; 0 is none.
        tile_overlap: the least overlap in pixels. The default is a quarter of the tile.
    """

    _request: Request

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        config: str | os.PathLike[str] | None = None,
        device: "str | torch.device | None" = None,
        amp: bool | str | None = None,
        score_thr: Threshold | str | None = None,
        classes: str | Iterable[str] | None = None,
        image_size: int | None = None,
        nms_iou: float | None = None,
        max_dets: int | None = None,
        tta: bool = False,
        tile: int | None = None,
        tile_overlap: int | None = None,
    ) -> None:
        keywords = {k: v for k, v in locals().items() if k not in ("self", "checkpoint")}
        if not SOURCE.accepts(checkpoint):
            raise ConfigError(f"{option('checkpoint')} takes {SOURCE.wanted}, not {checkpoint!r}.")
        options = PredictorOptions(**keywords)
        if options.tile:  # refused before the seconds that loading takes
            Tiling.of(options.tile, options.tile_overlap)
        with user_facing():
            self._use(_load_model(checkpoint, options), options)
            if TASKS[self.task].finds_objects:
                threshold = self._resolve_threshold(options.score_thr)
                self._request = replace(self._request, score_thr=threshold)
            elif (score_thr, max_dets, nms_iou) != (None, None, None):
                names = ", ".join(map(option, ("score_thr", "nms_iou", "max_dets")))
                _log.warning(f"{names} do nothing in {self.task}.")

    @classmethod
    def for_scoring(cls, model: Model) -> "Predictor":
        """Wrap a loaded model so that it keeps all that it finds, which the metrics need."""
        predictor = cls.__new__(cls)
        predictor._use(model, PredictorOptions())
        return predictor

    def _use(self, model: Model, options: PredictorOptions) -> None:
        self._model = model
        tile = model.tile if options.tile is None and not options.image_size else options.tile
        self._tiling = Tiling.of(tile, options.tile_overlap) if tile else None
        if not tile and options.tile_overlap is not None:
            raise ConfigError(f"{option('tile_overlap')} needs {option('tile')}.")
        if tile and not TASKS[self.task].can_tile:
            raise ConfigError(f"{option('tile')} is not for {self.task}, the task of {model.path}.")
        self._require_classes("classes", options.classes or ())
        self._request = Request(model.class_names, options.classes, max_dets=options.max_dets)
        self._knows_of_limit = options.max_dets is not None

    def _warn_of_limit(self) -> None:
        if not self._knows_of_limit and self.score_thr is not None:
            self._knows_of_limit = True
            _log.warning(
                f"{'A tile' if self._tiling else 'An image'} has reached the model's limit of "
                f"{self._model.max_dets} objects, so some may be missing. "
                f"Raise it with {option('max_dets')}."
            )

    @property
    def task(self) -> str:
        """One of "detection", "segmentation", "panoptic" and "classification"."""
        return self._model.task

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._model.class_names

    @property
    def score_thr(self) -> Threshold | None:
        """A detector's threshold: one number, or a dict with one for each class."""
        return self._request.score_thr

    @property
    def description(self) -> str:
        """The device and the precision, such as "cuda:0 (NVIDIA H100, 79 GiB), bf16"."""
        return self._model.description

    def __call__(
        self,
        image: ImageSource,
        *,
        score_thr: Threshold | str | None = None,
        on_tile: OnTile | None = None,
    ) -> Any:
        """Predict on one image, and return the task's result, such as a `Detections`.

        The image is a path, a file's bytes, a PIL image, an H x W x C array in RGB order or a
        C x H x W tensor. The keywords are those of `predict`.
        """
        call = CallOptions(batch_size=1, score_thr=score_thr, on_tile=on_tile)  # type: ignore[arg-type]
        (result,) = self._results([as_input(image)], call)
        return result

    def predict(
        self,
        sources: ImageSource | Iterable[ImageSource],
        *,
        batch_size: int = 1,
        confidence: bool = False,
        score_thr: Threshold | str | None = None,
        on_error: OnError | None = None,
        on_tile: OnTile | None = None,
    ) -> Iterator[Any]:
        """Yield one result for each image and each frame, in order, as they are asked for.

        Args:
            sources: an image, a folder or a video, or any iterable of them.
            batch_size: the most images or tiles in one pass. Only those of one size share it.
            confidence: give each `Segmentation` the winning class's probability too.
            score_thr: a threshold for this call, in place of the predictor's.
            on_error: called with the name and the `DataError` of an input or a frame that cannot
                be used, which is then skipped. The default is to raise the error in its turn.
            on_tile: called with the tiles done and their total, after each tile.
        """
        keywords = {k: v for k, v in locals().items() if k not in ("self", "sources")}
        return self._results(inputs_in(sources), CallOptions(**keywords))

    def embed(self, image: ImageSource) -> np.ndarray:
        """Describe an image by a float32 vector of length 1, for search and clustering.

        It is the mean of the backbone's last level, so a dot product is a cosine similarity.
        """
        opened = open_image(as_input(image), self._model)
        vector = self._model.pooled_features(opened.read(slice(0, opened.size[0]))[0])
        return vector / max(float(np.linalg.norm(vector)), 1e-12)

    def _results(self, inputs: Iterable[Input | Failure], call: CallOptions) -> Iterator[Any]:
        request = replace(self._request, confidence=call.confidence)
        if call.score_thr is not None and TASKS[self.task].finds_objects:
            request = replace(request, score_thr=self._resolve_threshold(call.score_thr))
        run = Run(self._model, request, call.batch_size, call.on_tile, self._warn_of_limit)
        for result in run.in_tiles(inputs, self._tiling) if self._tiling else run.whole(inputs):
            if not isinstance(result, Failure):
                yield result
            elif call.on_error is None:
                raise result.error
            else:
                call.on_error(result.name, result.error)

    def _resolve_threshold(self, asked: Any) -> Threshold:
        best = self._model.validation
        default = best.get("score_thr", DRAWN_SCORE)
        if asked == PER_CLASS:
            if not best.get("per_class"):
                raise ConfigError(
                    f"{option('score_thr', PER_CLASS)} needs each class's best threshold, and "
                    f"{self._model.path} has none. They come from validation in `train`, and an "
                    "older ONNX file must be exported again."
                )
            asked = {
                name: each.get("score_thr", default) for name, each in best["per_class"].items()
            }
        elif isinstance(asked, Mapping):
            self._require_classes("score_thr", asked)
        else:
            return default if asked is None else asked
        return {name: asked.get(name, default) for name in self.class_names}

    def _require_classes(self, keyword: str, names: Iterable[str]) -> None:
        known = self.class_names
        for name in (name for name in names if name not in known):
            close = difflib.get_close_matches(name, known, n=1)
            some = ", ".join(known[:12]) + ", ..." * (len(known) > 12)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its classes are {some}"
            raise ConfigError(
                f"{option(keyword)} names {name!r}, which is no class of {self._model.path}. {hint}"
            )


def _load_model(checkpoint: Any, options: PredictorOptions) -> Model:
    max_dets = options.max_dets
    by_class = options.classes or isinstance(options.score_thr, str | Mapping)
    if max_dets and by_class:  # or objects that are dropped later would use up the model's limit
        max_dets = max(max_dets, _USUAL_MAX_DETS)
    if Path(checkpoint).suffix.lower() == ".onnx":
        require_packages(f"Running {checkpoint}", "onnx", "onnxruntime")
        from .exported_model import open_exported

        return open_exported(Path(checkpoint).expanduser(), replace(options, max_dets=max_dets))
    from .loading import load_model

    model = load_model(
        checkpoint,
        options.config,
        options.device,
        tta=options.tta,
        max_dets=max_dets,
        image_size=options.image_size,
        prompt=options.classes,
    )
    model.configure(amp=options.amp, nms_iou=options.nms_iou)
    return model
