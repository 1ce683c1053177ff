"""What an evaluation found beyond its scores. Our metrics leave it as `findings`, on rank 0."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Any

import numpy as np

WORST_IMAGES = 6  # whose predictions are kept, to be drawn
NO_CLASS = "(none)"  # the last name in a confusion matrix that needs one


@dataclass(frozen=True)
class ImageRow:
    path: str
    values: Mapping[str, float | str]
    # Only for the worst images:
    fault: str = ""  # in words
    prediction: Mapping[str, Any] | None = None  # the fields of the task's result


@dataclass(frozen=True)
class Confusion:
    """A sparse confusion matrix: 22,000 classes would make a dense one 4 GB."""

    names: Sequence[str]
    true: np.ndarray
    predicted: np.ndarray
    counts: np.ndarray

    @classmethod
    def of_pairs(cls, names: Sequence[str], pairs: Any) -> "Confusion":
        """From one (true, predicted) pair of labels for each thing that is counted."""
        codes, counts = np.unique(np.reshape(pairs, (-1, 2)) @ (len(names), 1), return_counts=True)
        return cls(names, *np.divmod(codes, len(names)), counts)

    def totals(self) -> np.ndarray:
        """3 x classes: how often each is labelled, is predicted, and is both."""
        right = self.counts * (self.true == self.predicted)
        sums = ((self.true, self.counts), (self.predicted, self.counts), (self.true, right))
        return np.array([np.bincount(x, by, len(self.names)) for x, by in sums], np.int64)

    def percentages(self) -> dict[str, np.ndarray]:
        labelled, given, right = self.totals()
        wholes = {"IoU": labelled + given - right, "recall": labelled, "precision": given}
        return {
            name: np.where(labelled > 0, 100 * right / whole.clip(1), np.nan)
            for name, whole in wholes.items()
        }


@dataclass(frozen=True)
class Findings:
    classes: Sequence[str]
    # A value for each class, or NaN where it has none. The first score ranks the classes.
    class_scores: dict[str, np.ndarray]
    images: list[ImageRow]  # worst first
    confusion: Confusion | None = None
    curves: dict[str, np.ndarray] = field(default_factory=dict)  # classes x 101 precisions
    decimals: int = 1  # worth showing
    note: str = ""  # how things were counted
    confusion_note: str = ""  # what the matrix's last row and column hold
    picture_note: str = ""  # what the colours of the worst images mean
    # A detector's best F1, as checkpoints hold it: `score_thr`, `precision`, `recall`, `f1`, and
    # the same by class name in `per_class`. Empty if nothing was found.
    thresholds: dict[str, Any] = field(default_factory=dict)

    def ranked_classes(self) -> list[int]:
        """Labels, worst first. Those without a score come last."""
        first = next(iter(self.class_scores.values()), np.zeros(0))
        return np.argsort(first, kind="stable").tolist()

    def per_class(self) -> dict[str, dict[str, float]]:
        columns = {name: values.tolist() for name, values in self.class_scores.items()}
        return {
            name: {
                key: values[label] for key, values in columns.items() if not isnan(values[label])
            }
            for label, name in enumerate(distinct_names(self.classes))
        }


def distinct_names(classes: Sequence[str]) -> list[str]:
    """Names that classes share, as two of ImageNet's do, get their label added."""
    uses = Counter(classes)
    return [name if uses[name] == 1 else f"{name} ({label})" for label, name in enumerate(classes)]


def findings_of(evaluator: Any) -> Findings | None:
    """None where the metrics are the user's own."""
    return next(filter(None, (getattr(m, "findings", None) for m in evaluator.metrics)), None)
