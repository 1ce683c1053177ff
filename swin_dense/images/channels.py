"""Giving an image the number of channels that a model takes, where that loses nothing."""

import numpy as np

from ..errors import DataError


def has_opaque_alpha(image: np.ndarray) -> bool:
    """Whether the last channel of a grey or colour image is an alpha channel that says nothing."""
    if image.shape[2] not in (2, 4) or image.dtype.kind != "u":
        return False
    return bool(image[..., -1].min() == np.iinfo(image.dtype).max)


def match_channels(image: np.ndarray, channels: int, name: object = "The image") -> np.ndarray:
    """`image` as HxWx`channels`. Raises DataError, naming `name`, if a channel would be lost."""
    if image.ndim == 2:
        image = image[..., None]
    found = image.shape[2]
    if found != channels and has_opaque_alpha(image):
        image = np.ascontiguousarray(image[..., :-1])
    if image.shape[2] == channels:
        return image
    if (image.shape[2], channels) == (1, 3):
        return np.repeat(image, 3, axis=2)
    if (image.shape[2], channels) == (3, 1) and (image == image[..., :1]).all():
        return np.ascontiguousarray(image[..., :1])
    raise DataError(
        f"{name} has {found} channel(s), but the model takes {channels}. "
        "Use images with the channels that the model was trained on."
    )
