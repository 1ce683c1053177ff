"""Files, folders, videos, arrays and tensors as the pixels that training would have read."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ..errors import DataError
from ..images import (
    MAX_CHANNELS,
    from_pillow_with_nodata,
    match_channels,
    read_with_nodata,
    split_nodata,
)
from ..images.rasters import open_raster
from .input_files import find_inputs
from .video import frames_of, is_video

if TYPE_CHECKING:
    from .running import Model

ImageSource = Any  # a path, a file's bytes, a PIL image, an array or a tensor
Pixels = tuple[np.ndarray, np.ndarray | None]  # H x W x C upright RGB, and where there is no data

_BYTES = bytes | bytearray | memoryview
_DEPTHS = {"uint8": "8-bit", "uint16": "16-bit", "float32": "floating-point"}


@dataclass(frozen=True)
class Input:
    """One image, which may not have been decoded yet."""

    image: ImageSource
    name: str = "The image"
    origin: dict[str, Any] = field(default_factory=dict)  # a frame's source, number and time


@dataclass(frozen=True)
class Failure:
    """Takes the place of an input that cannot be used."""

    name: str
    error: DataError


@dataclass(frozen=True)
class OpenImage:
    size: tuple[int, int]
    read: Callable[[slice], Pixels]  # these rows
    origin: dict[str, Any]  # the fields of its result that say what it is


def inputs_in(sources: Any) -> Iterator[Input | Failure]:
    """Yield the images in one source or an iterable of them, in order."""
    if _is_path(sources) and Path(sources).is_dir():
        faults: list[Failure] = []
        files = find_inputs([Path(sources)], lambda *fault: faults.append(Failure(*fault)))
        yield from faults
        yield from inputs_in([file.path for file in files])
    elif _is_path(sources) and is_video(sources):
        try:
            for frame in frames_of(Path(sources)):
                if isinstance(frame, DataError):
                    yield Failure(str(sources), frame)
                    continue
                origin = dict(source=Path(sources).absolute(), frame=frame.number, time=frame.time)
                yield Input(frame.pixels, str(sources), origin)
        except DataError as error:
            yield Failure(str(sources), error)
    elif getattr(sources, "ndim", None) == 4:  # a batch
        yield from inputs_in(list(sources))
    elif hasattr(sources, "ndim") or isinstance(sources, str | _BYTES | dict):
        yield as_input(sources)
    elif isinstance(sources, Iterable):
        for source in sources:
            # A camera or a GIF fills one buffer again while we are reading ahead.
            yield from inputs_in(source if isinstance(sources, Sequence) else _copy(source))
    else:
        yield as_input(sources)


def as_input(image: ImageSource) -> Input:
    return Input(image, str(image)) if _is_path(image) else Input(image)


def open_image(item: Input, model: "Model") -> OpenImage:
    """Decode an image, unless it is a raster, whose rows are read on demand."""
    source, name = item.image, item.name
    if _is_path(source):
        path = Path(source)
        if path.is_dir() or is_video(path):
            raise DataError(f"{path} is not one image. Use `predictor.predict({name!r})`.")
        origin: dict[str, Any] = dict(image=path.absolute(), source=path.absolute())
        if raster := open_raster(path):
            return OpenImage(
                raster.size,
                lambda rows: _fit_to_model(*raster.read(rows, model.channels), name, model),
                origin,
            )
        pixels, nodata = read_with_nodata(path, model.channels)
    elif isinstance(source, _BYTES):
        pixels, nodata = _from_bytes(source, name, model)
    elif isinstance(source, Image.Image):
        pixels, nodata = from_pillow_with_nodata(source)
    elif isinstance(source, np.ndarray):
        pixels, nodata = _from_array(source, model.pixel_type)
    elif hasattr(source, "detach"):
        pixels, nodata = _from_array(_from_tensor(source, model), model.pixel_type)
    else:
        raise DataError(
            "An image must be a path, a file's bytes, a PIL image, a NumPy array or a tensor, "
            f"not {type(source).__name__}."
        )
    pixels, nodata = _fit_to_model(pixels, nodata, name, model)
    return OpenImage(
        pixels.shape[:2],
        lambda rows: (pixels[rows], None if nodata is None else nodata[rows]),
        origin if _is_path(source) else dict(image=pixels, **item.origin),
    )


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _copy(source: Any) -> Any:
    if isinstance(source, _BYTES):
        return bytes(source)
    if isinstance(source, np.ndarray | Image.Image):
        return source.copy()
    return source.detach().clone() if hasattr(source, "detach") else source


def _fit_to_model(
    pixels: np.ndarray, nodata: np.ndarray | None, name: str, model: "Model"
) -> Pixels:
    if model.pixel_type is not None and pixels.dtype != model.pixel_type:
        raise DataError(
            f"{name} has {_DEPTHS[pixels.dtype.name]} pixels, but the model was trained on "
            f"{_DEPTHS[model.pixel_type]} ones and would misread them. Convert it to "
            f"{model.pixel_type}, with the range of the training images."
        )
    return match_channels(pixels, model.channels, name), nodata


def _from_bytes(content: Any, name: str, model: "Model") -> Pixels:
    """Decode through a temporary file, so that bytes give exactly what their file would."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, "image")).write_bytes(content)
        try:
            if raster := open_raster(path):
                return raster.read(slice(0, raster.size[0]), model.channels)
            return read_with_nodata(path, model.channels)
        except DataError as error:
            raise DataError(str(error).replace(str(path), name)) from None


def _from_array(array: np.ndarray, pixel_type: str | None) -> Pixels:
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "uif":
        raise DataError(
            "An image array must hold numbers, as height x width or height x width x channels. "
            f"This one is {array.dtype} of shape {array.shape}."
        )
    array = np.atleast_3d(array)
    if array.shape[0] <= 4 < array.shape[1] and array.shape[2] > MAX_CHANNELS // 4:
        raise DataError(
            f"The image array's shape is {array.shape}, with the channels first. "
            "Put them last: array.transpose(1, 2, 0)."
        )
    other_integers = array.dtype.kind != "f" and array.dtype not in (np.uint8, np.uint16)
    if other_integers and pixel_type in ("uint8", "uint16"):
        narrowed = array.astype(pixel_type)
        if (narrowed == array).all():  # Python's ints make int64 arrays
            array = narrowed
    return split_nodata(array, None)


def _from_tensor(tensor: Any, model: "Model") -> np.ndarray:
    """torchvision's conventions: channels first, and 8-bit images as floats from 0 to 1."""
    tensor = tensor.detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim == 3 and not (array.shape[2] == model.channels != array.shape[0]):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind != "f" or model.pixel_type != "uint8" or array.size == 0:
        return array
    if not 0 <= array.min() <= array.max() <= 1:
        raise DataError(
            f"The tensor holds floats from {array.min():.3g} to {array.max():.3g}. Give uint8, or "
            "floats from 0 to 1, without normalising them: the model does that."
        )
    return (array * 255).round().astype(np.uint8)
