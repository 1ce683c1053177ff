"""The one loop from labelled samples to typed results and their scores. It needs no torch.

Tiled validation, int8 export and label review use it, so they all score what `predict` gives.
Plain validation stays in mmengine's loop, where a user's own metric expects to be.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee
from typing import Any, Protocol, TypeVar

from ..inference.inputs import ImageSource
from ..inference.predictor import Predictor

Sample = TypeVar("Sample")


class Evaluator(Protocol):
    def process(self, sample: Any, result: Any) -> None:
        """Take one sample and the result of its image."""

    def evaluate(self) -> Any:
        """Return the verdict on all samples."""


def predictions(
    predictor: Predictor,
    samples: Iterable[Sample],
    image_of: Callable[[Sample], ImageSource],
    **keywords: Any,
) -> Iterator[tuple[Sample, Any]]:
    """Yield each sample with its result. The keywords are those of `Predictor.predict`."""
    samples, ahead = tee(samples)  # the predictor reads some images ahead
    return zip(samples, predictor.predict(map(image_of, ahead), **keywords), strict=True)


def evaluate(
    predictor: Predictor,
    samples: Iterable[Sample],
    image_of: Callable[[Sample], ImageSource],
    evaluator: Evaluator,
    **keywords: Any,
) -> Any:
    for sample, result in predictions(predictor, samples, image_of, **keywords):
        evaluator.process(sample, result)
    return evaluator.evaluate()
