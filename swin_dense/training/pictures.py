"""An evaluated image drawn twice: with its labels, and with the model's prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import get_dist_info
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from ..images import read_image
from ..outputs import OwnFiles, claim_output
from ..tasks import TASKS
from .processes import on_rank_zero

_GAP = 8
_HUGE = 2000  # pixels on a side. Such an image is drawn larger, so that small objects still show.


class EvaluatedImages:
    """The images of a validation or test set, by path."""

    def __init__(self, dataset: Any, cfg: Any, score_thr: float | None) -> None:
        self._dataset, self._score_thr = dataset, score_thr
        self._tiled = bool(cfg.get("tile"))
        self._task = TASKS[cfg.task].openmmlab
        paths = (dataset.get_data_info(i).get("img_path") for i in range(len(dataset)))
        self.index = {str(path): i for i, path in enumerate(paths) if path}

    def draw(self, path: str, fields: Mapping[str, Any], max_side: int) -> Image.Image:
        """Draw the labels on the left, and the result with these fields on the right."""
        prediction = self._task.result_type(**{**fields, "image": read_image(path)})
        if self._tiled or max(prediction.height, prediction.width) > _HUGE:
            max_side *= 2
        left, right = self._task.draw_comparison(
            prediction, self._dataset, self.index[path], max_side, self._score_thr
        )
        size = (left.width + _GAP + right.width, max(left.height, right.height))
        pair = Image.new("RGB", size, "white")
        pair.paste(left)
        pair.paste(right, (left.width + _GAP, 0))
        return pair


class ShowHook(Hook):
    """`test --show-dir`: a picture of each image, numbered, as file names can repeat."""

    MAX_SIDE = 1333

    def __init__(self, folder: Path, score_thr: float | None = None) -> None:
        self._folder, self._score_thr = folder, score_thr

    def before_test(self, runner: Runner) -> None:
        dataset = runner.test_dataloader.dataset
        self._images = EvaluatedImages(dataset, runner.cfg, self._score_thr)
        # The sampler repeats images to give all processes as many. Those come last.
        rank, processes = get_dist_info()
        self._left = len(range(rank, len(dataset), processes))
        on_rank_zero(self._clear)
        self._out = OwnFiles(self._folder, "show-dir")

    def after_test_iter(self, runner: Runner, *_: Any, outputs: Any = None, **__: Any) -> None:
        for sample in outputs[: self._left]:
            path = str(sample.img_path)
            prediction = TASKS[runner.cfg.task].openmmlab.result_of(sample, runner.cfg.class_names)
            with self._out.writing(self._name(path)) as file:
                self._images.draw(path, vars(prediction), self.MAX_SIDE).save(
                    file, "JPEG", quality=90
                )
            self._left -= 1

    def _name(self, path: str) -> str:
        return f"{self._images.index[path]:05d}_{Path(path).stem}.jpg"

    def _clear(self) -> None:
        out, names = OwnFiles(self._folder, "show-dir"), [*map(self._name, self._images.index)]
        out.require_free(names)
        out.remove_all()
        claim_output(self._folder)
