"""An evaluated image drawn twice: with its labels, and with the model's prediction."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from PIL import Image
from pycocotools import mask as coco_mask

from ..images import read_image
from ..images.drawing import draw_caption, draw_instances, draw_label_map
from ..outputs import claim_output
from ..results import result_of

_GAP = 8


class EvaluatedImages:
    """The images of a validation or test set, by path."""

    def __init__(self, dataset: Any, classes: Sequence[str]) -> None:
        self._dataset, self._classes = dataset, classes
        self.index = {dataset.get_data_info(i)["img_path"]: i for i in range(len(dataset))}

    def predict(self, model: Any, path: str) -> Any:
        """Run one image, on this process alone."""
        model = model.module if is_model_wrapper(model) else model
        with torch.no_grad():
            return model.eval().test_step(pseudo_collate([self._dataset[self.index[path]]]))[0]

    def draw(self, sample: Any, max_side: int) -> Image.Image:
        """The labels on the left, the prediction in `sample` on the right."""
        image = read_image(sample.img_path)
        predicted = result_of(sample, self._classes, image).draw(max_side=max_side)
        info = self._dataset.get_data_info(self.index[sample.img_path])
        if "gt_sem_seg" in sample:
            labels = sample.gt_sem_seg.data[0].cpu().numpy()
            true = draw_label_map(image, labels, self._classes, max_side=max_side)
        elif "gt_label" in info:
            true = draw_caption(image, [self._classes[info["gt_label"]]], max_side=max_side)
        else:
            instances = info.get("instances", [])
            true = draw_instances(
                image,
                [instance["bbox"] for instance in instances],
                [instance["bbox_label"] for instance in instances],
                self._classes,
                masks=[_rle(instance.get("mask"), *image.shape[:2]) for instance in instances],
                max_side=max_side,
            )
        size = (true.width + _GAP + predicted.width, max(true.height, predicted.height))
        pair = Image.new("RGB", size, "white")
        pair.paste(true)
        pair.paste(predicted, (true.width + _GAP, 0))
        return pair


def _rle(mask: Any, height: int, width: int) -> Mapping[str, Any] | None:
    if isinstance(mask, list):
        polygons = [polygon for polygon in mask if len(polygon) >= 6]
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)) if polygons else None
    if mask and isinstance(mask["counts"], list):
        return coco_mask.frPyObjects(mask, height, width)
    return mask


class ShowHook(Hook):
    """`test --show-dir`: a picture of each image, numbered, as file names can repeat."""

    MAX_SIDE = 1333

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def before_test(self, runner: Runner) -> None:
        claim_output(self._folder)
        self._images = EvaluatedImages(runner.test_dataloader.dataset, runner.cfg.class_names)

    def after_test_iter(self, runner: Runner, *_: Any, outputs: Any = None, **__: Any) -> None:
        for sample in outputs:
            name = f"{self._images.index[sample.img_path]:05d}_{Path(sample.img_path).stem}.jpg"
            self._images.draw(sample, self.MAX_SIDE).save(self._folder / name, quality=90)
