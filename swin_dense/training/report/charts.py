"""The report's curves and confusion matrix. No user's text goes into an SVG: it stays text."""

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


def history_charts(history: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
    def scored(key: str) -> list[tuple[int, float]]:
        return [(e["step"], e["metrics"][key]) for e in history if key in e.get("metrics", {})]

    losses = {
        "training": [(entry["step"], entry["loss"]) for entry in history if "loss" in entry],
        "validation": scored("val_loss"),
    }
    scores = {name: scored(key) for key, name in HEADLINES.items()}
    charts = {"Loss": losses, "Validation scores": scores}
    return {title: _chart(series) for title, series in charts.items() if any(series.values())}


def _chart(series: Series) -> bytes:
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
    return svg.getvalue()


def curve_points(precision: np.ndarray) -> str:
    """A precision-recall curve as the points of a filled shape in a 100 x 100 box."""
    heights = 100 - 100 * np.nan_to_num(precision).clip(0, 1)
    points = zip(np.linspace(0, 100, len(heights)), heights, strict=True)
    return " ".join(["0,100", *(f"{x:.0f},{y:.0f}" for x, y in points), "100,100"])


@dataclass(frozen=True)
class Matrix:
    names: list[str]
    counts: np.ndarray  # true class x predicted class
    shares: np.ndarray  # of each true class
    left_out: int  # classes

    @property
    def counts_fit(self) -> bool:
        """In a cell, as counts of objects or images do and counts of pixels do not."""
        return bool(self.counts.max(initial=0) < 10_000)


def matrix_of(confusion: Confusion) -> Matrix:
    """The part of the confusion matrix that holds the most errors."""
    labelled, given, right = confusion.totals()
    occurring = np.flatnonzero(labelled + given)
    errors = (labelled + given - 2 * right)[occurring]
    shown = np.sort(occurring[np.argsort(-errors, kind="stable")[:_MATRIX_CLASSES]])
    inside = np.isin(confusion.true, shown) & np.isin(confusion.predicted, shown)
    cells = (np.searchsorted(shown, axis[inside]) for axis in (confusion.true, confusion.predicted))
    counts = np.zeros((len(shown), len(shown)), np.int64)
    counts[tuple(cells)] = confusion.counts[inside]
    names = [confusion.names[label] for label in shown]
    return Matrix(
        names, counts, counts / labelled[shown, None].clip(1), len(occurring) - len(shown)
    )
