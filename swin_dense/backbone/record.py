"""Which backend `auto` takes on a GPU: the one that `swin-dense benchmark` proved and timed there.

Each key has a small file of its own, so that runs on a shared home folder never merge records.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import torch

from ..errors import OutputError
from ..installation import installed_version
from ..outputs import write_text
from .kernels import uses_tf32

logger = logging.getLogger("swin_dense")


@dataclass(frozen=True)
class Workload:
    """What a model asks of the kernels."""

    variant: str
    window: int
    head_dim: int


@dataclass(frozen=True)
class Key:
    device: torch.device  # as a tensor reports it: "cuda:0", not "cuda"
    dtype: torch.dtype  # of the matmuls
    workload: Workload
    tf32: bool = field(init=False)  # as torch is set now; it changes both errors and speed

    def __post_init__(self) -> None:
        object.__setattr__(self, "tf32", uses_tf32(self.dtype))

    def describe(self) -> dict[str, object]:
        """All that a proof depends on. If any of it changes, the record no longer applies."""
        kind = self.device.type
        return {
            "device": torch.cuda.get_device_name(self.device) if kind == "cuda" else kind,
            "dtype": str(self.dtype),
            "tf32": self.tf32,
            "torch": str(torch.__version__),
            "triton": _triton_version(),
            "source": _source_digest(),
            **asdict(self.workload),
        }

    @property
    def path(self) -> Path:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        folder = Path(os.environ.get("SWIN_DENSE_CACHE") or caches / "swin-dense")
        with suppress(RuntimeError):  # a container's user may have no home
            folder = folder.expanduser()
        digest = hashlib.sha256(json.dumps(self.describe()).encode()).hexdigest()
        return folder / "backends" / f"{digest[:16]}.json"


@dataclass(frozen=True)
class Choice:
    backend: str = "torch"  # or "triton"
    note: str = ""  # the measured gain, or why the kernels lost


_in_force: dict[Key, str] = {}  # the backend that `auto` takes in this process


def backend_for(key: Key) -> str:
    """What `auto` takes. The record is read once in a process."""
    if key not in _in_force:
        use(key, (read(key) or Choice()).backend)
    return _in_force[key]


def use(key: Key, backend: str) -> None:
    """Sets the choice for this process alone, whatever the record says."""
    _in_force[key] = backend


def read(key: Key) -> Choice | None:
    """None if nothing is recorded. A damaged record gives `torch`, and one warning."""
    try:
        stored = json.loads(key.path.read_bytes())
        if stored["key"] == key.describe() and stored["backend"] in ("torch", "triton"):
            return Choice(stored["backend"], str(stored["note"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError):
        pass
    logger.warning(
        f'Cannot read {key.path}, so the backbone takes backend="torch". '
        "Run `swin-dense benchmark` to write it again."
    )
    return Choice(note="the record is damaged")


def write(key: Key, choice: Choice) -> Choice:
    """Records a choice, puts it in force and returns it. If it cannot, it warns and takes torch."""
    try:
        write_text(key.path, json.dumps({"key": key.describe(), **asdict(choice)}, indent=2))
    except OutputError:
        logger.warning(
            f'Cannot write {key.path}, so the backbone takes backend="torch". '
            "Set SWIN_DENSE_CACHE to a folder that you can write to."
        )
        choice = Choice(note="the record cannot be written")
    use(key, choice.backend)
    return choice


@cache
def _triton_version() -> str | None:
    versions = map(installed_version, ("triton", "pytorch-triton", "triton-windows"))
    return next(filter(None, versions), None)


@cache
def _source_digest() -> str:
    here = Path(__file__).parent
    files = sorted([*here.glob("kernels/*.py"), *here.glob("fast/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
