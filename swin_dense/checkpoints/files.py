"""Reading one weights file, whatever its name, and saying what is wrong with a bad one."""

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from ..errors import WeightsError
from .unpickling import load_restricted

StateDict = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model", "model_state_dict", "module")
_DAMAGED = "is truncated or damaged ({}). Download or copy it again."
_checked_archives: set[tuple[int, ...]] = set()  # a run opens its checkpoint more than once


class DamagedFile(WeightsError):
    """A file that is empty, cut short or altered. A resume falls back to an earlier one."""


def read_file(
    path: Path,
    *,
    name: str | None = None,
    map_location: Any = "cpu",
    history_buffer: type = OrderedDict,
) -> Any:
    """The content of a PyTorch or safetensors file. No code from it runs."""
    name = name or str(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise WeightsError(f"Cannot read {name}: {error.strerror}.") from error
    with file:
        start = file.read(64)
        if start[4:9] == b"\0\0\0\0{":  # safetensors: a 64-bit length, then a JSON header
            return _read_safetensors(path, name)
        if not start.startswith((b"PK", pickle.PROTO)):
            raise DamagedFile(f"{name} {_what_else(start)}")
        try:
            if start.startswith(b"PK"):
                _check_archive(file, name)
            file.seek(0)
            return load_restricted(file, map_location, history_buffer)
        except (WeightsError, MemoryError):
            raise
        except Exception as error:  # a broken pickle can raise nearly anything
            at_end = not start.startswith(b"PK") and not file.read(1)
            raise _unreadable(name, error, at_end) from error


def tensors_in(content: Any, name: str) -> StateDict:
    """The state dict in a file's content, out of the wrappers that training scripts add."""
    if not isinstance(content, Mapping):
        raise WeightsError(f"{name} holds a {type(content).__name__}, not a state dict.")
    for wrapper in _WRAPPERS:
        if isinstance(content.get(wrapper), Mapping):
            return tensors_in(content[wrapper], name)
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        raise WeightsError(
            f"{name} holds no tensors, at its top level or under {', '.join(_WRAPPERS)}. "
            f"Its keys are {list(content)[:8]}."
        )
    return tensors


def _read_safetensors(path: Path, name: str) -> StateDict:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{name} {_DAMAGED.format(error)}") from error


def _check_archive(file: IO[bytes], name: str) -> None:
    status = os.fstat(file.fileno())
    identity = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
    if identity in _checked_archives:
        return
    with zipfile.ZipFile(file) as archive:
        members = {member.partition("/")[2] for member in archive.namelist()}
        if "constants.pkl" in members:  # torch.load would hand it to torch.jit.load
            raise WeightsError(
                f"{name} is a TorchScript program, which is never run here. "
                "Save the model's state_dict() instead."
            )
        if "data.pkl" not in members:
            raise WeightsError(f"{name} is a zip archive, not a weights file. Unpack it first.")
        # torch skips the checksums, so a damaged tensor would load as other numbers.
        for member in archive.infolist():
            if member.CRC:  # zero when saved with checksums switched off
                with archive.open(member) as data:
                    while data.read(1 << 22):
                        pass
    _checked_archives.add(identity)


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty. Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if start.lstrip().startswith(b"<"):
        return "is a web page, not a weights file. Use the address of the file itself."
    return "is not a PyTorch or safetensors file, or its start is damaged."


def _unreadable(name: str, error: Exception, at_end: bool) -> WeightsError:
    refused = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>|(Unsupported operand)", str(error))
    if "magic number" in str(error):
        return WeightsError(
            f"{name} is a pickle that was not saved by torch.save. Save its state dict with that."
        )
    if isinstance(error, zipfile.BadZipFile):
        cause = "a checksum fails" if "CRC" in str(error) else "it has no index"
    elif at_end:  # a name that is cut off would pass for a forbidden one
        cause = "it ends early"
    elif isinstance(error, pickle.UnpicklingError) and refused:
        return WeightsError(
            f"{name} holds more than tensors and plain data "
            f"({refused[1] or refused[2] or 'a newer pickle'}), and opening it could run code. "
            "If you trust it, load it yourself with torch.load(..., weights_only=False) and save "
            "only its state dict."
        )
    else:
        cause = str(error).partition("\n")[0][:80] or "it ends early"
    return DamagedFile(f"{name} {_DAMAGED.format(cause)}")
