"""Multi-scale and flip testing for segmentors, in the memory of one view."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseTTAModel
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import interpolate


@MODELS.register_module()
class RunningSegTTAModel(BaseTTAModel):
    """The labels of mmseg's `SegTTAModel`, from a running sum of the views' probabilities.

    Upstream keeps every view's logits at the original size: for ADE20K's twelve views and 150
    classes, 7 GB per megapixel.
    """

    def test_step(self, data: dict[str, list]) -> list[SegDataSample]:
        # `data` lists views, then images.
        images = zip(
            zip(*data["inputs"], strict=True), zip(*data["data_samples"], strict=True), strict=True
        )
        return [self._predict(*image) for image in images]

    def merge_preds(self, data_samples_list: list) -> list:
        raise NotImplementedError("Views are merged as they are predicted, in test_step.")

    def _predict(self, views: tuple, samples: tuple) -> SegDataSample:
        result = samples[0]
        mean = mean_probabilities(self.module, views, samples, result.ori_shape)
        if len(mean) == 1:  # upstream's `seg_logits` of a binary head are probabilities too
            labels = (mean > binary_threshold(self.module)).to(mean)
        else:
            labels, mean = mean.argmax(dim=0, keepdim=True), mean.log_()
        result.pred_sem_seg = PixelData(data=labels)
        result.seg_logits = PixelData(data=mean)
        return result.to(mean.device)


def mean_probabilities(
    segmentor: Any, views: Sequence[Tensor], samples: Sequence[SegDataSample], size: Sequence[int]
) -> Tensor:
    """Channels x `size`: the mean over the views of one image."""
    device = segmentor.data_preprocessor.device
    total = torch.zeros(segmentor.out_channels, *size, device=device)
    for view, sample in zip(views, samples, strict=True):
        (logits,) = upright_logits(segmentor, [view], [sample])
        (logits,) = interpolate(
            logits[None], tuple(size), mode="bilinear", align_corners=segmentor.align_corners
        )
        total += logits.sigmoid() if len(logits) == 1 else logits.softmax(dim=0)
    return total.div_(len(views))


def upright_logits(
    segmentor: Any, images: Sequence[Tensor], samples: Sequence[SegDataSample]
) -> list[Tensor]:
    """For images of one size: the logits at that size, unpadded and unmirrored."""
    batch = segmentor.data_preprocessor(dict(inputs=images, data_samples=samples), False)
    # Nothing reads `ori_shape` here, but mmseg warns if it varies.
    metas = [s.metainfo | {"ori_shape": samples[0].ori_shape} for s in batch["data_samples"]]
    upright = []
    for logits, meta in zip(segmentor.inference(batch["inputs"], metas), metas, strict=True):
        rows, columns = unpadded_part(logits.shape[1:], meta)
        logits = logits[:, rows, columns].float()
        if meta.get("flip"):
            logits = logits.flip(2 if meta["flip_direction"] == "horizontal" else 1)
        upright.append(logits)
    return upright


def unpadded_part(size: Sequence[int], meta: Mapping[str, Any]) -> tuple[slice, slice]:
    left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
    return slice(top, size[0] - bottom), slice(left, size[1] - right)


def binary_threshold(segmentor: Any) -> float:
    """The probability above which a one-channel head gives the label 1."""
    head = segmentor.decode_head
    last: Any = head[-1] if isinstance(head, torch.nn.ModuleList) else head
    return last.threshold
