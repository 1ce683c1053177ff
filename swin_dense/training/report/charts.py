"""The report's curves and confusion matrix. Class names are left to the HTML, which escapes."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...evaluation.scores import HEADLINES
from ...openmmlab.findings import Confusion

Series = Mapping[str, Sequence[tuple[int, float]]]

_MATRIX_CLASSES = 30  # the most that stay readable


def history_charts(history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """The loss and score curves by title, as data URLs of SVG files."""

    def validation_points(key: str) -> list[tuple[int, float]]:
        return [(e["step"], e["metrics"][key]) for e in history if key in e.get("metrics", {})]

    losses = {
        "training": [(entry["step"], entry["loss"]) for entry in history if "loss" in entry],
        "validation": validation_points("val_loss"),
    }
    scores = {name: validation_points(key) for key, name in HEADLINES.items()}
    charts = {"Loss": losses, "Validation scores": scores}
    return {title: _draw_chart(series) for title, series in charts.items() if any(series.values())}


def _draw_chart(series: Series) -> str:
    figure = Figure(figsize=(5.4, 3))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.16, top=0.96)
    axes = figure.subplots()
    for name, points in series.items():
        if points:
            marker = "o" if len(points) < 40 else None
            axes.plot(*zip(*points, strict=True), label=name, marker=marker, markersize=4)
    axes.set(xlabel="step", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def curve_points(precision: np.ndarray) -> str:
    """A precision-recall curve as the points of a filled shape in a 100 x 100 box."""
    heights = 100 - 100 * np.nan_to_num(precision).clip(0, 1)
    points = zip(np.linspace(0, 100, len(heights)), heights, strict=True)
    return " ".join(["0,100", *(f"{x:.0f},{y:.0f}" for x, y in points), "100,100"])


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    counts: np.ndarray  # true class x predicted class
    shares: np.ndarray  # each count divided by its true class's total
    left_out: int  # the number of classes that occur but are not shown

    @property
    def counts_fit(self) -> bool:
        """Whether every count fits in a cell. Counts of pixels do not, so shares are shown."""
        return bool(self.counts.max(initial=0) < 10_000)


def confusion_matrix(confusion: Confusion) -> ConfusionMatrix:
    """The part of the confusion matrix that holds the most errors."""
    labelled, predicted, right = confusion.totals()
    occurring = np.flatnonzero(labelled + predicted)
    errors = (labelled + predicted - 2 * right)[occurring]
    shown = np.sort(occurring[np.argsort(-errors, kind="stable")[:_MATRIX_CLASSES]])
    inside = np.isin(confusion.true, shown) & np.isin(confusion.predicted, shown)
    cells = (np.searchsorted(shown, axis[inside]) for axis in (confusion.true, confusion.predicted))
    counts = np.zeros((len(shown), len(shown)), np.int64)
    counts[tuple(cells)] = confusion.counts[inside]
    names = [confusion.names[label] for label in shown]
    return ConfusionMatrix(
        names, counts, counts / labelled[shown, None].clip(1), len(occurring) - len(shown)
    )
