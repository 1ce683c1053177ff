"""The pipeline steps that read images and label maps, in training and prediction alike.

They import their readers on use, since importing `swin_dense.openmmlab` needs only mmengine.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmengine.registry import TRANSFORMS


@TRANSFORMS.register_module()
@dataclass
class LoadImage:
    """Reads `img_path`, or takes the RGB array in `img`, for a model with `bands` input channels.

    Three channels leave as BGR, which upstream's transforms and preprocessors expect; any other
    number stays in file order. Anything deeper than 8 bits leaves as float32, unscaled.
    """

    bands: int = 3

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        from ..images import match_channels, read_image

        if "img" in results:
            image = match_channels(
                results["img"], self.bands, results.get("img_path") or "the image"
            )
        else:
            image = read_image(results["img_path"], self.bands)
        image = np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)
        results["img"] = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if self.bands == 3 else image
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results


@TRANSFORMS.register_module()
class LoadLabelMap:
    """Reads a prepared sample's labels, whatever their encoding, as class indices and 255."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        from ..data import read_label_map

        results["gt_seg_map"] = read_label_map(results["sample"])
        results["seg_fields"] = ["gt_seg_map"]
        return results
