"""The half of a task that needs no torch."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .openmmlab import OpenMMLabTask


class Task:
    name: ClassVar[str]  # as checkpoints and output files spell it
    result_type: ClassVar[type]
    headlines: ClassVar[dict[str, str]]  # the main scores: upstream's key -> name in print
    decimals: ClassVar[int]  # COCO's scores are fractions; the others, percentages
    can_tile: ClassVar[bool] = True

    @property
    def openmmlab(self) -> "OpenMMLabTask":
        raise NotImplementedError
