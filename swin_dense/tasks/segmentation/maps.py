"""A label map in its place on the map: as a GeoTIFF, and as polygons. It needs rasterio."""

import errno
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from rasterio import features

from ...images.colours import palette
from ...images.outlines import Shape
from ..base import Feature
from .result import Segmentation

BLOCK = 2048  # rows, or rows and columns, that are worked on at a time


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


def trace_regions(regions: Segmentation) -> Iterator[Feature]:
    """Yield each connected region but the background, scored by its mean confidence.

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
