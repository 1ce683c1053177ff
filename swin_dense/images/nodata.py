"""Pixels that hold no measurement: NaN, fill values, and those that an alpha channel hides."""

import numpy as np

_HUGE = 1e20  # the fill values of floats: 1e20 in climate data, 9.97e36 in netCDF, GDAL's 3.4e38
_FILL_VALUES = np.array([-9999, -9999.9, -99999, -999999, -32767, -32768, -(2**31)], np.float32)
_DOUBTFUL_FILL, _DOUBTFUL_MARGIN = -999, 50  # in a CT scan, -999 is air, as are its neighbours


def split_nodata(pixels: np.ndarray, value: float | None) -> tuple[np.ndarray, np.ndarray | None]:
    """HxWxC pixels as uint8, uint16 or float32 with no-data filled, and where it was (HxW).

    `value` is that of the file's no-data tag. In an unsigned image it is usually a real level too,
    such as 0, so all channels must hold it. Otherwise one channel is enough, and the usual fill
    values need no tag.
    """
    if pixels.dtype in (np.uint8, np.uint16):
        if value is None:
            return pixels, None
        image, nodata = pixels, np.asarray((pixels == value).all(axis=2))
    else:
        with np.errstate(over="ignore"):
            image = pixels.astype(np.float32)
        missing = ~(np.abs(image) < np.float32(_HUGE)) | _holds_fill_value(image)
        if value is not None and abs(value) < _HUGE:
            missing |= pixels == value
        nodata = np.asarray(missing.any(axis=2))
    return (fill_nodata(image, nodata), nodata) if nodata.any() else (image, None)


def _holds_fill_value(image: np.ndarray) -> np.ndarray:
    found = image < _DOUBTFUL_FILL + _DOUBTFUL_MARGIN
    low = image[found]
    is_fill = np.isin(low, _FILL_VALUES)
    if (low[low > _DOUBTFUL_FILL - _DOUBTFUL_MARGIN] == _DOUBTFUL_FILL).all():
        is_fill |= low == _DOUBTFUL_FILL
    found[found.copy()] = is_fill
    return found


def is_transparency(channel: np.ndarray) -> bool:
    """Whether a TIFF's channel that is declared as alpha is one: most of what it shows is opaque.

    GDAL and tifffile declare any fourth channel as alpha unless told otherwise, even near infrared.
    """
    opaque = channel == channel.max(initial=0)
    return bool(2 * np.count_nonzero(opaque) > np.count_nonzero(channel))


def fill_hidden(image: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """8-bit pixels turn grey: a cut-out of one colour would vanish on a ground of its own mean."""
    if image.dtype == np.uint8:
        return np.where(hidden[..., None], np.uint8(128), image)
    return fill_nodata(image, hidden)


def fill_nodata(image: np.ndarray, nodata: np.ndarray) -> np.ndarray:
    """No-data pixels take the mean of the others, so that they do not disturb their neighbours."""
    valid = ~nodata[..., None]
    mean = image.sum(axis=(0, 1), dtype=np.float64, where=valid) / max(1, valid.sum())
    return np.where(valid, image, mean.astype(image.dtype))
