"""Polygons in a raster's pixels as GeoJSON, by RFC 7946. It needs rasterio."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from math import ceil, floor
from typing import IO

import numpy as np
import shapely
from rasterio import warp
from shapely.affinity import translate
from shapely.ops import orient

from ..errors import DataError
from ..images.outlines import Shape
from ..images.rasters import Raster
from ..results import to_json
from ..tasks.base import Feature

_LONGEST_EDGE = 256  # pixels; a straight edge on the raster is a curve in degrees
_DECIMALS = 9  # a tenth of a millimetre
_WORLD = shapely.box(-180, -90, 180, 90)


def require_longitudes(raster: Raster | None, name: str) -> None:
    place = raster.georeference if raster else {}
    if not raster or "transform" not in place or not place.get("crs"):
        raise DataError(
            f"{name} is not a GeoTIFF with a CRS and a transform, so it has no longitudes and "
            "latitudes for GeoJSON. Give it both (gdalwarp does), or save another kind of labels."
        )
    _to_degrees(raster, np.array([raster.size[::-1]]) / 2)


def write_geojson(
    file: IO[bytes], features: Iterator[Feature], class_names: Sequence[str], raster: Raster
) -> int:
    """Write them in WGS 84, outer rings anticlockwise, cut at the antimeridian, and count them."""
    file.write(b'{"type": "FeatureCollection", "features": [')
    count = 0
    while chunk := list(islice(features, 256)):
        shapes = _place_on_earth([feature[0] for feature in chunk], raster)
        for shape, (_, label, score) in zip(shapes, chunk, strict=True):
            facts = {"class": class_names[label], "label": label, "score": round(score, 4)}
            file.write(b",\n" if count else b"\n")
            file.write(b'{"type": "Feature", "properties": %b, ' % to_json(facts))
            file.write(b'"geometry": %b}' % shapely.to_geojson(orient(shape)).encode())
            count += 1
    file.write(b"\n]}\n")
    return count


def _to_degrees(raster: Raster, points: np.ndarray) -> np.ndarray:
    """Convert N x 2 pixel positions to longitudes and latitudes."""
    matrix = np.reshape(raster.georeference["transform"][:6], (2, 3))
    xs, ys = (points @ matrix[:, :2].T + matrix[:, 2]).T
    try:
        degrees = np.transpose(warp.transform(raster.georeference["crs"], "EPSG:4326", xs, ys))
    except Exception:  # GDAL's errors have no public base class
        degrees = np.full((1, 2), np.nan)
    if not np.isfinite(degrees).all() or (abs(degrees[:, 1]) > 90 + 1e-6).any():
        raise DataError(
            f"{raster.path} has no longitudes and latitudes for GeoJSON: its CRS cannot be "
            "converted to WGS 84, or it reaches beyond the Earth. Correct its CRS, warp it to "
            "another (gdalwarp does), or save another kind of labels."
        )
    return degrees.round(_DECIMALS)


def _place_on_earth(outlines: list[Shape], raster: Raster) -> Iterator[Shape]:
    to_degrees = partial(_to_degrees, raster)
    shapes = shapely.transform(shapely.segmentize(outlines, _LONGEST_EDGE), to_degrees)
    for outline, shape in zip(outlines, shapes, strict=True):
        west, _, east, _ = shape.bounds
        if east - west > 1 or west < -180 or east > 180:
            # Edges curve most near a pole. With a point on each pixel they follow the curve, and a
            # step of over 180 degrees can only be a wrap.
            parts = shapely.get_parts(shapely.transform(shapely.segmentize(outline, 1), to_degrees))
            shape = _union([_cut_at_antimeridian(part) for part in parts])
        yield shape


def _cut_at_antimeridian(polygon: Shape) -> Shape:
    holes = _union([_enclosed_by(ring) for ring in polygon.interiors])
    return _enclosed_by(polygon.exterior).difference(holes, grid_size=10**-_DECIMALS)


def _enclosed_by(ring: Shape) -> Shape:
    """Return the area within a ring whose longitudes may jump, as parts between -180 and 180."""
    points = shapely.get_coordinates(ring)[:-1]
    points = np.roll(points, -abs(points[:, 1]).argmax(), axis=0)  # from the nearest to a pole
    points = np.vstack([points, points[:1]])
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    (first, latitude), (last, _) = points[0], points[-1]
    if abs(last - first) > 180:  # it goes round that pole
        pole = np.copysign(90, latitude)
        points = np.vstack([points, [(last, pole), (first, pole)]])
    area = shapely.make_valid(shapely.Polygon(points))
    west, _, east, _ = area.bounds
    turns = range(floor((west + 180) / 360), ceil((east + 180) / 360))
    return _union([translate(area, -360 * turn).intersection(_WORLD) for turn in turns])


def _union(shapes: list[Shape]) -> Shape:
    """Cutting leaves lines and points too, which are dropped."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return shapely.union_all(parts[shapely.area(parts) > 0], grid_size=10**-_DECIMALS)
