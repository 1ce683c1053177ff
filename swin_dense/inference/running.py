"""From images to results: resized as a whole, or at their own resolution in tiles."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..errors import DataError
from ..results import Result
from ..tasks import TASKS
from ..tasks.base import Output, Prepared, Request, Tile
from ..tiles import Tiling, Window
from .inputs import Failure, Input, OpenImage, Pixels, open_image
from .stream import ahead, in_batches

OnTile = Callable[[int, int], object]


class Model(Protocol):
    """What `Predictor` needs of a model, be it a checkpoint in PyTorch or an exported file."""

    path: Path
    task: str
    class_names: tuple[str, ...]
    channels: int
    pixel_type: str | None  # that of the training images, if it is known
    tile: int | None  # the size of the tiles that it was trained on
    score_thr: float  # the model's own, with which it is validated
    max_dets: int | None  # the most objects that it finds in an image or a tile, if it is known
    validation: Mapping[str, Any]  # the best `score_thr`, and the same by name in `per_class`

    @property
    def description(self) -> str:
        """The device and the precision."""

    def prepare(self, pixels: np.ndarray, *, native_size: bool) -> Prepared:
        """Resize H x W x `channels` pixels in RGB order as in testing, unless `native_size`.

        Several threads call it at once, also while `run` is at work.
        """

    def run(self, batch: Sequence[Prepared], score_thr: float) -> list[Output]:
        """Return the task's output for each input, all of which have one `batch_key`.

        It may leave out the objects that score `score_thr` or less.
        """

    def pooled_features(self, pixels: np.ndarray) -> np.ndarray:
        """Return the mean of the backbone's last level."""


@dataclass(frozen=True)
class _Piece:
    """An image or a tile that is ready for the model."""

    prepared: Prepared | None  # None for a tile without data
    nodata: np.ndarray | None
    place: Any  # an image's `origin`, or a tile's window


@dataclass(frozen=True)
class Run:
    """One call of a predictor. An input that cannot be used comes out as a `Failure`."""

    model: Model
    request: Request
    batch_size: int = 1
    on_tile: OnTile | None = None
    on_limit: Callable[[], object] = lambda: None  # when the model may have left objects out

    def whole(self, inputs: Iterable[Input | Failure]) -> Iterator[Result | Failure]:
        task = TASKS[self.model.task]

        def prepare(item: Input) -> _Piece:
            image = open_image(item, self.model)
            pixels, nodata = image.read(slice(0, image.size[0]))
            return _Piece(self.model.prepare(pixels, native_size=False), nodata, image.origin)

        def finish(piece: Any, output: Output) -> Result:
            result = task.finish(output, piece.prepared.size, piece.nodata, self.request)
            return replace(result, **piece.place)

        pieces = ahead(partial(_or_failure, prepare), inputs, self.batch_size + 1)
        return self._run_on(pieces, self._lowest_score(), finish)

    def in_tiles(
        self, inputs: Iterable[Input | Failure], tiling: Tiling
    ) -> Iterator[Result | Failure]:
        def stitch(image: OpenImage, _: Input) -> Result:
            tiles = self._tiles(image, tiling)
            result = TASKS[self.model.task].stitch(tiles, tiling, image.size, self.request)
            return replace(result, **image.origin)

        def opened(item: Input) -> tuple[Input, OpenImage]:
            return item, open_image(item, self.model)

        for each in ahead(partial(_or_failure, opened), inputs, 1):
            if not isinstance(each, Failure):  # a raster's rows are read now, and may fail too
                each = _or_failure(partial(stitch, each[1]), each[0])
            yield each

    def _tiles(self, image: OpenImage, tiling: Tiling) -> Iterator[Tile]:
        rows, columns = map(tiling.spans, image.size)

        def prepare(tile: tuple[Window, Pixels]) -> _Piece:
            window, (pixels, nodata) = tile
            nodata = None if nodata is None else nodata[:, window[1]]
            if nodata is not None and nodata.all():
                return _Piece(None, nodata, window)
            prepared = self.model.prepare(pixels[:, window[1]], native_size=True)
            return _Piece(prepared, nodata, window)

        def finish(piece: _Piece, output: Output | None) -> Tile:
            return Tile(piece.place, piece.nodata, output)

        strips = zip(rows, ahead(image.read, rows, 1), strict=True)
        windows = (((ys, xs), strip) for ys, strip in strips for xs in columns)
        # The end of a sure object may score low in the next tile, and is needed to join it.
        lowest = min(self._lowest_score(), self.model.score_thr)
        done = 0  # `enumerate` would keep the last tile alive
        for tile in self._run_on(ahead(prepare, windows, self.batch_size), lowest, finish):
            yield tile if isinstance(tile, Tile) else finish(tile, None)
            del tile  # before the next tile's scores are made
            done += 1  # noqa: SIM113
            if self.on_tile is not None:
                self.on_tile(done, len(rows) * len(columns))

    def _lowest_score(self) -> float:
        """The threshold for the model, so that it computes no mask that would be dropped."""
        lowest = self.request.score_thr
        if lowest is None:
            return self.model.score_thr
        if isinstance(lowest, Mapping):
            lowest = min(map(lowest.__getitem__, self.request.classes or lowest))
        return max(lowest - 1e-6, 0)  # a model keeps what is above it, and we what reaches it

    def _reaches_limit(self, output: Any) -> bool:
        """Whether the model has returned all the objects that it can, and every one is wanted."""
        limit = self.model.max_dets
        return bool(limit and (output.scores >= self._lowest_score()).sum() >= limit)

    def _run_on(
        self, pieces: Iterable[Any], score_thr: float, finish: Callable[[_Piece, Output], Any]
    ) -> Iterator[Any]:
        """Yield `finish(piece, output)` for each. What has nothing to run on passes through."""

        def key(piece: Any) -> Any:
            return (prepared := getattr(piece, "prepared", None)) and prepared.batch_key

        def run(batch: Sequence[Any]) -> Iterable[Any]:
            if key(batch[0]) is None:
                return batch
            outputs = self.model.run([x.prepared for x in batch], score_thr)
            if any(map(self._reaches_limit, outputs)):
                self.on_limit()
            return map(finish, batch, outputs)

        return in_batches(run, pieces, key, self.batch_size)


def _or_failure(work: Callable[[Input], Any], item: Input | Failure) -> Any:
    try:
        return item if isinstance(item, Failure) else work(item)
    except DataError as error:
        return Failure(item.name, error)
