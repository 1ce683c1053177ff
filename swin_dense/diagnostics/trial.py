"""Backends checked against `reference` and timed in turn, in a child process.

The child notes what it is busy with before each piece of work. If it crashes or hangs, that names
the backend at fault.
"""

import faulthandler
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone import SwinDense

UPSTREAM = "mmdet"

# Of each tensor's norm, or three times what `reference` itself loses in that dtype.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_DROP_PATH = 0.2  # the detection recipes' rate
_SHORTEST_SAMPLE = 0.05  # seconds; quicker work is repeated within a sample


@dataclass(frozen=True)
class Trial:
    device: torch.device
    dtype: torch.dtype  # autocast's, unless it is float32
    model: dict[str, Any]  # SwinDense's arguments
    contenders: tuple[str, ...]  # backends, and UPSTREAM
    shape: tuple[int, int, int]  # the batch that is timed: images, height, width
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
    since: float = 0.0  # when it began that
    failure: str = ""  # why the child did not finish; `busy_with` says where


def run_trial(trial: Trial, seconds: float) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="swin-dense-") as name:
        folder = Path(name)
        (folder / "trial").write_bytes(pickle.dumps((trial, seconds)))
        started, child = time.time(), _start_child(folder)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in the driver
                child.wait(5)
        notes = folder / "outcome"
        outcome = pickle.loads(notes.read_bytes()) if notes.exists() else Outcome()
    if outcome.busy_with and not outcome.failure:
        if status is None:
            outcome.failure = f"did not finish in {seconds:g} s"
            if outcome.since > (started + time.time()) / 2:  # a slow machine, and no hang
                outcome.busy_with = "the whole trial"
        else:
            ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            outcome.failure = f"crashed with {ending}"
    return outcome


def _start_child(folder: Path) -> subprocess.Popen:
    program = f"import sys, {__name__} as child; child.serve(sys.argv[1])"
    return subprocess.Popen(
        [sys.executable, "-c", program, folder],
        env=dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, sys.path))),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if os.environ.get("SWIN_DENSE_TRACEBACK") else subprocess.DEVNULL,
    )


def serve(name: str) -> None:
    """The child's whole life."""
    folder, outcome = Path(name), Outcome()
    trial, seconds = pickle.loads((folder / "trial").read_bytes())
    faulthandler.dump_traceback_later(seconds + 10, exit=True, file=2)  # if the parent is gone

    def note(busy_with: str) -> None:
        outcome.busy_with, outcome.since = busy_with, time.time()
        (folder / "partial").write_bytes(pickle.dumps(outcome))
        (folder / "partial").replace(folder / "outcome")

    try:
        if trial.device.type == "cuda":
            torch.cuda.set_device(trial.device)
        outcome.figures = {name: Figures() for name in trial.contenders}
        _check(trial, outcome.figures, note)
        _time(trial, outcome.figures, note)
        note("")
    except Exception as error:  # after a CUDA error, nothing else can run in this process
        first_line = str(error).strip().partition("\n")[0]
        outcome.failure = f"raised {type(error).__name__}: {first_line:.200}"
        note(outcome.busy_with)
        raise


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
    exact = _results(trial, "reference", torch.float32)
    in_half = trial.dtype != torch.float32
    rounding = _errors(_results(trial, "reference", trial.dtype) if in_half else exact, exact)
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
    errors = {k: (actual[k].float() - x).norm() / (x.norm() + 1e-20) for k, x in exact.items()}
    return {key: float(error.nan_to_num(torch.inf, torch.inf)) for key, error in errors.items()}


def _time(trial: Trial, figures: dict[str, Figures], note: Callable[[str], None]) -> None:
    """In turn, so that drift hits all alike."""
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
    """Seconds for one call, after a warm-up."""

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
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
