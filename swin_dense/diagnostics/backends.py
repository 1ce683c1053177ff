"""From a trial's figures to what `auto` takes: `swin-dense benchmark`, and its short form."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..backbone import SwinDense, kernels, record
from ..backbone.record import Choice, Key
from ..errors import ConfigError, UserError
from ..messages import option
from ..ops.modes import on_accelerator
from ..progress import tracked
from .trial import UPSTREAM, Figures, Trial, run_trial

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_SHORT_CHECK_SECONDS = 55
_BENCHMARK_SECONDS = 300  # for each dtype
_CLEAR_GAIN = 1.02


@dataclass(frozen=True)
class Benchmark:
    text: str  # Markdown
    sound: bool  # every contender ran, and was right


def short_check(net: SwinDense, key: Key) -> Choice:
    """The recorded choice. Without one: try two blocks of each stage, and record the result."""
    if obstacle := _obstacle(net, key.device):
        return Choice(note=obstacle)
    if choice := record.read(key):
        return choice
    try:
        key.path.parent.mkdir(parents=True, exist_ok=True)
        writable = os.access(key.path.parent, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        return record.write(key, Choice())  # which says so
    model = dict(_arguments(net), depths=[min(depth, 2) for depth in net.depths])
    trial = Trial(key.device, key.dtype, model, ("torch", "triton"), _shape(key.device))
    outcome = run_trial(trial, _SHORT_CHECK_SECONDS)
    if outcome.failure:
        if outcome.busy_with != "triton" or _is_passing(outcome.failure):
            return Choice(note=f"no check: {outcome.busy_with} {outcome.failure}")
        outcome.figures["triton"].fault = outcome.failure
    return record.write(key, _choose(outcome.figures))


def benchmark(
    net: SwinDense,
    device_name: str | None = None,
    dtypes: Sequence[str] | None = None,
    images: int | None = None,
    side: int | None = None,
) -> Benchmark:
    """Try a model of `net`'s size, and on a GPU record the best backend for each dtype."""
    device = _find_device(device_name)
    obstacle = _obstacle(net, device)
    baseline = UPSTREAM if net.variant == "v1" else "reference"
    contenders = (baseline, "torch") if obstacle else (baseline, "torch", "triton")
    shape = _shape(device, images, side)
    rows, verdicts, sound = [], [], True
    dtypes = dtypes or _usual_dtypes(device)
    for name in tracked(dtypes, "benchmark", len(dtypes)):
        figures = _try_all(Trial(device, DTYPES[name], _arguments(net), contenders, shape))
        rows += [_row(name, each, figures[each], figures[baseline]) for each in contenders]
        verdicts += [f"{name}: {each} {f.fault}." for each, f in figures.items() if f.fault]
        if "whole trial" in figures["torch"].fault:
            verdicts.append(f"{name}: a smaller {option('image_size')} takes less time.")
        sound &= not any(each.fault for each in figures.values())
        if obstacle or not net.workload:
            continue
        if _is_passing(figures["triton"].fault):
            verdicts.append(f"{name}: nothing is recorded.")
            continue
        choice = record.write(Key(device, DTYPES[name], net.workload), _choose(figures))
        verdicts.append(f"{name}: auto takes {choice.backend} ({choice.note}).")
    if obstacle:
        verdicts.append(f"auto takes torch ({obstacle}).")
    header = [
        "dtype",
        "backend",
        "value error",
        "gradient error",
        "training",
        "inference",
        "memory",
    ]
    columns = len(header) - (device.type != "cuda")
    table = _table([row[:columns] for row in (header, *rows)])
    return Benchmark("\n\n".join([_setting(net, device, shape), table, "\n".join(verdicts)]), sound)


def _find_device(name: str | None) -> torch.device:
    """With its index, and without taking a GPU that allows only one process."""
    found = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    found["xpu"] = torch.xpu.device_count() if hasattr(torch, "xpu") else 0
    known = [*(f"{kind}:{i}" for kind, count in found.items() for i in range(count)), "cpu"]
    for each in known:
        if name in (None, each, each.removesuffix(":0")):
            return torch.device(each)
    raise ConfigError(f"{option('device', name)} is not here. Choose from {', '.join(known)}.")


def _obstacle(net: SwinDense, device: torch.device) -> str:
    """Why the Triton kernels are not worth trying."""
    if not on_accelerator(torch.empty(0, device="cpu" if device.type == "cpu" else "meta")):
        return "the Triton kernels are for GPUs"
    if not net.workload:
        return "the Triton kernels do not fit this model"
    try:
        kernels.check_installed()
        kernels.check_device(device)
    except UserError as error:
        return str(error).partition(". ")[0]
    return ""


def _is_passing(failure: str) -> bool:
    """Another job's use of the GPU says nothing of the kernels."""
    return "out of memory" in failure or failure.startswith("was not tried")


def _arguments(net: SwinDense) -> dict[str, Any]:
    names = ("variant", "embed_dims", "depths", "num_heads", "window_size")
    return {name: getattr(net, name) for name in names}


def _shape(
    device: torch.device, images: int | None = None, side: int | None = None
) -> tuple[int, int, int]:
    side = side or (256 if device.type == "cpu" else 768)
    return images or 2, side, side * 3 // 2


def _usual_dtypes(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return list(DTYPES)[: 3 if torch.cuda.get_device_capability(device) >= (8, 0) else 2]
    return ["fp32"] if device.type == "cpu" else ["fp32", "fp16"]  # most CPUs only emulate bf16


def _try_all(trial: Trial) -> dict[str, Figures]:
    """A contender that brings the child down is left out of the next one."""
    outcome = run_trial(trial, _BENCHMARK_SECONDS)
    if not outcome.failure:
        return outcome.figures
    if outcome.busy_with not in trial.contenders:
        fault = f"was not tried: {outcome.busy_with} {outcome.failure}"
        return {name: Figures(fault=fault) for name in trial.contenders}
    others = tuple(name for name in trial.contenders if name != outcome.busy_with)
    figures = _try_all(replace(trial, contenders=others)) if others else {}
    return {**figures, outcome.busy_with: Figures(fault=outcome.failure)}


def _choose(figures: dict[str, Figures]) -> Choice:
    portable: Any = figures["torch"]
    fused: Any = figures["triton"]
    if fused.fault:
        return Choice(note=f"triton {fused.fault}")
    if portable.fault:
        return Choice("triton", f"torch {portable.fault}")
    gain = portable.training / fused.training
    overall = (portable.training + portable.inference) / (fused.training + fused.inference)
    note = (
        f"triton runs at {gain:.2f}x the speed of torch in training, "
        f"and {portable.inference / fused.inference:.2f}x in inference"
    )
    return Choice("triton" if min(gain, overall) > _CLEAR_GAIN else "torch", note)


def _setting(net: SwinDense, device: torch.device, shape: tuple[int, int, int]) -> str:
    hardware = f"{device}, {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    elif device.type == "cpu":
        hardware += f", {torch.get_num_threads()} threads"
    versions = [f"swin-dense {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {v}" for name in ("torch", "triton", "mmdet") if (v := _version(name))]
    size = net.arch or f"width {net.embed_dims}, depths {net.depths}"
    return (
        f"{', '.join(versions)}\n{hardware}\nSwin {net.variant}, {size}, window {net.window_size}; "
        f"{shape[0]} image(s) of {shape[1]}x{shape[2]}. Errors are against `reference` in fp32."
    )


def _version(distribution: str) -> str | None:
    found = next(iter(metadata.distributions(name=distribution)), None)
    return found.version if found else None


def _row(dtype: str, name: str, own: Figures, baseline: Figures) -> list[str]:
    def compared(figure: str, unit: str, scale: float) -> str:
        value, base = getattr(own, figure), getattr(baseline, figure)
        if value is None:
            return "failed" if own.fault and figure == "training" else ""
        text = f"{value * scale:.1f} {unit}"
        if own is baseline or not base:
            return text
        return f"{text} ({value / base:.0%})" if unit == "MB" else f"{text} ({base / value:.2f}x)"

    errors = ("" if e is None else f"{e:.1e}" for e in (own.value_error, own.gradient_error))
    times = (compared(mode, "ms", 1e3) for mode in ("training", "inference"))
    return [dtype, name, *errors, *times, compared("memory", "MB", 1e-6)]


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
