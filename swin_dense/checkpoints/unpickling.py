"""`torch.load` restricted to tensors, plain data and what training loops save beside them."""

import datetime
import pickle
from collections import OrderedDict
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

# From 2.6, torch's own restricted unpickler is the default and accepts stand-ins by name.
TORCH_RESTRICTS_LOADING = torch.torch_version.TorchVersion(torch.__version__) >= "2.6.0a0"

# Settings that training scripts store beside their weights. They are read as inert dicts.
_SETTINGS_CLASSES = (
    "argparse.Namespace",  # timm, torchvision
    "yacs.config.CfgNode",  # the official classifier
    "mmcv.utils.config.ConfigDict",
    "mmengine.config.config.ConfigDict",
    "easydict.EasyDict",
    "types.SimpleNamespace",
)
_PLAIN_TYPES = (
    *(bool, int, float, str, tuple, list, dict, frozenset),
    *(datetime.date, datetime.datetime, datetime.timedelta),
)
_PLAIN_DTYPES = "?bhilqBHILQefdSU"  # numbers and text, never objects


def load_restricted(file: IO[bytes], map_location: Any, history_buffer: type) -> Any:
    """A name outside the allowed ones raises `pickle.UnpicklingError`.

    `history_buffer` is the class that mmengine's log histories are rebuilt as.
    """
    allowed = _allowed_globals(history_buffer)
    if TORCH_RESTRICTS_LOADING:
        with torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
            return torch.load(file, map_location, weights_only=True)
    module = _restricted_pickle_module(allowed)
    return torch.load(file, map_location, pickle_module=module, weights_only=False)


def _allowed_globals(history_buffer: type) -> dict[str, Any]:
    def history_statistic(owner: object, name: str) -> Any:
        # The real getattr would reach any function in the process.
        if owner is not history_buffer or name not in ("min", "max", "mean", "current"):
            raise pickle.UnpicklingError("GLOBAL builtins.getattr is not allowed")
        return getattr(owner, name, None)

    allowed: dict[str, Any] = dict.fromkeys(_SETTINGS_CLASSES, OrderedDict)
    allowed["mmengine.logging.history_buffer.HistoryBuffer"] = history_buffer
    allowed |= {f"{kind.__module__}.{kind.__name__}": kind for kind in _PLAIN_TYPES}
    allowed["torch.torch_version.TorchVersion"] = str
    allowed["collections.defaultdict"] = lambda *_: {}
    allowed["collections.deque"] = lambda items=(), *_: list(items)
    allowed["builtins.bytes"] = lambda: b""  # only empty ones are pickled by this name
    allowed["builtins.getattr"] = history_statistic
    for module in ("pathlib", "pathlib._local"):
        allowed[f"{module}.PosixPath"] = allowed[f"{module}.WindowsPath"] = _path_as_text
    allowed["numpy.ndarray"] = _empty_array  # the real one can take bytes for pointers
    allowed["numpy.dtype"] = _plain_dtype
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # numpy 1, numpy 2
        allowed[f"{module}._reconstruct"] = _empty_array
        allowed[f"{module}.scalar"] = np.float64().__reduce__()[0]
    # A pickle may fill in instances of these, but cannot name them: its names have a dot.
    allowed["array"] = np.ndarray
    allowed.update({f"dtype {code}": type(np.dtype(code)) for code in _PLAIN_DTYPES})
    return allowed


def _empty_array(*_: object) -> np.ndarray:
    return np.empty(0)


def _plain_dtype(code: str, *_: object) -> np.dtype:
    dtype = np.dtype(code, align=False, copy=True)
    if dtype.char not in _PLAIN_DTYPES:
        raise pickle.UnpicklingError(f"GLOBAL numpy.{dtype.type.__name__} is not allowed")
    return dtype


def _path_as_text(*parts: str) -> str:
    return "/".join(parts).replace("//", "/")


def _restricted_pickle_module(allowed: dict[str, Any]) -> Any:
    """What `torch.load` needs of `pickle`, for torch before 2.6, whose allowed names are fixed."""
    allowed = {
        **allowed,
        "_codecs.encode": _latin1_bytes,
        "builtins.long": int,  # protocol 2 has Python 2's names
        "builtins.unicode": str,
        "builtins.set": set,
        "collections.Counter": OrderedDict,
        "collections.OrderedDict": OrderedDict,
        "torch.Size": torch.Size,
        "torch.device": torch.device,
        "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
        "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
        **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)},
    }

    class Unpickler(pickle._Unpickler):
        dispatch = dict(pickle._Unpickler.dispatch)
        stack: list[Any]

        def find_class(self, module: str, name: str) -> Any:
            path = f"{'builtins' if module == '__builtin__' else module}.{name}"
            if path not in allowed:
                raise pickle.UnpicklingError(f"GLOBAL {path} is not allowed")
            return allowed[path]

        def set_state(self: Any) -> None:
            # Setting the state of a class or function would alter it for the whole process.
            if type(self.stack[-2]) not in allowed.values():
                raise pickle.UnpicklingError(f"GLOBAL {type(self.stack[-2]).__name__} is altered")
            self.load_build()

        dispatch[pickle.BUILD[0]] = set_state

    return SimpleNamespace(
        __name__=__name__,
        Unpickler=Unpickler,
        load=lambda file, **options: Unpickler(file, **options).load(),
    )


def _latin1_bytes(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")
