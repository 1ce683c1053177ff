"""The device, the precision and the number of loader workers that every command uses."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ..errors import ConfigError
from ..messages import option

_log = logging.getLogger("swin_dense")

HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MAX_WORKERS = 8  # each holds two batches in shared memory
_REINSTALL = "Install a torch that fits the GPU and its driver: https://pytorch.org/get-started"


def choose_device(asked: str | torch.device | None = None, *, launch: bool = True) -> torch.device:
    """Return the device that was asked for, or else a working CUDA GPU, or else the CPU.

    MPS and XPU are used only when asked for. Under a launcher, "cuda" is the rank's own GPU.
    With `launch=False` no kernel is run, which leaves an exclusive GPU free for a child process.
    """
    if asked is None:
        problem = cuda_problem() if launch or not torch.cuda.is_available() else None
        if problem:
            _log.warning(f"Running on the CPU, because {problem}")
        usable = torch.cuda.is_available() and not problem
        return _own_gpu() if usable else torch.device("cpu")

    named = option("device", str(asked))
    try:
        device = torch.device(asked)
    except RuntimeError:
        raise ConfigError(f"{named} is not a device. Give cpu, cuda, cuda:1, mps or xpu.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            cause = cuda_problem() or f"torch sees no CUDA GPU. Use {option('device', 'cpu')}."
            raise ConfigError(f"{named} cannot be used, because {cause}")
        device = _own_gpu() if device.index is None else device
        if device.index >= (count := torch.cuda.device_count()):
            raise ConfigError(f"{named} does not exist: the last GPU is cuda:{count - 1}.")
    if launch and (problem := _launch_problem(device)):
        raise ConfigError(f"{named} cannot be used, because {problem}")
    return torch.device(device.type, device.index or 0)


def cuda_problem() -> str | None:
    """Why this machine's NVIDIA GPU cannot be used, and the remedy.

    None if it works, if there is none, or if CUDA_VISIBLE_DEVICES hides it on purpose.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.cuda.is_available():
        return _launch_problem(_own_gpu())
    if not _has_nvidia_gpu():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. {_REINSTALL}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = _first_sentence(error)
        return f"CUDA {torch.version.cuda} does not start on this machine: {cause}. {_REINSTALL}"
    return None


def _has_nvidia_gpu() -> bool:
    if os.name == "nt":
        return shutil.which("nvidia-smi") is not None  # the display driver installs it
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


def _own_gpu() -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        return torch.device(
            "cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        )
    # Slurm may show each task only its own GPU.
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _launch_problem(device: torch.device) -> str | None:
    """Run one kernel, because torch calls a GPU available even if it has no code for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = _first_sentence(error)
        if "no kernel image" in cause:
            major, minor = torch.cuda.get_device_capability(device)
            return (
                f"torch {torch.__version__} has no kernels for the "
                f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}), only for "
                f"{', '.join(torch.cuda.get_arch_list())}. {_REINSTALL}"
            )
        if isinstance(error, NotImplementedError):
            cause = "this build of torch does not support it"
        return f"{device} cannot run a kernel: {cause}."
    return None


def _first_sentence(error: Exception) -> str:
    return str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")


def choose_precision(amp: str | None, device: torch.device) -> str:
    """Return "fp32", "fp16" or "bf16".

    `amp` is one of those, "off" for fp32, "auto" for mixed precision on any device, or None for
    mixed precision on CUDA and fp32 elsewhere.
    """
    if amp in ("off", "fp32") or (amp is None and device.type != "cuda"):
        return "fp32"
    # Not `is_bf16_supported`, which also counts a slow emulation.
    before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if amp in (None, "auto"):
        return "fp16" if before_ampere or device.type == "mps" else "bf16"
    if amp not in HALF_DTYPES:
        raise ConfigError(f"{option('amp', amp)} is unknown. Choose from auto, off, fp16, bf16.")
    if amp == "bf16" and before_ampere:
        raise ConfigError(
            f"{option('amp', amp)} needs an Ampere GPU or a later one, and this is a "
            f"{torch.cuda.get_device_name(device)}. Use {option('amp', 'fp16')}."
        )
    return amp


def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Without them, bf16 is many times slower than fp32."""
    flags: Any = getattr(torch.cpu, "get_capabilities", dict)()  # which an older torch lacks
    return any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    """The context in which a model's forward pass runs at this precision."""
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, HALF_DTYPES[precision])


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within it, fp32 on CUDA keeps all of its 23 bits.

    torch lets cuDNN round a convolution's inputs to 10 bits, and NVIDIA's containers allow the same
    in matrix products. The switches are process-wide.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    switches: list[tuple[Any, str, Any]] = [(each, "allow_tf32", False) for each in (cudnn, matmul)]
    if hasattr(matmul, "fp32_precision"):  # torch 2.9. Once this is set, `allow_tf32` raises
        switches = [(each, "fp32_precision", "ieee") for each in (cudnn.conv, matmul)]
    with ExitStack() as stack:
        for owner, name, exact in switches:
            if (before := getattr(owner, name)) in (True, "tf32"):
                stack.callback(setattr, owner, name, before)
                setattr(owner, name, exact)
        yield


def describe_device(device: torch.device) -> str:
    """For example "cuda:0 (NVIDIA H100, 79 GiB)" or "cpu (8 threads)"."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{device} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB)"
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"cpu ({threads} thread{'s' * (threads > 1)})"
    return str(device)


def loader_workers(device: torch.device) -> int:
    """The number of processes that should load images for this rank.

    An accelerator leaves all cores but one free. On the CPU, a worker takes its core from the
    model, and loading is a few percent of a step, so only a large machine gains from one.
    """
    cores = max(1, _usable_cores() // _ranks_sharing_cores())
    if device.type == "cpu":
        return min(cores // 8, 2)
    return min(max(cores - 1, 1), _MAX_WORKERS)


def _usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)  # Linux only
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # the file is missing, or says "max"
        return cores
    return min(cores, max(1, round(quota / period)))


def _ranks_sharing_cores() -> int:
    # srun gives each task its own cores, and sets neither variable.
    return int(os.getenv("LOCAL_WORLD_SIZE") or os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)
