"""The labels and the last stage of a panoptic MaskFormer, without `panopticapi`.

A model's first `things` classes are things, and the others are stuff.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmdet.evaluation.functional import INSTANCE_OFFSET
from mmdet.models.seg_heads import MaskFormerFusionHead
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.registry import MODELS, TRANSFORMS
from mmengine.structures import PixelData
from torch import Tensor
from torch.nn import functional as F

from ...images import read_image, rle
from .loading import LazyMasks

TRUE_SEGMENTS = "true_segments"  # the meta key under which the metric gets an image's labels


@TRANSFORMS.register_module()
@dataclass
class LoadPanopticLabels:
    """Gives what LoadPanopticAnnotations does, for CocoPanopticDataset or a prepared dataset."""

    things: int

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        from ...data import IGNORE  # on use: registering needs only OpenMMLab

        numbers, listed = self._read(results)
        # A class of stuff is one segment, however many parts were labelled.
        merged = np.zeros(len(listed) + 1, np.int32)
        first: dict[Any, int] = {}
        for number, each in enumerate(listed, 1):
            if each["label"] != IGNORE:
                key = (each["label"], each["crowd"]) if each["label"] >= self.things else number
                merged[number] = first.setdefault(key, number)
        segments = [
            {**listed[number - 1], "mask": mask}
            for number, mask in rle.encode_each(merged[numbers]).items()
            if number
        ]
        objects = [each for each in segments if each["label"] < self.things and not each["crowd"]]
        patches = [rle.Patch.from_rle(each["mask"]) for each in objects]
        results.setdefault("img_id", results.get("sample_idx"))
        results[TRUE_SEGMENTS] = segments
        results.update(
            gt_bboxes=HorizontalBoxes(np.array([p.box for p in patches], "f").reshape(-1, 4)),
            gt_bboxes_labels=np.array([each["label"] for each in objects], np.int64),
            gt_ignore_flags=np.zeros(len(objects), bool),
            gt_masks=LazyMasks.of(patches, *map(np.arange, numbers.shape)),
            gt_seg_map=np.array([IGNORE, *(each["label"] for each in listed)], np.uint8)[numbers],
        )
        return results

    def _read(self, results: dict[str, Any]) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """Each pixel's segment, counted from 1, and the segments."""
        from ...data.segments import paint_segments

        if "sample" in results:
            segments = results["sample"]["segments"]
            return paint_segments(segments, results["height"], results["width"]), segments
        if not results.get("seg_map_path"):  # a split without labels
            return np.zeros(results["ori_shape"], np.int32), []
        ids = read_image(results["seg_map_path"]) @ np.array([1, 1 << 8, 1 << 16], np.int32)
        numbers, segments = np.zeros_like(ids), []
        for number, each in enumerate(results["segments_info"], 1):
            numbers[ids == each["id"]] = number
            crowd = each["category"] < self.things and not each["is_thing"]  # as mmdet marks one
            segments.append(dict(label=each["category"], crowd=crowd))
        return numbers, segments


@MODELS.register_module()
class FastMaskFormerFusionHead(MaskFormerFusionHead):
    """Gives upstream's panoptic map, and each segment's score beside it.

    Upstream holds every query's mask at the photo's size, in several float32 copies. Here only the
    sure queries are enlarged, one at a time.
    """

    def predict(
        self, logits: Tensor, maps: Tensor, samples: list, rescale: bool = False, **kwargs: Any
    ) -> list[dict]:
        results: list[dict] = [{} for _ in samples]
        if self.test_cfg.get("instance_on"):
            results = super().predict(logits, maps, samples, rescale, **kwargs)
        for result, sample, own_logits, own in zip(results, samples, logits, maps, strict=True):
            height, width = sample.img_shape[:2]
            size = tuple(sample.ori_shape[:2]) if rescale else (height, width)
            result["pan_results"] = self._fuse(own_logits, own[:, :height, :width], size)
        return results

    def _fuse(self, logits: Tensor, maps: Tensor, size: tuple[int, ...]) -> PixelData:
        settings, void = self.test_cfg, self.num_classes
        scores, labels = logits.float().softmax(dim=1).max(dim=1)
        sure = (labels != void) & (scores > settings.get("object_mask_thr", 0.8))
        scores, labels, maps = scores[sure], labels[sure], maps[sure]

        # Each pixel goes to the query with the highest product of class and mask probability.
        best = scores.new_full(size, -1)
        owners = torch.full_like(best, len(scores), dtype=torch.int32)
        in_own_mask = torch.zeros_like(best, dtype=torch.bool)
        areas = torch.zeros_like(labels)
        for query, (score, own) in enumerate(zip(scores, maps, strict=True)):
            shares = F.interpolate(own[None, None].float(), size, mode="bilinear")[0, 0].sigmoid_()
            inside = shares >= 0.5
            areas[query] = inside.sum()
            wins = shares.mul_(score) > best
            best, in_own_mask = best.maximum(shares), inside.where(wins, in_own_mask)
            owners.masked_fill_(wins, query)

        # A query that has lost much of its mask to others is dropped, and its pixels are void.
        won = torch.bincount(owners.flatten(), minlength=len(scores))[: len(scores)]
        kept = (won > 0) & (areas > 0) & (won / areas >= settings.get("iou_thr", 0.8))
        is_object = kept & (labels < self.num_things_classes)
        ids = (labels + is_object * is_object.cumsum(0) * INSTANCE_OFFSET).masked_fill(~kept, void)
        panoptic = F.pad(ids, (0, 1), value=void).int()[owners]
        if settings.get("filter_low_score"):
            panoptic.masked_fill_(~in_own_mask, void)
        # Of the queries that make one class of stuff, the surest comes last.
        by_id = dict(sorted(zip(ids.tolist(), scores.tolist(), strict=True)))
        facts = dict(scores=by_id, things=self.num_things_classes)
        return PixelData(sem_seg=panoptic[None], metainfo=facts)


def predicted_segments(sample: Mapping[str, Any], classes: int) -> dict[str, np.ndarray]:
    """A sample's prediction as `segment_map`, `labels` and `scores`, with the surest first."""
    found = sample["pred_panoptic_seg"]
    ids, score_of = found["sem_seg"][0].cpu().numpy(), found.get("scores", {})
    present = np.flatnonzero(np.bincount(ids.ravel()))
    listed = present[present % INSTANCE_OFFSET < classes]
    scores = np.array([score_of.get(each, np.nan) for each in listed.tolist()], np.float32)
    order = np.argsort(-scores, kind="stable")
    numbers = np.zeros(present[-1] + 1, np.uint16)
    numbers[listed[order]] = np.arange(1, len(listed) + 1)
    return dict(
        segment_map=numbers[ids], labels=listed[order] % INSTANCE_OFFSET, scores=scores[order]
    )
