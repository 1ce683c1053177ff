"""From a trial's figures to what `auto` takes: `swin-dense benchmark`, and its short form."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import __version__
from ..backbone import SwinDense, kernels, record
from ..backbone.record import Choice, Key
from ..errors import UserError
from ..installation import installed_version
from ..messages import option
from ..ops.devices import HALF_DTYPES, choose_device, describe_device
from ..progress import tracked
from .trial import UPSTREAM, Figures, Trial, run_trial

DTYPES = {"fp32": torch.float32, **HALF_DTYPES}

# Most of a first check is Triton's builds, which its cache keeps for the next one.
_SHORT_CHECK_LIMITS: dict[str, Any] = dict(seconds=150, patience=30)
_BENCHMARK_LIMITS: dict[str, Any] = dict(seconds=300, patience=150)  # for each dtype
_CLEAR_GAIN = 1.02
_HEADER = ["dtype", "backend", "value error", "gradient error", "training", "inference", "memory"]


@dataclass(frozen=True)
class Benchmark:
    text: str  # Markdown
    sound: bool  # every contender ran, and was right


def short_check(net: SwinDense, key: Key) -> Choice:
    """Returns the recorded choice. Without one, it tries two blocks a stage and records that."""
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
        return record.write(key, Choice())  # this fails too, and warns
    model = dict(_arguments(net), depths=[min(depth, 2) for depth in net.depths])
    work = model, ("torch", "triton"), _shape(key.device)
    outcome = run_trial(Trial(key.device, key.dtype, *work, tf32=key.tf32, **_SHORT_CHECK_LIMITS))
    if outcome.failure:
        if outcome.busy_with != "triton" or _is_transient(outcome.failure):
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
    device = choose_device(device_name, launch=False)
    obstacle = _obstacle(net, device)
    baseline = UPSTREAM if net.variant == "v1" else "reference"
    contenders = (baseline, "torch") if obstacle else (baseline, "torch", "triton")
    shape = _shape(device, images, side)
    rows, verdicts, sound = [], [], True
    dtypes = dtypes or _usual_dtypes(device)
    for name in tracked(dtypes, "benchmark", len(dtypes)):
        dtype, work = DTYPES[name], (_arguments(net), contenders, shape)
        tf32 = kernels.uses_tf32(dtype)
        figures = _try_all(Trial(device, dtype, *work, tf32=tf32, **_BENCHMARK_LIMITS))
        rows += [_row(name, each, figures[each], figures[baseline]) for each in contenders]
        verdicts += [f"{name}: {each} {f.fault}." for each, f in figures.items() if f.fault]
        if "whole trial" in figures["torch"].fault:
            verdicts.append(f"{name}: a smaller {option('image_size')} takes less time.")
        sound &= not any(each.fault for each in figures.values())
        if obstacle or not net.workload:
            continue
        if _is_transient(figures["triton"].fault):
            verdicts.append(f"{name}: nothing is recorded.")
            continue
        choice = record.write(Key(device, dtype, net.workload), _choose(figures))
        verdicts.append(f"{name}: auto takes {choice.backend} ({choice.note}).")
    if obstacle:
        verdicts.append(f"auto takes torch ({obstacle}).")
    columns = len(_HEADER) - (device.type != "cuda")  # only CUDA reports its memory
    table = _table([row[:columns] for row in (_HEADER, *rows)])
    setup = _describe_setup(net, device, shape)
    return Benchmark("\n\n".join([setup, table, "\n".join(verdicts)]), sound)


def _obstacle(net: SwinDense, device: torch.device) -> str:
    """Why the Triton kernels are not worth trying here, or an empty string."""
    if device.type == "cpu":
        return "the Triton kernels are for GPUs"
    if not net.workload:
        return "the Triton kernels do not fit this model"
    try:
        kernels.check_installed()
        kernels.check_device(device)
    except UserError as error:
        return str(error).partition(". ")[0]
    return ""


def _is_transient(failure: str) -> bool:
    """True if the GPU was full or the trial never came to the kernels, which may well be sound."""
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
    """If a contender crashes or hangs, the trial is run again without it."""
    outcome = run_trial(trial)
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


def _describe_setup(net: SwinDense, device: torch.device, shape: tuple[int, int, int]) -> str:
    hardware = describe_device(device)
    if device.type == "cuda":
        tf32 = "on" if kernels.uses_tf32(torch.float32) else "off"
        hardware += f", CUDA {torch.version.cuda}, TF32 {tf32}"
    else:
        hardware += f", {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    versions = [f"swin-dense {__version__}", f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "mmdet"):
        versions += [f"{name} {version}"] if (version := installed_version(name)) else []
    size = net.arch or f"width {net.embed_dims}, depths {net.depths}"
    return (
        f"{', '.join(versions)}\n{hardware}\nSwin {net.variant}, {size}, window {net.window_size}; "
        f"{shape[0]} image(s) of {shape[1]}x{shape[2]}. Errors are against an exact `reference`."
    )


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
