"""Fills the template from a runner that has just evaluated."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from mmengine.runner import Runner

from ...evaluation.scores import headline_scores
from ...openmmlab.findings import Findings, findings_of
from ...outputs import OwnFiles
from ..history import read_history
from ..pictures import EvaluatedImages
from .charts import curve_points, history_charts, matrix_of
from .tables import CLASS_TABLE, IMAGE_TABLE, write_tables

PAGE = "report.html"
REPORT_FILES = (PAGE, CLASS_TABLE, IMAGE_TABLE)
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
) -> Report:
    """`loop` is the validation or test loop that gave `scores`."""
    findings = findings_of(loop.evaluator) or Findings(classes=(), class_scores={}, images=[])
    write_tables(findings, out)
    dataset = loop.dataloader.dataset
    images = EvaluatedImages(dataset, runner.cfg, findings.thresholds.get("score_thr"))
    charts = history_charts(read_history(checkpoint.parent if checkpoint else out.folder))
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        name=Path(runner.cfg.filename).stem,
        checkpoint=checkpoint,
        split=split,
        image_count=len(dataset),
        headlines=headline_scores(scores),
        scores=scores,
        charts={title: _data_uri("image/svg+xml", svg) for title, svg in charts.items()},
        findings=findings,
        curve_points=curve_points,
        confusion=findings.confusion and matrix_of(findings.confusion),
        worst=_worst_pictures(findings, images),
    )
    with out.writing(PAGE) as path:
        path.write_text(page, encoding="utf-8", errors="replace")
    return Report(out.folder / PAGE, findings.per_class(), findings.thresholds)


def _worst_pictures(findings: Findings, images: EvaluatedImages) -> list[tuple[str, str, str]]:
    pictures = []
    for row in findings.images:
        if row.prediction is not None and row.path in images.index:
            jpeg = io.BytesIO()
            images.draw(row.path, row.prediction, _PICTURE_SIDE).save(jpeg, "JPEG", quality=85)
            pictures.append((row.path, row.fault, _data_uri("image/jpeg", jpeg.getvalue())))
    return pictures


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
