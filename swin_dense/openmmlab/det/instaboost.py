"""InstaBoost (arXiv 1908.07801), through its authors' `instaboostfast` library."""

import logging
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from mmdet.datasets.transforms import InstaBoost
from mmengine.registry import TRANSFORMS

from ...errors import InstallationError
from ...images import rle


@TRANSFORMS.register_module()
class RleInstaBoost(InstaBoost):
    """mmdet's `InstaBoost`, handing the library the only kind of mask it still takes.

    The library refuses compressed RLE, and on numpy 1.24 or later fails on most objects of several
    polygons. Uncompressed RLE works, and keeps holes. Its mirroring actions leave such masks
    unmirrored, so they are not offered; the published settings do not use them.
    """

    def __init__(
        self,
        scale: tuple[float, float] = (0.8, 1.2),
        dx: int = 15,
        dy: int = 15,
        theta: tuple[int, int] = (-1, 1),
        color_prob: float = 0.5,
        aug_ratio: float = 0.5,
    ) -> None:
        if not find_spec("instaboostfast"):
            raise InstallationError(
                "HTC++ trains with InstaBoost, whose library is not installed. "
                "Run: pip install instaboostfast"
            )
        super().__init__(
            scale=scale, dx=dx, dy=dy, theta=theta, color_prob=color_prob, aug_ratio=aug_ratio
        )

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        from instaboostfast import get_new_data

        image = results["img"]
        if np.random.rand() >= self.aug_ratio:
            return results
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            _warn_of_unfit_images()
            return results
        movable, fixed = [], []
        for instance in results.get("instances", ()):
            mask = rle.to_rle(instance.get("mask") or [], *image.shape[:2])
            if instance["ignore_flag"] or not rle.area(mask):
                fixed.append(instance)
                continue
            x1, y1, x2, y2 = np.maximum(instance["bbox"], 0).tolist()
            movable.append(
                dict(
                    category_id=instance["bbox_label"],
                    bbox=[x1, y1, x2 - x1, y2 - y1],
                    segmentation=dict(mask, counts=rle.run_lengths(mask["counts"]).tolist()),
                )
            )
        if not movable:
            return results
        moved, image = get_new_data(movable, image, self.cfg)
        return self._parse_anns(results, moved, fixed, image)


@cache
def _warn_of_unfit_images() -> None:
    logging.getLogger("swin_dense").warning("InstaBoost is skipped: it takes only 8-bit photos.")
