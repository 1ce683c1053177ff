"""Results in their place on the map: label maps as GeoTIFF, objects and regions as GeoJSON."""

import errno
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import IO, Any

import numpy as np
import rasterio
import shapely
from rasterio import features, warp
from shapely.ops import orient

from ..errors import DataError
from ..images.colours import palette
from ..images.outlines import Shape, exact_outline
from ..images.rasters import Raster
from ..images.rle import Patch
from ..results import to_json
from ..tasks.detection.result import Detections
from ..tasks.segmentation.result import Segmentation

BLOCK = 2048  # rows, or rows and columns, that are worked on at a time
_LONGEST_EDGE = 256  # pixels; a straight edge on the raster is a curve in degrees
_WGS84 = "EPSG:4326"
_DECIMALS = 9  # a tenth of a millimetre

Feature = tuple[Shape, int, float]  # the outline in pixels, the label and the score


def write_geotiff(path: Path, regions: Segmentation, georeference: dict[str, Any]) -> None:
    labels, height, width = regions.label_map, regions.height, regions.width
    layout = dict(tiled=True, compress="deflate", bigtiff="if_safer", **georeference)
    profile = dict(height=height, width=width, count=1, dtype=labels.dtype, **layout)
    with (
        rasterio.Env(GDAL_CACHEMAX=1 << 26),  # or 5% of all memory waits to be written
        rasterio.open(path.absolute(), "w", "GTiff", nodata=regions.nodata, **profile) as file,
    ):
        file.write_colormap(1, dict(enumerate(map(tuple, palette().tolist()))))
        file.update_tags(classes=json.dumps(regions.class_names))
        for top in range(0, height, BLOCK):
            window = ((top, min(top + BLOCK, height)), (0, width))
            file.write(labels[top : top + BLOCK], 1, window=window)
    with rasterio.open(path.absolute()) as file:  # GDAL only logs a failure to write on closing
        if not np.array_equal(file.read(1, window=window), labels[top:]):
            raise OSError(errno.EIO, "the end of the file is missing")


def require_longitudes(raster: Raster | None, name: str) -> None:
    place = raster.georeference if raster else {}
    crs = place.get("crs")
    if "transform" not in place or not crs or not (crs.is_geographic or crs.is_projected):
        raise DataError(
            f"{name} is not a GeoTIFF with a CRS and a transform, so it has no longitudes and "
            "latitudes for GeoJSON. Give it both (gdalwarp does), or save another kind of labels."
        )


def write_geojson(file: IO[bytes], result: Detections | Segmentation, raster: Raster) -> int:
    """By RFC 7946: in WGS 84, outer rings anticlockwise, cut at the antimeridian. Counts them."""
    found = _objects(result) if isinstance(result, Detections) else _regions(result)
    file.write(b'{"type": "FeatureCollection", "features": [')
    count = 0
    while chunk := list(islice(found, 256)):
        shapes = _in_degrees([feature[0] for feature in chunk], **raster.georeference)
        for shape, (_, label, score) in zip(shapes, chunk, strict=True):
            facts = {"class": result.class_names[label], "label": label, "score": round(score, 4)}
            file.write(b",\n" if count else b"\n")
            file.write(b'{"type": "Feature", "properties": %b, ' % to_json(facts))
            file.write(b'"geometry": %b}' % shapely.to_geojson(orient(shape)).encode())
            count += 1
    file.write(b"\n]}\n")
    return count


def _in_degrees(outlines: list[Shape], crs: Any, transform: Any) -> Iterator[Shape]:
    def degrees(points: np.ndarray) -> np.ndarray:
        return np.transpose(warp.transform(crs, _WGS84, *points.T)).round(_DECIMALS)

    matrix = np.reshape(transform[:6], (2, 3))
    outlines = shapely.segmentize(outlines, _LONGEST_EDGE)
    placed = shapely.transform(outlines, lambda points: points @ matrix[:, :2].T + matrix[:, 2])
    for before, shape in zip(placed, shapely.transform(placed, degrees), strict=True):
        west, _, east, _ = shape.bounds
        if east - west > 180:  # GDAL cuts it, at many times the cost
            shape = shapely.geometry.shape(warp.transform_geom(crs, _WGS84, before))
        yield shape


def _objects(found: Detections) -> Iterator[Feature]:
    for index, box in enumerate(found.boxes):
        outline = shapely.box(*box)
        if found.masks and (patch := Patch.from_rle(found.masks[index])).pixels.size:
            outline = exact_outline(patch)
        if outline.area > 0:
            yield outline, int(found.labels[index]), float(found.scores[index])


def _regions(regions: Segmentation) -> Iterator[Feature]:
    """Each connected region but the background, scored by its mean confidence.

    They are traced block by block. Those that reach a seam wait to be joined.
    """
    on_seams: dict[int, list[tuple[Shape, float]]] = defaultdict(list)
    for top, left in product(range(0, regions.height, BLOCK), range(0, regions.width, BLOCK)):
        seams = np.array([left or -1, top or -1, left + BLOCK, top + BLOCK])
        for outline, label, score in _block_regions(regions, top, left):
            if (outline.bounds == seams).any():
                on_seams[label].append((outline, score))
            else:
                yield outline, label, score
    for label, waiting in on_seams.items():
        pieces, scores = map(np.array, zip(*waiting, strict=True))
        wholes = shapely.get_parts(shapely.union_all(pieces))
        whole, piece = shapely.STRtree(shapely.point_on_surface(pieces)).query(wholes, "contains")
        areas = shapely.area(pieces)[piece]
        means = np.bincount(whole, scores[piece] * areas) / np.bincount(whole, areas)
        yield from ((each, label, mean) for each, mean in zip(wholes, means.tolist(), strict=True))


def _block_regions(regions: Segmentation, top: int, left: int) -> Iterator[Feature]:
    assert regions.confidence is not None
    window = np.s_[top : top + BLOCK, left : left + BLOCK]
    labels, corner = np.array(regions.label_map[window]), rasterio.Affine.translation(left, top)
    kept = [n for n, name in enumerate(regions.class_names) if name != "background"]
    traced: list[Any] = list(features.shapes(labels, np.isin(labels, kept), transform=corner))
    if not traced:
        return
    numbered = ((geometry, number) for number, (geometry, _) in enumerate(traced, 1))
    numbers = features.rasterize(numbered, labels.shape, transform=corner, dtype="int32").ravel()
    totals = np.bincount(numbers, regions.confidence[window].ravel())
    for (geometry, label), total in zip(traced, totals[1:].tolist(), strict=True):
        outline = shapely.make_valid(shapely.geometry.shape(geometry))
        yield outline, int(label), total / outline.area / 255
