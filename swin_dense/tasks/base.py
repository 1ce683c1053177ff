"""The half of a task that needs no torch, and what passes between it and a model."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..errors import ConfigError
from ..images.rasters import Raster
from ..messages import option
from ..outputs import OwnFiles
from ..results import Result
from ..tiles import Tiling, Window

if TYPE_CHECKING:
    from .label_formats import LabelWriter
    from .openmmlab import OpenMMLabTask
    from .review import Reviewer

Output = Any  # what a task's models give for one image or tile; only that task looks inside
Feature = tuple[Any, int, float]  # a shapely outline in pixels, a label and a score
Threshold = float | Mapping[str, float]  # for all classes, or for each by name


@dataclass(frozen=True)
class Prepared:
    """An image or a tile, resized for the network."""

    data: Any  # whatever the model's `run` takes
    batch_key: Hashable  # the size of `data`: padding to a common size would change Swin's output
    size: tuple[int, int]  # height and width before resizing


@dataclass(frozen=True)
class Tile:
    """A tile that the model has run on."""

    window: Window
    nodata: np.ndarray | None
    output: Output | None  # None if the tile holds no data


@dataclass(frozen=True)
class Request:
    """What a user wants a result to hold. None keeps all that the model gives."""

    class_names: tuple[str, ...]
    classes: Sequence[str] | None = None
    score_thr: Threshold | None = None
    max_dets: int | None = None
    confidence: bool = False


class Task:
    name: ClassVar[str]  # as checkpoints and output files spell it
    result_type: ClassVar[type[Result]]
    headlines: ClassVar[dict[str, str]]  # the main scores: upstream's key -> name in print
    decimals: ClassVar[int]  # COCO's scores are fractions; the others, percentages
    can_tile: ClassVar[bool] = True
    refused: ClassVar[Mapping[str, str]] = {}  # the options that do not apply, and why
    can_save_labels: ClassVar[bool] = True  # as a dataset, or for a map
    finds_objects: ClassVar[bool] = False  # whether `score_thr`, `max_dets` and `nms_iou` apply
    # An ONNX file's outputs that `decode` does not read, and the inner tensors that it reads.
    onnx_substitutes: ClassVar[Mapping[str, str]] = {}
    label_files: ClassVar[tuple[str, ...]] = ()  # what `save_labels` may write for the image `{}`

    @property
    def openmmlab(self) -> "OpenMMLabTask":
        """The task with its other half, whose import needs torch."""
        raise NotImplementedError

    def require_applicable(self, options: Mapping[str, Any]) -> None:
        for name, reason in self.refused.items():
            if options.get(name):
                raise ConfigError(f"{option(name)} is not for a {self.name} model: {reason}.")

    def decode(
        self, outputs: dict[str, np.ndarray], batch: Sequence[Prepared], metadata: Mapping[str, Any]
    ) -> list[Output]:
        """Split an ONNX file's outputs by image, in the form that a checkpoint's model gives."""
        raise NotImplementedError

    def finish(
        self, output: Output, size: tuple[int, int], nodata: np.ndarray | None, request: Request
    ) -> Result:
        """Make the result of an image of this size, which the model has seen whole."""
        raise NotImplementedError

    def stitch(
        self, tiles: Iterable[Tile], tiling: Tiling, size: tuple[int, int], request: Request
    ) -> Result:
        """Make the result of an image of this size from its tiles, which come row by row."""
        raise NotImplementedError

    def save_labels(
        self, result: Any, name: str, own: OwnFiles, raster: Raster | None
    ) -> dict[str, str]:
        """Write what `to_dict` leaves out, and return the keys that name those files."""
        return {}

    def label_images(self, result: Any) -> dict[str, Any]:
        """Return the PIL images that `save_labels` would write, under the same keys."""
        return {}

    def preview_layers(self, result: Any) -> dict[str, Any]:
        """Return what the server's page draws beyond `to_dict`: plain data or grey PIL images."""
        return {}

    def reviewer(self, names: Sequence[str]) -> "Reviewer":
        """Return what finds this task's wrong labels."""
        raise NotImplementedError

    def dataset_writer(self, kind: str, own: OwnFiles, names: Sequence[str]) -> "LabelWriter":
        """Return the writer for `--save-labels KIND`."""
        raise NotImplementedError

    def map_features(self, result: Any) -> Iterator[Feature]:
        """Yield the polygons for `--save-labels geojson`."""
        raise NotImplementedError
