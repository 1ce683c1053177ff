"""GeoTIFFs, and other TIFFs too large to decode at once, read by rows through rasterio."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, InstallationError
from ..installation import require_packages
from ..messages import option
from . import MAX_PIXELS, match_channels
from .nodata import fill_hidden, is_transparency, split_nodata
from .reading import is_tiff, naming_faults

MAX_RASTER_PIXELS = 4_000_000_000  # COCO's run lengths have 32 bits

_TRANSFORM_TAGS = {33922, 34264}  # GeoTIFF's tie points and matrix
_OVERVIEW_ROWS = 256  # are made at a time

_log = logging.getLogger("swin_dense")


@dataclass(frozen=True)
class Raster:
    path: Path
    size: tuple[int, int]
    georeference: dict[str, Any]  # rasterio's `crs` with `transform` or `gcps`; or empty

    def read(self, rows: slice, channels: int | None) -> tuple[np.ndarray, np.ndarray | None]:
        """These rows as `read_with_nodata` gives them. A mask or alpha of 0 is no-data too.

        The file is opened each time, which empties GDAL's cache and lets any thread read.
        """
        height, width = self.size
        if (rows.stop - rows.start) * width > MAX_PIXELS:
            raise DataError(
                f"{self.path} is {width}x{height}, and at most {MAX_PIXELS // 10**6} megapixels "
                f"are read at once. Predict with {option('tile', 1024)}."
            )
        with naming_faults(self.path), _opened(self.path) as file:
            window = ((rows.start, rows.stop), (0, width))
            pixels = np.moveaxis(file.read(window=window), 0, -1)
            masking = {flag.name for flag in file.mask_flag_enums[0]}
            hidden = None
            if file.colorinterp[-1].name == "alpha":
                # A model that takes this channel was trained on it as data.
                if file.count != channels and (channels or is_transparency(pixels[..., -1])):
                    pixels, hidden = pixels[..., :-1], pixels[..., -1] == 0
            elif "per_dataset" in masking:
                hidden = file.read_masks(1, window=window) == 0
            if file.colorinterp[0].name == "palette":
                colours = np.array([*file.colormap(1).values()], np.uint8)[:, :3]
                pixels, nodata = colours[pixels[..., 0]], pixels[..., 0] == file.nodata
            else:
                pixels, nodata = split_nodata(pixels, file.nodata)
        if hidden is not None and hidden.any():
            nodata = hidden if nodata is None else nodata | hidden
            pixels = fill_hidden(pixels, nodata)
        return pixels if channels is None else match_channels(pixels, channels, self.path), nodata

    def overview(self, max_side: int) -> np.ndarray:
        """Every n-th pixel, for a picture. Those without data are black."""
        step, height = ceil(max(self.size) / max_side), self.size[0]
        tops = range(0, height, _OVERVIEW_ROWS * step)
        strips = []
        for top in tops:
            pixels, nodata = self.read(slice(top, min(top + tops.step, height)), None)
            strips.append(pixels[::step, ::step].copy())
            if nodata is not None:
                strips[-1][nodata[::step, ::step]] = 0
        return np.concatenate(strips)


def open_raster(path: Path) -> Raster | None:
    """None for an ordinary image, which `read_image` decodes."""
    with naming_faults(path):
        if not (is_tiff(path) and _needs_rasterio(path) and _has_rasterio()):
            return None
        with _opened(path) as file:
            if file.subdatasets:  # pages, which `read_image` takes for channels
                return None
            georeference = {}
            if not file.transform.is_identity:
                georeference = dict(crs=file.crs, transform=file.transform)
            elif file.gcps[0]:
                georeference = dict(crs=file.gcps[1], gcps=file.gcps[0])
            if not georeference and file.height * file.width <= MAX_PIXELS:
                return None
            if file.height * file.width > MAX_RASTER_PIXELS:
                raise DataError(
                    f"{path} is {file.width}x{file.height}, past the limit of "
                    f"{MAX_RASTER_PIXELS // 10**9} gigapixels. Cut it up, as gdal_retile does."
                )
            return Raster(path, (file.height, file.width), georeference)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import rasterio

    with rasterio.open(path.absolute(), driver="GTiff") as file:
        yield file


def _needs_rasterio(path: Path) -> bool:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.is_geotiff or _TRANSFORM_TAGS & {tag.code for tag in page.tags}:
            return True
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is")
            return True
    return path.with_suffix(".tfw").exists() or Path(f"{path}.aux.xml").exists()


@cache  # so that it warns once
def _has_rasterio() -> bool:
    try:
        require_packages("Keeping a TIFF's place on the map, or reading a huge one,", "rasterio")
    except InstallationError as error:
        _log.warning(error)
        return False
    return True
