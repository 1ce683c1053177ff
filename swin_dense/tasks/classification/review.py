"""Which images are probably in the wrong class."""

from collections.abc import Sequence

from PIL import Image

from ...data.description import Sample
from ..review import NO_EVIDENCE, SWAPPED, Crop, Reviewer, Suspect
from .result import Classification


class ClassificationReviewer(Reviewer):
    unit = "images"

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._disputes: list[Suspect] = []

    def process(self, sample: Sample, result: Classification) -> None:
        self.labels += 1
        if sample.label is None or sample.label == result.name:
            return
        suspect = Suspect(
            # An image that belongs to no class gets a low score for each of them.
            kind=SWAPPED if result.score > 0.5 else NO_EVIDENCE,
            doubt=(1 + result.score - float(result.scores[self.index[sample.label]])) / 2,
            label=sample.label,
            predicted=result.name,
            score=result.score,
            box=(0, 0, result.width, result.height),
            sample=sample,
        )
        self._disputes.append(suspect)

    def _suspects(self) -> list[Suspect]:
        return self._disputes

    def draw(self, suspect: Suspect, photo: Image.Image) -> list[Image.Image]:
        return [Image.fromarray(Crop(photo, suspect.box).pixels)]
