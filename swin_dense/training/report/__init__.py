"""`report.html` and its two tables: how a model scored, and where it fails."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.runner import Runner

from ...evaluation.pages import data_url, write_page, write_table
from ...evaluation.scores import headline_scores
from ...openmmlab.findings import Findings, findings_of
from ...outputs import OwnFiles
from ..history import read_history
from ..pictures import EvaluatedImages
from .charts import confusion_matrix, curve_points, history_charts

REPORT_FILES = _PAGE, _CLASS_TABLE, _IMAGE_TABLE = "report.html", "per_class.csv", "per_image.csv"
_PICTURE_SIDE = 560


@dataclass(frozen=True)
class Report:
    page: Path
    per_class: dict[str, dict[str, float]]
    thresholds: dict[str, Any]  # as in `Findings`


def write_report(
    runner: Runner,
    loop: Any,
    scores: Mapping[str, float],
    checkpoint: Path | None,
    *,
    out: OwnFiles,
    split: str,
    plan: object = None,
) -> Report:
    """`loop` is the validation or test loop that gave `scores`. `plan` is shown as it prints."""
    findings = findings_of(loop.evaluator) or Findings(classes=(), class_scores={}, images=[])
    _write_tables(findings, out)
    dataset = loop.dataloader.dataset
    images = EvaluatedImages(dataset, runner.cfg, findings.thresholds.get("score_thr"))
    write_page(
        out,
        _PAGE,
        "training/report/report.html.jinja",
        name=Path(runner.cfg.filename).stem,
        checkpoint=checkpoint,
        split=split,
        image_count=len(dataset),
        headlines=headline_scores(scores),
        scores=scores,
        plan=plan,
        charts=history_charts(read_history(checkpoint.parent if checkpoint else out.folder)),
        findings=findings,
        curve_points=curve_points,
        confusion=findings.confusion and confusion_matrix(findings.confusion),
        worst=list(_worst_pictures(findings, images)),
    )
    return Report(out.folder / _PAGE, findings.per_class(), findings.thresholds)


def _write_tables(findings: Findings, out: OwnFiles) -> None:
    """One row for each class, and one for each image, worst first."""
    columns = [values.tolist() for values in findings.class_scores.values()]
    classes = [
        (findings.classes[label], *(values[label] for values in columns))
        for label in findings.ranked_classes()
    ]
    write_table(out, _CLASS_TABLE, ("class", *findings.class_scores), classes)
    header = findings.images[0].values if findings.images else ()
    images = ((row.path, *row.values.values()) for row in findings.images)
    write_table(out, _IMAGE_TABLE, ("image", *header), images)


def _worst_pictures(findings: Findings, images: EvaluatedImages) -> Iterator[tuple[str, str, str]]:
    """Yields each of the worst images' path, its fault in words, and its picture as a data URL."""
    for row in findings.images:
        if row.prediction is not None and row.path in images.index:
            picture = images.draw(row.path, row.prediction, _PICTURE_SIDE)
            yield row.path, row.fault, data_url(picture, "JPEG", quality=85)
