"""Top-1 and top-5 accuracy, and which classes are taken for which."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ..findings import WORST_IMAGES, Confusion, Findings, ImageRow


@dataclass(frozen=True)
class _Guess:
    path: str
    size: tuple[int, int]
    label: int
    outputs: int
    best: list[int]  # up to five classes, the likeliest first
    scores: list[float]

    @property
    def wrong(self) -> bool:
        return self.best[0] != self.label


@METRICS.register_module()
class TopKAccuracy(BaseMetric):
    """Reports `accuracy/top1` and `accuracy/top5` in percent."""

    default_prefix = "accuracy"
    findings: Findings | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            outputs = len(sample["pred_score"])
            scores, best = (part.tolist() for part in sample["pred_score"].topk(min(5, outputs)))
            path, size = str(sample.get("img_path") or ""), sample.get("ori_shape", (0, 0))
            self.results.append(_Guess(path, size, int(sample["gt_label"]), outputs, best, scores))

    def compute_metrics(self, results: list[_Guess]) -> dict[str, float]:
        from ...results import names_for

        pairs = np.array([(guess.label, guess.best[0]) for guess in results])
        classes = (self.dataset_meta or {}).get("classes") or ()
        confusion = Confusion.of_pairs(names_for(pairs.max() + 1, classes), pairs)
        scores = confusion.percentages()
        del scores["IoU"]
        # Mistakes from the most confident, then right answers from the least confident.
        ranked = sorted(results, key=lambda guess: guess.scores[0] * (-1 if guess.wrong else 1))
        images = [
            _row(guess, confusion.names, drawn=guess.wrong and rank < WORST_IMAGES)
            for rank, guess in enumerate(ranked)
        ]
        self.findings = Findings(confusion.names, scores, images, confusion)
        return {
            f"top{k}": 100 * sum(guess.label in guess.best[:k] for guess in results) / len(results)
            for k in (1, 5)
        }


def _row(guess: _Guess, names: Sequence[str], drawn: bool) -> ImageRow:
    from ...results import names_for

    label, predicted, score = names[guess.label], names[guess.best[0]], guess.scores[0]
    values: dict[str, Any] = dict(
        wrong=int(guess.wrong), label=label, predicted=predicted, score=score
    )
    if not drawn:
        return ImageRow(guess.path, values)
    scores = np.zeros(guess.outputs, np.float32)
    scores[guess.best] = guess.scores
    prediction = dict(
        scores=scores,
        class_names=names_for(guess.outputs, names),
        height=guess.size[0],
        width=guess.size[1],
        image=Path(guess.path),
    )
    return ImageRow(guess.path, values, f"{label} taken for {predicted} ({score:.0%})", prediction)
