"""mmdet's Mask2Former, whose instance masks are `RleMasks`."""

import torch
from mmdet.models.detectors import Mask2Former
from mmdet.structures import DetDataSample
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from ...images import rle
from .masks import RleMasks

_PIXELS_AT_ONCE = 2**23


@MODELS.register_module()
class FastMask2Former(Mask2Former):
    """Takes Mask2Former's arguments and checkpoints, and finds the same instances, best first.

    Upstream holds all 100 masks at the photo's size, in several float32 copies. Here a few are
    enlarged at a time.
    """

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        if self.num_stuff_classes or self.test_cfg.get("panoptic_on", True):
            return super().predict(batch_inputs, batch_data_samples, rescale)
        logits, maps = self.panoptic_head(self.extract_feat(batch_inputs), batch_data_samples)
        for sample, *outputs in zip(batch_data_samples, logits[-1], maps[-1], strict=True):
            size = (sample.ori_shape if rescale else sample.img_shape)[:2]
            sample.pred_instances = self._instances(sample, size, *outputs)
        return batch_data_samples

    def _instances(
        self, sample: DetDataSample, size: tuple[int, int], logits: Tensor, maps: Tensor
    ) -> InstanceData:
        """From (queries, classes + 1) and (queries, h, w)."""
        scores = logits.float().softmax(dim=1)[:, :-1].flatten()
        scores, chosen = scores.topk(min(self.test_cfg.get("max_per_image", 100), len(scores)))
        if lowest := self.test_cfg.get("score_thr", 0):  # a mask can only lower its class's score
            scores, chosen = (x[scores >= lowest] for x in (scores, chosen))
        queries, query_of = (chosen // self.num_classes).unique(return_inverse=True)
        rles, sureness = _enlarged(maps[queries].float(), sample, size)
        scores, order = (scores * sureness[query_of]).sort(descending=True, stable=True)
        masks = RleMasks(rles, size)[query_of[order]]
        boxes = [(x, y, x + w, y + h) for x, y, w, h in map(rle.bounds, masks)]
        return InstanceData(
            bboxes=scores.new_tensor(boxes).view(-1, 4),
            scores=scores,
            labels=chosen[order] % self.num_classes,
            masks=masks,
        )


def _enlarged(
    maps: Tensor, sample: DetDataSample, size: tuple[int, int]
) -> tuple[list[rle.Rle], Tensor]:
    """Each map's mask in an image of this size, and its mean probability inside the mask."""
    padded, (height, width) = sample.batch_input_shape, sample.img_shape[:2]
    at_once = max(1, _PIXELS_AT_ONCE // max(size[0] * size[1], padded[0] * padded[1]))
    rles: list[dict] = []
    sureness = [maps.new_zeros(0)]
    for first in range(0, len(maps), at_once):
        some = maps[first : first + at_once, None]
        some = F.interpolate(some, padded, mode="bilinear")[..., :height, :width]
        some = F.interpolate(some, size, mode="bilinear")[:, 0]
        inside = some > 0
        sureness.append(some.sigmoid_().mul_(inside).sum((1, 2)) / (inside.sum((1, 2)) + 1e-6))
        rles += map(rle.encode, inside.cpu().numpy())
    return rles, torch.cat(sureness)
