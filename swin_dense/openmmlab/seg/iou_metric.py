"""mmseg's mIoU, with the findings that the report shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.registry import METRICS
from mmseg.evaluation import IoUMetric

from ..findings import NO_CLASS, WORST_IMAGES, Confusion, Findings, ImageRow

_KEPT_SIDE = 2048  # of a prediction that is kept only to be drawn


@dataclass
class _Scored:
    path: str
    cells: np.ndarray  # flat indices into the confusion matrix
    counts: np.ndarray  # pixels
    wrong: float  # their share
    prediction: Any = None  # a result's fields, while it is among the worst


@METRICS.register_module()
class DetailedIoUMetric(IoUMetric):
    """A class with no labelled pixel in the split gets no score.

    mmseg scores such a class 0 once it is predicted anywhere. Where every class occurs, as in
    ADE20K's validation set, the two agree.
    """

    findings: Findings | None = None

    def __init__(self, prefix: str = "", **kwargs: Any) -> None:
        super().__init__(prefix=prefix or "unprefixed", **kwargs)  # mmengine warns about none
        self.prefix = prefix

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        if self.output_dir is not None:  # upstream writes the predictions
            count = len(self.results)
            super().process(data_batch, data_samples)
            del self.results[count:]
        if self.format_only:
            return
        self.results.extend(map(self._scored, data_samples))
        kept = [image for image in self.results if image.prediction is not None]
        for image in sorted(kept, key=lambda image: -image.wrong)[WORST_IMAGES:]:
            image.prediction = None

    def _scored(self, sample: dict) -> _Scored:
        from ...images.colours import strips
        from ...results import label_dtype

        names = tuple(self.dataset_meta["classes"])
        side = len(names) + 1  # the last row and column are for values that are no class
        predicted = sample["pred_sem_seg"]["data"].flatten(end_dim=-2)
        true = sample["gt_sem_seg"]["data"].flatten(end_dim=-2).to(predicted.device)
        counts = np.zeros(side * side, np.int64)
        for rows in strips(*true.shape):  # 64 bits for each pixel of a huge image are too many
            labels, guesses = (each[rows].long().clamp(max=side - 1) for each in (true, predicted))
            pairs = (labels * side + guesses)[true[rows] != self.ignore_index]
            strip = torch.bincount(pairs).cpu().numpy()
            counts[: len(strip)] += strip
        cells = np.flatnonzero(counts)
        wrong = float(counts.sum() - counts[:: side + 1].sum()) / max(int(counts.sum()), 1)
        step = ceil(max(true.shape) / _KEPT_SIDE)
        prediction = dict(
            label_map=predicted[::step, ::step].cpu().numpy().astype(label_dtype(side)),
            class_names=names,
            height=true.shape[0],
            width=true.shape[1],
            image=Path(sample["img_path"]),
        )
        return _Scored(
            sample["img_path"], cells, counts[cells], wrong, prediction if wrong else None
        )

    def compute_metrics(self, results: list[_Scored]) -> dict[str, float]:
        if self.format_only:
            return super().compute_metrics(results)
        names = self.dataset_meta["classes"]
        matrix = np.zeros((len(names) + 1, len(names) + 1), np.int64)
        for image in results:
            matrix.flat[image.cells] += image.counts
        true, predicted = np.nonzero(matrix)
        confusion = Confusion([*names, NO_CLASS], true, predicted, matrix[true, predicted])
        rows = [
            ImageRow(
                image.path,
                {"percent wrong": 100 * image.wrong, "labelled pixels": int(image.counts.sum())},
                f"{image.wrong:.0%} of pixels wrong",
                image.prediction if rank < WORST_IMAGES else None,
            )
            for rank, image in enumerate(sorted(results, key=lambda image: -image.wrong))
        ]
        scores = {name: values[:-1] for name, values in confusion.percentages().items()}
        self.findings = Findings(names, scores, rows, confusion)
        totals = confusion.totals()[:, :-1]
        labelled, given, right = torch.from_numpy(totals * (totals[0] > 0)).float()
        return super().compute_metrics([(right, labelled + given - right, given, labelled)])
