"""What every benchmark shares: the header, timing in turn, the matmul floor and peak memory."""

import argparse
import ctypes
import gc
import multiprocessing
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

from swin_dense.ops import matmul

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHORTEST_SAMPLE = 0.05  # seconds; quicker work is repeated within a sample


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds for one call
    first: float  # the first call, which is not among the samples

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        """The median and the range."""
        unit, factor = ("s", 1) if self.median >= 1 else ("ms", 1000)
        middle, low, high = (factor * pick(self.samples) for pick in (statistics.median, min, max))
        digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
        return f"{middle:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f})"


def argument_parser(description: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    """With --device and --rounds."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=device, help=f"default: {device}")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed runs of each contender")
    return parser


def print_header(device: torch.device, packages: Iterable[str] = ()) -> None:
    """The hardware, and the versions of torch and of those `packages` that are installed."""
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"CPU: {_processor()}, {capability}, {torch.get_num_threads()} threads")
    if device.type == "cuda":
        tf32 = "on" if torch.backends.cuda.matmul.allow_tf32 else "off"
        print(f"GPU: {torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, TF32 {tf32}")
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    print(", ".join(versions), flush=True)


def _processor() -> str:
    try:
        fields = _fields(Path("/proc/cpuinfo"))
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    except (OSError, KeyError):
        return platform.processor() or platform.machine()


def _fields(path: Path) -> dict[str, str]:
    pairs = (line.partition(":") for line in path.read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, aligned."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def time_in_turn(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 5
) -> dict[str, Timing]:
    """One call each to warm up, then `rounds` in turn, so that drift hits all alike."""
    first = {name: seconds(work, device) for name, work in contenders.items()}
    repeats = dict.fromkeys(contenders, 1)
    for name, work in contenders.items():
        if device.type == "cuda" or first[name] < 4 * SHORTEST_SAMPLE:
            repeats[name] += int(SHORTEST_SAMPLE / seconds(work, device))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            samples[name].append(seconds(work, device, repeats[name]))
    return {name: Timing(tuple(samples[name]), first[name]) for name in contenders}


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    _wait_for(device)
    return (time.perf_counter() - start) / repeats


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_speed(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s of one large matmul: the best run of the faster of torch's default and oneDNN.

    A model's floor is its FLOPs over this.
    """
    side = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=device).to(dtype)
    products = {"default": lambda: a @ b.t(), "ours": lambda: matmul.linear(a, b)}
    timings = time_in_turn(products, device).values()
    return 2 * side**3 / min(min(timing.samples) for timing in timings)


def peak_growth(work: Callable[[], object], device: torch.device) -> int:
    """Bytes by which memory rises above its present level while `work` runs.

    On a GPU that is allocated memory. On the CPU it is the resident set (Linux only), which
    earlier work distorts: measure through `in_fresh_process`.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with suppress(AttributeError):  # glibc: freed memory would be reused without being counted
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    work()
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(_fields(Path("/proc/self/status"))["VmHWM"].removesuffix("kB"))


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """`function` has to be defined at the top level of a module."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def command_cost(command: Sequence[str]) -> tuple[float, int]:
    """The seconds that a command takes, and its peak resident memory in bytes (Linux)."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, 1024 * usage.ru_maxrss
