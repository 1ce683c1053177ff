"""Backends checked against `reference` and timed in turn, in a child process.

The child reports its outcome so far before each piece of work. If it crashes or hangs, the last
report names the backend at fault.
"""

import faulthandler
import io
import os
import pickle
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from ..backbone import SwinDense

UPSTREAM = "mmdet"

# A tensor may be off by this share of its norm, or by three times what `reference` itself loses.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# The child keeps its real standard output for reports, and sends all printing to standard error.
_PROGRAM = f"""
import os, pickle, sys
reports = open(os.dup(1), "wb")
os.dup2(2, 1)
from {__name__} import serve
serve(pickle.load(sys.stdin.buffer), reports)
"""
_DROP_PATH = 0.2  # the detection recipes' rate
_SHORTEST_SAMPLE = 0.05  # seconds; quicker work is repeated within a sample


@dataclass(frozen=True)
class Trial:
    device: torch.device
    dtype: torch.dtype  # autocast's, unless it is float32
    model: dict[str, Any]  # SwinDense's arguments
    contenders: tuple[str, ...]  # backends, and UPSTREAM
    shape: tuple[int, int, int]  # the batch that is timed: images, height, width
    seconds: float  # for the whole trial
    patience: float  # seconds after which one piece of work, other than a build, counts as a hang
    tf32: bool = False  # whether CUDA's float32 matmuls may round to TF32
    rounds: int = 5


@dataclass
class Figures:
    value_error: float | None = None  # of the worst tensor, relative to its norm
    gradient_error: float | None = None
    training: float | None = None  # seconds for forward and backward, the median
    inference: float | None = None
    memory: int | None = None  # bytes by which a training step raises the peak; CUDA only
    fault: str = ""


@dataclass
class Outcome:
    figures: dict[str, Figures] = field(default_factory=dict)
    busy_with: str = "start-up"
    building: bool = False  # whether Triton is compiling a kernel
    failure: str = ""  # why the child did not finish; `busy_with` says where


def run_trial(trial: Trial) -> Outcome:
    """Running out of time is not any contender's fault: Triton's builds alone can take minutes."""
    outcome = Outcome()
    try:
        status, reports = _run_child(trial)
    except subprocess.TimeoutExpired:
        return Outcome(busy_with="the whole trial", failure=f"took over {trial.seconds:g} s")
    with io.BytesIO(reports) as stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            outcome = pickle.load(stream)
    if outcome.busy_with and not outcome.failure:
        if status == 1 and outcome.figures and not outcome.building:  # faulthandler's exit status
            outcome.failure = f"hung for {trial.patience:g} s"
        else:
            ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            outcome.failure = f"crashed with {ending}"
    return outcome


def _run_child(trial: Trial) -> tuple[int, bytes]:
    child = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM],
        env=dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, sys.path))),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get("SWIN_DENSE_TRACEBACK") else subprocess.DEVNULL,
    )
    try:
        reports, _ = child.communicate(pickle.dumps(trial), trial.seconds)
    finally:
        child.kill()  # `subprocess.run` would also wait, for ever if it is stuck in the driver
    return child.returncode, reports


def serve(trial: Trial, reports: BinaryIO) -> None:
    """Runs the trial. This is all that the child does."""
    outcome = Outcome({name: Figures() for name in trial.contenders})

    def note(busy_with: str = "", building: bool = False) -> None:
        outcome.busy_with, outcome.building = busy_with, building
        reports.write(pickle.dumps(outcome))
        reports.flush()
        limit = trial.seconds if building else trial.patience
        faulthandler.dump_traceback_later(limit, exit=True, file=2)  # replaces the last timer

    try:
        if trial.device.type == "cuda":
            torch.cuda.set_device(trial.device)
        torch.backends.cuda.matmul.allow_tf32 = trial.tf32
        if "triton" in trial.contenders:
            _watch_builds(partial(note, "triton"))
        _check(trial, outcome.figures, note)
        _time(trial, outcome.figures, note)
        note()
    except Exception as error:  # after a CUDA error, nothing else can run in this process
        first_line = str(error).strip().partition("\n")[0]
        outcome.failure = f"raised {type(error).__name__}: {first_line:.200}"
        note(outcome.busy_with)
        raise


def _watch_builds(note: Callable[[bool], None]) -> None:
    """Calls `note(True)` before Triton compiles a kernel, and `note(False)` after."""
    from triton import knobs

    hooks: Any = knobs.runtime
    hooks.jit_cache_hook = lambda **_: note(True)
    hooks.jit_post_compile_hook = lambda **_: note(False)


def _build(trial: Trial, contender: str, drop_path: float) -> nn.Module:
    torch.manual_seed(0)
    if contender != UPSTREAM:
        net = SwinDense(**trial.model, backend=contender, drop_path_rate=drop_path)
        return net.to(trial.device)
    from .. import openmmlab  # noqa: F401  (lets mmdet import without compiled mmcv)

    # isort: split
    from mmdet.models.backbones import SwinTransformer

    settings = {key: value for key, value in trial.model.items() if key != "variant"}
    outputs = tuple(range(len(settings["depths"])))
    net = SwinTransformer(**settings, out_indices=outputs, drop_path_rate=drop_path)
    return net.to(trial.device)


def _check(trial: Trial, figures: dict[str, Figures], note: Callable[[str], None]) -> None:
    note("reference")
    # No setting makes float64 round to TF32. MPS has neither of the two.
    exact_dtype = torch.float32 if trial.device.type == "mps" else torch.float64
    exact = _results(trial, "reference", exact_dtype)
    rounding = _errors(_results(trial, "reference", trial.dtype), exact)
    for name in [name for name in trial.contenders if name not in (UPSTREAM, "reference")]:
        note(name)
        errors = _errors(_results(trial, name, trial.dtype), exact)
        figures[name].value_error = max(e for key, e in errors.items() if "gradient" not in key)
        figures[name].gradient_error = max(e for key, e in errors.items() if "gradient" in key)
        for key, error in errors.items():
            if error > max(_TOLERANCE[trial.dtype], 3 * rounding[key]):
                figures[name].fault = f"is wrong: {key} is off by {error:.1e}"
                break


def _results(trial: Trial, backend: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The outputs of inference and of training, and every parameter's gradient."""
    net = _build(trial, backend, _DROP_PATH)
    draws = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=draws).to(trial.device)

    with torch.no_grad():  # fresh biases and tables are too small for a mistake in them to show
        for name, parameter in net.named_parameters():
            if "bias" in name:
                parameter.copy_(0.5 * noise(*parameter.shape))
            elif parameter.dim() > 1 and "weight" in name:
                parameter.copy_(noise(*parameter.shape) * parameter[0].numel() ** -0.5)
    window = trial.model["window_size"]
    images = noise(3, 3, 16 * window + 19, 24 * window + 29)  # several windows, and padding
    if dtype == torch.float64:
        net, images = net.double(), images.double()
    with torch.backends.cudnn.flags(enabled=False):  # it would run the stem in TF32
        with _autocast(trial.device, dtype):
            with torch.no_grad():
                results = {f"inference level {i}": x for i, x in enumerate(net.eval()(images))}
            torch.manual_seed(0)  # every backend drops the same paths
            maps = net.train()(images)
        torch.autograd.backward(maps, [noise(*x.shape).to(x.dtype) for x in maps])
    results |= {f"level {i}": x.detach() for i, x in enumerate(maps)}
    for name, parameter in net.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        results[f"the gradient of {name}"] = gradient
    return results


def _errors(actual: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    errors = {k: (actual[k] - x).norm() / (x.norm() + 1e-20) for k, x in exact.items()}
    return {key: float(error.nan_to_num(torch.inf, torch.inf)) for key, error in errors.items()}


def _time(trial: Trial, figures: dict[str, Figures], note: Callable[[str], None]) -> None:
    """Times the contenders in turn, so that a drift in the machine's speed hits all alike."""
    device, nets = trial.device, {}
    for name in [name for name in trial.contenders if not figures[name].fault]:
        note(name)
        nets[name] = _build(trial, name, _DROP_PATH)
    images = torch.randn(trial.shape[0], 3, *trial.shape[1:], device=device)
    for mode in ("training", "inference"):
        samplers = {}
        for name, net in nets.items():
            net.train(mode == "training")
            samplers[name] = _samples(partial(_step, net, images, trial), device)
        samples: dict[str, list[float]] = {name: [] for name in nets}
        for _ in range(trial.rounds):
            for name, sampler in samplers.items():
                note(name)
                measures_memory = device.type == "cuda" and mode == "training"
                if measures_memory:
                    torch.cuda.reset_peak_memory_stats()
                    before = torch.cuda.memory_allocated()
                samples[name].append(next(sampler))
                if measures_memory:
                    figures[name].memory = torch.cuda.max_memory_allocated() - before
        for name, seconds in samples.items():
            setattr(figures[name], mode, statistics.median(seconds))


def _step(net: nn.Module, images: Tensor, trial: Trial) -> None:
    with torch.set_grad_enabled(net.training), _autocast(trial.device, trial.dtype):
        maps = net(images)
    if net.training:
        torch.autograd.backward(maps, [x.detach() for x in maps])  # dense, as a neck sends them
        net.zero_grad()


def _samples(work: Callable[[], None], device: torch.device) -> Iterator[float]:
    """Yields the seconds that one call takes, again and again, after a warm-up."""

    def seconds(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.ones((), device=device).item()  # waits for any kind of device
        return (time.perf_counter() - start) / repeats

    seconds(1)
    repeats = 1
    while True:
        yield (sample := seconds(repeats))
        repeats = 1 + int(_SHORTEST_SAMPLE / sample)


def _autocast(device: torch.device, dtype: torch.dtype) -> Any:
    return nullcontext() if dtype.itemsize > 2 else torch.autocast(device.type, dtype)
