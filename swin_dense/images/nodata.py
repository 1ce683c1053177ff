"""Pixels that hold no measurement: NaN, infinities and the value of GDAL's no-data tag."""

import numpy as np

_FLOAT32_END = 3.4e38  # GDAL's usual marker for floats, with or without a tag
_USUAL_MARKERS = (-9999, -32767, -32768, -99999)


def split_nodata(pixels: np.ndarray, value: float | None) -> tuple[np.ndarray, np.ndarray | None]:
    """HxWxC pixels as uint8, uint16 or float32 with no-data filled, and where it was (HxW).

    In an unsigned image `value` is usually a real level too, such as 0, so all channels must hold
    it. Otherwise one channel is enough.
    """
    unsigned = pixels.dtype in (np.uint8, np.uint16)
    if unsigned and value is None:
        return pixels, None
    with np.errstate(over="ignore"):
        image = pixels if unsigned else pixels.astype(np.float32)
    missing = ~(np.abs(image) < np.float32(_FLOAT32_END))
    if value is not None and abs(value) < _FLOAT32_END:
        missing |= pixels == value
    nodata = np.asarray(missing.all(axis=2) if unsigned else missing.any(axis=2))
    return (fill_nodata(image, nodata), nodata) if nodata.any() else (image, None)


def untagged_marker(image: np.ndarray) -> int | None:
    """The lowest value of a float image, if it is one that commonly stands for no-data."""
    lowest = image.min() if image.dtype.kind == "f" else None
    return next((marker for marker in _USUAL_MARKERS if marker == lowest), None)


def fill_nodata(image: np.ndarray, nodata: np.ndarray) -> np.ndarray:
    """No-data pixels take the mean of the others, so that they do not disturb their neighbours."""
    valid = ~nodata[..., None]
    mean = image.sum(axis=(0, 1), dtype=np.float64, where=valid) / max(1, valid.sum())
    return np.where(valid, image, mean.astype(image.dtype))
