"""`check --model`: the labels that a model disagrees with, as a table and a page of crops."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from pathlib import Path
from typing import Any

from ..console import user_facing
from ..data.checking import CheckResult
from ..data.checking import check as check_dataset
from ..data.description import Dataset, PathLike
from ..data.inspection import inspect_datasets
from ..data.previews import require_own_folder
from ..errors import ConfigError, DataError
from ..images import read_image
from ..images.colours import to_picture
from ..inference.predictor import Predictor
from ..messages import option
from ..options import DEVICE, PATH, SOURCE
from ..outputs import OwnFiles, claim_output
from ..progress import tracked
from ..tasks import TASKS
from ..tasks.review import KINDS, Reviewer, Suspect
from .loop import evaluate
from .pages import data_url, write_page, write_table

_DEFAULT_FOLDER = "label_review"
_TABLE, _PAGE = "review.csv", "review.html"
_COLUMNS = ["rank", "doubt", "kind", "image", "split", "label", "predicted", "score"]
_COLUMNS += ["x0", "y0", "x1", "y1", "label file"]
_MOST_CARDS = 200  # on the page, which is then about 8 MB


@dataclass(frozen=True)
class LabelReview:
    """What a model says about a dataset's labels."""

    suspects: list[Suspect] = field(repr=False)  # the most doubtful first
    labels: int  # how many were reviewed
    unit: str  # "objects", "regions" or "images"
    table: Path
    page: Path

    def to_dict(self) -> dict[str, Any]:
        """What `swin-dense check --json` prints of it. The table has the suspects."""
        counts = dict(labels=self.labels, suspects=len(self.suspects))
        return counts | dict(table=str(self.table), page=str(self.page))

    def __str__(self) -> str:
        top = self.suspects[: _shown_count(self.labels)]
        kinds = Counter(suspect.kind for suspect in top).most_common()
        listed = ", ".join(f"{kind} ({number})" for kind, number in kinds)
        verdict = (
            f"The {len(top)} most doubtful: {listed}." if top else "The model agrees with all."
        )
        return (
            f"Reviewed {self.labels:,} labelled {self.unit}. {verdict}\n"
            f"Crops:   {self.page}\nRanking: {self.table}"
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class ReviewedCheck(CheckResult):
    """What `check` found, with a model's review of the labels."""

    review: LabelReview

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"review": self.review.to_dict()}

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.review}"


def check(
    data: Sequence[PathLike] | PathLike | None = None,
    *,
    task: str | None = None,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    unlabelled: str | None = None,
    show_dir: PathLike | None = None,
    show_limit: int = 200,
    model: PathLike | None = None,
    out: PathLike | None = None,
    device: str | None = None,
) -> CheckResult:
    """Read a dataset as training would, and report what it holds and what is wrong with it.

    Several datasets are merged. `images` and `labels` say which files are which, where the folder
    leaves that open, and `unlabelled` whether images without labels are "background" or to "skip".
    With `show_dir`, up to `show_limit` images of each split are drawn there with their labels.

    With `model`, which is anything that `Predictor` opens, the result's `review` ranks the labels
    that are probably wrong. Its table and its page go to `out`, and the model runs on `device`.

    Example:
        >>> check("photos", model="work_dirs/mask_rcnn_swin_t_coco").review.suspects[0]
    """
    for name, value, kind in (
        ("model", model, SOURCE),
        ("out", out, PATH),
        ("device", device, DEVICE),
    ):
        if value is not None and not kind.accepts(value):
            raise ConfigError(f"{option(name)} takes {kind.wanted}, not {value!r}.")
        if value is not None and model is None:
            raise ConfigError(
                f"{option(name)} is for reviewing labels, and needs {option('model')}."
            )
    reading: dict[str, Any] = dict(images=images, labels=labels, unlabelled=unlabelled)
    with user_facing():
        predictor = None if model is None else Predictor(model, device=device)
        if predictor and task not in (None, predictor.task):
            raise ConfigError(f"{model} is a {predictor.task} model. Leave {option('task')} out.")
        if predictor:
            task = predictor.task
            TASKS[task].require_applicable({"model": model})
        found = check_dataset(data, task=task, show_dir=show_dir, show_limit=show_limit, **reading)
        if predictor is None or found.format is None:
            return found
        own = OwnFiles(Path(out or _DEFAULT_FOLDER).expanduser(), "check-model")
        with tempfile.TemporaryDirectory() as scratch:
            # Naming the splits lets a dataset be reviewed that has no train split.
            reading.update(task=task, classes=predictor.class_names, splits=[*found.splits] or None)
            dataset = read_labelled(data, Path(scratch), **reading)
            return ReviewedCheck(**vars(found), review=_review(dataset, predictor, str(model), own))


def read_labelled(data: Any, scratch: Path, **keywords: Any) -> Dataset:
    """A dataset's labelled images, cleaned as for training by `inspect_datasets`."""
    found = inspect_datasets(data, scratch, stuff_classes=None, everything=True, **keywords)
    found.require_usable()
    samples = [sample for sample in found.dataset.samples if sample.labelled]
    if not samples:
        raise DataError(f"{found.dataset.root} has no labels to review. `predict` needs none.")
    return replace(found.dataset, samples=samples)


def _review(dataset: Dataset, predictor: Predictor, model: str, own: OwnFiles) -> LabelReview:
    for top in dataset.location.tops:
        require_own_folder(own.folder, top)
    own.require_free([_TABLE, _PAGE])
    claim_output(own.folder)  # before the long part, which an unwritable folder would waste
    reviewer = TASKS[predictor.task].reviewer(predictor.class_names)
    samples = tracked(dataset.samples, "Reviewing labels", len(dataset.samples))
    suspects = evaluate(
        predictor, samples, lambda s: s.image, reviewer, **reviewer.predict_keywords
    )
    shown = suspects[: _shown_count(reviewer.labels)]
    crops = dict(_draw_crops(shown, reviewer))
    paths = own.folder / _TABLE, own.folder / _PAGE
    review = LabelReview(suspects, reviewer.labels, reviewer.unit, *paths)
    write_table(own, _TABLE, _COLUMNS, map(_row, count(1), suspects))
    write_page(
        own,
        _PAGE,
        "evaluation/review.html.jinja",
        review=review,
        data=dataset.root,
        model=model,
        kinds=KINDS,
        cards=[(suspect, crops[rank]) for rank, suspect in enumerate(shown)],
        name_of=lambda image: (
            image.relative_to(dataset.root) if image.is_relative_to(dataset.root) else image
        ),
    )
    return review


def _shown_count(labels: int) -> int:
    """A tenth of the labels, but enough to look at in a small dataset."""
    return min(max(labels // 10, 20), _MOST_CARDS)


def _draw_crops(suspects: list[Suspect], reviewer: Reviewer) -> Iterator[tuple[int, list[str]]]:
    """Yields each suspect's index with its pictures. Each image is read once."""
    by_image = sorted(enumerate(suspects), key=lambda pair: pair[1].image)
    for image, own in groupby(by_image, key=lambda pair: pair[1].image):
        photo = to_picture(read_image(image))
        for rank, suspect in own:
            pictures = reviewer.draw(suspect, photo)
            yield rank, [data_url(each, "JPEG", quality=85, subsampling=0) for each in pictures]


def _row(rank: int, suspect: Suspect) -> list[Any]:
    score = None if suspect.score is None else round(suspect.score, 3)
    label_file = suspect.sample.mask.path if suspect.sample.mask else suspect.sample.label_file
    return [
        *(rank, round(suspect.doubt, 4), suspect.kind, str(suspect.image), suspect.split),
        *(suspect.label, suspect.predicted, score, *(round(x, 1) for x in suspect.box)),
        label_file and str(label_file),
    ]
