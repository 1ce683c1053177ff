"""Turning values into the plain data that a restricted `torch.load` accepts."""

import enum
import os
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from ..errors import CheckpointError


def to_plain(value: Any, where: str = "value") -> Any:
    """A copy made of dicts, lists, tuples, strings, numbers, None, dtypes and CPU tensors.

    Tuples stay tuples, since OpenMMLab tells them from lists. `where` names `value` in errors.
    """
    if value is None or isinstance(value, torch.dtype):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, (np.ndarray, np.generic)):
        return to_plain(value.tolist(), where)
    if isinstance(value, enum.Enum):
        return to_plain(value.value, where)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {to_plain(k, where): to_plain(v, f"{where}.{k}") for k, v in value.items()}
    if isinstance(value, (list, tuple, range, Set)):
        items = [to_plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    if not isinstance(value, type) and hasattr(value, "to_dict"):  # mmengine's Config
        return to_plain(value.to_dict(), where)
    raise CheckpointError(
        f"A checkpoint holds only plain data, but {where} is {value!r}. "
        "Use strings, numbers, lists and dicts; name classes by their registered names."
    )
