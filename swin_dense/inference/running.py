"""From images to results: resized as a whole, or at their own resolution in tiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError
from ..images.rle import Patch
from ..results import Result
from ..tasks.detection.result import Detections
from ..tasks.detection.stitching import joined_objects
from ..tasks.segmentation.stitching import Blender
from ..tiles import Tiling, Window
from .inputs import Failure, ImageSource, OpenImage, Pixels, Still, open_image, still_of
from .label_maps import LabelMap, resized, resized_strips
from .model import ClassScores, Model, Prepared
from .stream import ahead, in_batches

OnTile = Callable[[int, int], object]


@dataclass(frozen=True)
class _Piece:
    """An image or a tile that is ready for the model."""

    prepared: Prepared | None  # None for a tile without data
    nodata: np.ndarray | None
    place: Any  # an image's `origin`, or a tile's window


def predict_whole(
    model: Model, stills: Iterable[Still | Failure], batch_size: int, confidence: bool
) -> Iterator[Result | Failure]:
    def prepare(still: Still) -> _Piece:
        image = open_image(still, model)
        pixels, nodata = image.read(slice(0, image.size[0]))
        return _Piece(model.prepare(pixels, native_size=False), nodata, image.origin)

    def finish(piece: Any, output: Any) -> Result:
        if isinstance(output, ClassScores):
            labels = LabelMap(piece.prepared.size, model.class_names, confidence)
            for window, scores in resized_strips(output, piece.prepared.size):
                labels.fill(window, scores, output.are_logits)
            labels.clear(np.s_[:, :], piece.nodata)
            output = labels.result()
        elif isinstance(output, Detections):
            output = _on_data(output, piece.nodata)
        return replace(output, **piece.place)

    pieces = ahead(partial(_or_failure, prepare), stills, batch_size + 1)
    return _outputs(model, pieces, batch_size, finish)


def predict_in_tiles(
    model: Model,
    stills: Iterable[Still | Failure],
    tiling: Tiling,
    batch_size: int,
    confidence: bool,
    on_tile: OnTile | None,
) -> Iterator[Result | Failure]:
    def opened(still: Still) -> tuple[Still, OpenImage]:
        return still, open_image(still, model)

    for item in ahead(partial(_or_failure, opened), stills, 1):
        if not isinstance(item, Failure):
            still, image = item
            try:
                item = _tiled(model, image, tiling, batch_size, confidence, on_tile)
            except DataError as error:  # in a raster's rows
                item = Failure(still.name, error)
            del image
        yield item


def predict_tiled(model: Model, image: ImageSource, tiling: Tiling, batch_size: int = 1) -> Result:
    """One image, as validation needs it."""
    return _tiled(model, open_image(still_of(image), model), tiling, batch_size, False, None)


def _tiled(
    model: Model,
    image: OpenImage,
    tiling: Tiling,
    batch_size: int,
    confidence: bool,
    on_tile: OnTile | None,
) -> Result:
    size, names = image.size, model.class_names
    rows, columns = map(tiling.spans, size)

    def prepare(tile: tuple[Window, Pixels]) -> _Piece:
        window, (pixels, nodata) = tile
        nodata = None if nodata is None else nodata[:, window[1]]
        if nodata is not None and nodata.all():
            return _Piece(None, nodata, window)
        return _Piece(model.prepare(pixels[:, window[1]], native_size=True), nodata, window)

    def outputs() -> Iterator[tuple[Any, Any]]:
        strips = zip(rows, ahead(image.read, rows, 1), strict=True)
        tiles = (((ys, xs), strip) for ys, strip in strips for xs in columns)
        pieces = ahead(prepare, tiles, batch_size)
        for done, pair in enumerate(_outputs(model, pieces, batch_size, lambda *pair: pair), 1):
            yield pair if isinstance(pair, tuple) else (pair, None)
            del pair  # before the next tile's scores are made
            if on_tile is not None:
                on_tile(done, len(rows) * len(columns))

    if model.task == "detection":
        found = ((t.place, _on_data(each, t.nodata)) for t, each in outputs() if each is not None)
        return replace(joined_objects(found, tiling, size, names), **image.origin)
    blender, labels = Blender(tiling, size), LabelMap(size, names, confidence)
    for tile, scores in outputs():
        if scores is not None:
            values = resized(scores.values, tile.prepared.size, scores.align_corners)
            labels.fill(*blender.add(tile.place, values), scores.are_logits)
            del scores, values
        labels.clear(tile.place, tile.nodata)
    return replace(labels.result(), **image.origin)


def _outputs(
    model: Model, pieces: Iterable[Any], batch_size: int, finish: Callable[[_Piece, Any], Any]
) -> Iterator[Any]:
    """`finish(piece, output)` for each piece. What has nothing to run on passes through."""

    def key(piece: Any) -> Any:
        return (prepared := getattr(piece, "prepared", None)) and prepared.batch_key

    def run(batch: Sequence[Any]) -> Iterable[Any]:
        if key(batch[0]) is None:
            return batch
        return map(finish, batch, model.run([piece.prepared for piece in batch]))

    return in_batches(run, pieces, key, batch_size)


def _or_failure(work: Callable[[Still], Any], still: Still | Failure) -> Any:
    try:
        return still if isinstance(still, Failure) else work(still)
    except DataError as error:
        return Failure(still.name, error)


def _on_data(found: Detections, nodata: np.ndarray | None) -> Detections:
    """Drops the objects that lie mostly on no-data pixels, and cuts those out of the others."""
    if nodata is None or not nodata.any():
        return found
    kept, masks = np.zeros(len(found), bool), []
    for index, box in enumerate(found.boxes.clip(0)):
        x0, y0, x1, y1 = np.append(np.floor(box[:2]), np.ceil(box[2:])).astype(int)
        missing = nodata[y0:y1, x0:x1]
        if found.masks is not None:
            patch = Patch.from_rle(found.masks[index])
            x0, y0, x1, y1 = patch.box
            under = nodata[y0:y1, x0:x1]
            masks.append(Patch(x0, y0, patch.pixels & ~under).to_rle(found.height, found.width))
            missing = under[patch.pixels] if patch.pixels.size else missing
        kept[index] = 2 * np.count_nonzero(missing) <= missing.size
    return replace(found, masks=None if found.masks is None else masks)[kept]
