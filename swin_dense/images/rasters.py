"""GeoTIFFs, and other TIFFs too large to decode at once, read by rows through rasterio."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, InstallationError
from ..messages import option, require_extra
from . import MAX_PIXELS, fill_nodata, match_channels, split_nodata
from .reading import is_tiff, naming_faults

MAX_RASTER_PIXELS = 4_000_000_000  # COCO's run lengths have 32 bits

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
                if file.count != channels:  # or it is data: GDAL calls any fourth channel alpha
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
            pixels = fill_nodata(pixels, nodata)
        return pixels if channels is None else match_channels(pixels, channels, self.path), nodata

    def overview(self, max_side: int) -> np.ndarray:
        """Every n-th pixel, for a picture."""
        step, height = ceil(max(self.size) / max_side), self.size[0]
        tops = range(0, height, _OVERVIEW_ROWS * step)
        strips = (self.read(slice(top, min(top + tops.step, height)), None)[0] for top in tops)
        return np.concatenate([strip[::step, ::step].copy() for strip in strips])


def open_raster(path: Path) -> Raster | None:
    """None for an ordinary image, which `read_image` decodes."""
    with naming_faults(path):
        if not is_tiff(path):
            return None
        if find_spec("rasterio") is None:
            _warn_if_georeferenced(path)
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

    # Not `catch_warnings`, which is not safe in threads.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with rasterio.open(path.absolute(), driver="GTiff") as file:
        yield file


def _warn_if_georeferenced(path: Path) -> None:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        if tiff.is_geotiff:
            _warn_once()


@cache
def _warn_once() -> None:
    try:
        require_extra("geo", "Keeping a GeoTIFF's place on the map", "rasterio")
    except InstallationError as error:
        _log.warning(error)
