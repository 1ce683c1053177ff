"""mmdet's CocoMetric, with the same numbers, in a fraction of the time."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from mmdet.evaluation import CocoMetric, eval_recalls
from mmengine import fileio
from mmengine.logging import print_log
from mmengine.registry import METRICS
from terminaltables import AsciiTable

from ...errors import ConfigError, DataError
from ...messages import option
from ..findings import Findings
from .coco_findings import detection_findings
from .coco_scoring import AP_NAMES, AR_NAMES, Curves, ImageDetections, Protocol, evaluate
from .coco_truth import CocoTruth
from .masks import as_rles


@METRICS.register_module()
class FastCocoMetric(CocoMetric):
    """Takes CocoMetric's arguments and gives its keys.

    Classes meet the file's categories by name, whatever their ids and order. A model that detects
    nothing scores 0.

    Args:
        max_dets: how many detections of a class in an image count towards AP. Without it, mAP
            counts 100 and the other APs `proposal_nums[-1]`, as in CocoMetric.
    """

    def __init__(
        self, ann_file: str | None = None, *args: Any, max_dets: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(None, *args, **kwargs)  # only rank 0 reads the file
        if ann_file is not None and not fileio.exists(ann_file, backend_args=self.backend_args):
            raise DataError(f"The metric's annotation file {ann_file} does not exist.")
        if max_dets is not None and max_dets < 1:
            raise ConfigError(f"max_dets must be at least 1, not {max_dets}.")
        needs_three = {*self.metrics} != {"proposal_fast"}
        if needs_three and len(self.proposal_nums) == 1:  # V3Det's configs have one limit for all
            self.proposal_nums: list[int] = [*self.proposal_nums] * 3
        if needs_three and len(self.proposal_nums) != 3:
            raise ConfigError(f"proposal_nums needs three values, not {self.proposal_nums}.")
        if unknown := [item for item in self.metric_items or () if item not in AP_NAMES + AR_NAMES]:
            raise ConfigError(f"Unknown metric_items {unknown}. Choose from {AP_NAMES + AR_NAMES}.")
        self.ann_file = ann_file
        self.findings: Findings | None = None
        limits = sorted(self.proposal_nums)
        self._protocol = Protocol(
            iou_thresholds=np.atleast_1d(self.iou_thrs).tolist(),
            recall_limits=limits,
            map_limit=max_dets or (100 if 100 in limits else limits[-1]),
            other_ap_limit=max_dets or limits[-1],
        )

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            found = sample["pred_instances"]
            if "segm" in self.metrics and "masks" not in found:
                raise ConfigError("This model predicts no masks. Score it with metric='bbox'.")
            self.results.append(
                ImageDetections(
                    image_id=sample["img_id"],
                    path=str(sample.get("img_path") or ""),
                    boxes=found["bboxes"].float().cpu().numpy(),
                    scores=found["scores"].float().cpu().numpy(),
                    labels=found["labels"].cpu().numpy(),
                    masks=as_rles(found["masks"]) if "masks" in found else None,
                    mask_scores=found.get("mask_scores", found["scores"]).float().cpu().numpy(),
                    truth={} if self.ann_file else self._truth_in(sample),
                )
            )

    def compute_metrics(self, results: list[ImageDetections]) -> dict[str, float]:
        if not results:
            raise DataError("There are no images to score. Choose a split that has some.")
        truth = self._read_truth(results)
        if any((image.labels >= len(truth.classes)).any() for image in results):
            raise ConfigError(
                f"The model has more classes than the dataset's {len(truth.classes)}. Set its "
                f"heads' num_classes, or pass the dataset with {option('data')}."
            )
        if self.outfile_prefix is not None:
            self._write_results(truth, results)
        if self.format_only:
            return {}
        metrics, scored = {}, {}
        for kind in self.metrics:
            if kind == "proposal_fast":
                metrics.update(self._proposal_recalls(truth, results))
                continue
            curves = evaluate(truth, results, kind, self._protocol)
            metrics.update(self._report(kind, curves, truth.classes))
            if kind != "proposal":
                scored["box" if kind == "bbox" else "mask"] = curves
        self.findings = detection_findings(truth, results, scored)
        return metrics

    def _truth_in(self, sample: dict) -> dict[str, Any]:
        if "instances" not in sample and not self.format_only:
            raise ConfigError(
                "The metric has no ground truth. Give it an ann_file, or add 'instances' to the "
                "meta_keys of PackDetInputs."
            )
        height, width = sample["ori_shape"][:2]
        instances = sample.get("instances", [])
        return dict(img_id=sample["img_id"], height=height, width=width, anns=instances)

    def _read_truth(self, results: list[ImageDetections]) -> CocoTruth:
        with TemporaryDirectory() as folder:
            path = self.ann_file or self.gt_to_coco_json(
                [image.truth for image in results], self.outfile_prefix or str(Path(folder, "coco"))
            )
            coco = json.loads(fileio.get(path, backend_args=self.backend_args))
        source = str(self.ann_file or "The dataset")
        return CocoTruth.from_coco(coco, self.dataset_meta["classes"], source)

    def _write_results(self, truth: CocoTruth, results: list[ImageDetections]) -> None:
        self.cat_ids = truth.category_ids
        records = [
            dict(img_id=image.image_id, bboxes=image.boxes, scores=image.scores)
            | dict(labels=image.labels, mask_scores=image.mask_scores)
            | ({} if image.masks is None else dict(masks=image.masks))
            for image in results
        ]
        files = self.results2json(records, self.outfile_prefix)
        print_log(f"COCO results: {', '.join(sorted({*files.values()}))}", "current")

    def _proposal_recalls(
        self, truth: CocoTruth, results: list[ImageDetections]
    ) -> dict[str, float]:
        objects = [each.boxes[~each.crowds] for each in truth.objects_by_image()]
        thresholds = self._protocol.iou_thresholds
        found = np.zeros(len(self.proposal_nums))
        for image in results:  # one at a time: `eval_recalls` fails on images of unequal counts
            boxes = objects[truth.number_of(image.image_id)]
            if len(boxes):
                recalls = eval_recalls(
                    [boxes], [image.boxes], self.proposal_nums, thresholds, logger="silent"
                )
                found += recalls.mean(axis=1) * len(boxes)
        means = (found / max(sum(map(len, objects)), 1)).tolist()
        return {f"AR@{limit}": mean for limit, mean in zip(self.proposal_nums, means, strict=True)}

    def _report(self, kind: str, curves: Curves, classes: list[str]) -> dict[str, float]:
        """Log one kind's scores, and return them under CocoMetric's keys."""
        summary = curves.summary()
        figures = "  ".join(f"{name} {value:.3f}" for name, value in summary.items())
        print_log(f"{kind}: {figures}", "current")
        if kind == "proposal":
            return {name: round(summary[name], 3) for name in self.metric_items or AR_NAMES}
        metrics = {}
        if self.classwise:
            rows = [["category", *AP_NAMES]]
            for label, name in enumerate(classes):
                aps = curves.average_precisions(label)
                rows.append([name, *("-" if ap < 0 else f"{ap:.3f}" for ap in aps.values())])
                if aps["mAP"] >= 0:
                    metrics[f"{name}_precision"] = round(aps["mAP"], 3)
            print_log(f"\n{AsciiTable(rows).table}", "current")
        names = self.metric_items or AP_NAMES
        return metrics | {f"{kind}_{name}": round(summary[name], 3) for name in names}
