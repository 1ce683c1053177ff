"""The classifier's pipeline steps, over torchvision's. Images are HxWxC arrays, BGR if colour."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.registry import TRANSFORMS
from mmengine.structures import BaseDataElement
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

_BICUBIC = dict(interpolation=InterpolationMode.BICUBIC, antialias=True)
_IMAGENET_MEAN_COLOUR = [124, 116, 104]
_LONGEST_ASPECT = 16

Results = dict[str, Any]


def _tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(image)).permute(2, 0, 1)


def _middle_of_a_strip(image: Tensor) -> Tensor:
    """Enlarging all of a 1x5000 image, only to keep its middle, would take gigabytes."""
    longest = _LONGEST_ASPECT * min(image.shape[1:])
    return v2.functional.center_crop(image, [min(side, longest) for side in image.shape[1:]])


class _ImageStep:
    """Applies a transform of (C, H, W) tensors to `results["img"]`."""

    transform: Callable[[Tensor], Tensor]

    def __call__(self, results: Results) -> Results:
        results["img"] = self.transform(_tensor(results["img"])).permute(1, 2, 0).numpy()
        results["img_shape"] = results["img"].shape[:2]
        return results


@TRANSFORMS.register_module()
class RandomAreaCrop(_ImageStep):
    """Resizes a random part, of `min_area` to all of the image, to `crop_size`."""

    def __init__(self, crop_size: tuple[int, int], min_area: float = 0.08) -> None:
        self.transform = v2.RandomResizedCrop(crop_size, scale=(min_area, 1.0), **_BICUBIC)


@TRANSFORMS.register_module()
class CentralAreaCrop(_ImageStep):
    """Resizes the middle `fraction` of the short side to `crop_size`; None squeezes it all in."""

    def __init__(self, crop_size: tuple[int, int], fraction: float | None = 0.875) -> None:
        if fraction is None:
            self.transform = v2.Resize(crop_size, **_BICUBIC)
        else:
            resize = v2.Resize(int(max(crop_size) / fraction), **_BICUBIC)
            self.transform = v2.Compose([_middle_of_a_strip, resize, v2.CenterCrop(crop_size)])


@TRANSFORMS.register_module()
class RandAugmentPhoto:
    """RandAugment as the paper ran it: two draws, each applied half the time, `magnitude` of 10.

    Its operations are defined for 8-bit colour photos; other images pass unchanged.
    """

    def __init__(self, magnitude: int = 9) -> None:
        operation = v2.RandAugment(
            num_ops=1,
            magnitude=magnitude,
            num_magnitude_bins=11,
            interpolation=InterpolationMode.BILINEAR,
            fill=_IMAGENET_MEAN_COLOUR,
        )
        self.transform = v2.Compose([v2.RandomApply([operation], p=0.5)] * 2)

    def __call__(self, results: Results) -> Results:
        image = results["img"]
        if image.dtype == np.uint8 and image.shape[2] == 3:
            rgb = self.transform(_tensor(image[..., ::-1]))
            results["img"] = rgb.flip(0).permute(1, 2, 0).numpy()
        return results


@TRANSFORMS.register_module()
class PackClassifierInputs:
    """Ends a pipeline with what the model takes: the image, and a sample with its `gt_label`."""

    def __call__(self, results: Results) -> Results:
        keys = ("img_path", "ori_shape", "img_shape")
        sample = BaseDataElement(metainfo={key: results[key] for key in keys if key in results})
        if results.get("gt_label") is not None:
            sample.gt_label = torch.tensor([results["gt_label"]], dtype=torch.long)
        return dict(inputs=_tensor(results["img"]).contiguous(), data_samples=sample)
