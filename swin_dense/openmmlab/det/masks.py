"""Instance masks as COCO run lengths, so that no instances x height x width array is needed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import DumpDetResults
from mmengine.registry import METRICS
from torch import Tensor

from ...images.pasting import paste_masks
from ...images.rle import Patch, Rle, encode


class RleMasks:
    """The masks of one image, as `pred_instances.masks`.

    `masks[i]` is a COCO RLE, which is what mmdet's metrics expect of masks that are not a tensor.
    Slices and index arrays give `RleMasks`.
    """

    def __init__(self, rles: Iterable[Rle], size: Sequence[int]) -> None:
        self._rles = list(rles)
        self._size = (int(size[0]), int(size[1]))

    @classmethod
    def paste(
        cls, probabilities: Tensor, boxes: Tensor, size: Sequence[int], threshold: float = 0.5
    ) -> "RleMasks":
        """Stretch each of the (N, h, w) maps over its xyxy box, in an image of this size."""
        both = torch.cat([boxes.float(), probabilities.float().flatten(1)], dim=1)
        rows = both.detach().cpu().numpy()  # one download, and so one wait
        maps = rows[:, 4:].reshape(probabilities.shape)
        return cls(paste_masks(maps, rows[:, :4], int(size[0]), int(size[1]), threshold), size)

    @classmethod
    def cat(cls, parts: Sequence[Any]) -> "RleMasks":
        return cls([rle for part in parts for rle in as_rles(part)], parts[0].shape[1:])

    @property
    def shape(self) -> tuple[int, int, int]:
        return (len(self), *self._size)

    def __len__(self) -> int:
        return len(self._rles)

    def __iter__(self) -> Iterator[Rle]:
        return iter(self._rles)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return RleMasks(self._rles[index], self._size)
        chosen = np.arange(len(self))[index.cpu().numpy() if isinstance(index, Tensor) else index]
        if chosen.ndim == 0:
            return self._rles[chosen]
        return RleMasks([self._rles[i] for i in chosen], self._size)

    def __repr__(self) -> str:
        return f"RleMasks(shape={self.shape})"

    def numpy(self) -> np.ndarray:
        """The full (N, height, width) array of booleans."""
        dense = np.zeros(self.shape, bool)
        for mask, rle in zip(dense, self._rles, strict=True):
            patch = Patch.from_rle(rle)
            left, top, right, bottom = patch.box
            mask[top:bottom, left:right] = patch.pixels
        return dense

    def cpu(self) -> "RleMasks":
        """With `numpy`, keeps the usual `masks.cpu().numpy()` working."""
        return self

    def astype(self, dtype: Any) -> np.ndarray:
        """What mmdet's visualizer calls on masks that are not a tensor."""
        return self.numpy().astype(dtype, copy=False)


def as_rles(masks: Any) -> list[Rle]:
    """COCO RLEs, with `counts` as text, from whatever a model left in `pred_instances.masks`."""
    if isinstance(masks, Tensor):
        masks = masks.detach().cpu().numpy()
    if isinstance(masks, np.ndarray):
        return [encode(mask) for mask in masks]
    return [
        {**rle, "counts": rle["counts"].decode()} if isinstance(rle["counts"], bytes) else rle
        for rle in masks
    ]


@METRICS.register_module()
class FastDumpDetResults(DumpDetResults):
    """Takes DumpDetResults' arguments and writes the same file, without expanding the masks."""

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            instances = dict(sample["pred_instances"])
            masks = instances.pop("masks", None)
            super().process(data_batch, [{**sample, "pred_instances": instances}])
            if masks is not None:
                self.results[-1]["pred_instances"]["masks"] = [
                    {**rle, "counts": rle["counts"].encode()} for rle in as_rles(masks)
                ]
