"""One optimizer step: accumulation, mixed precision, and no update that is not finite.

Beyond what the model itself needs, the host waits for the device once in a step.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce, get_rank, get_world_size
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...backbone import SwinDense
from .precision import Precision
from .seeding import STEP, reseed


class _TieToParameters(torch.autograd.Function):
    """Ties the loss to every parameter, so DDP does not hang on a batch with no objects."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (gradient, *[None] * ctx.count)


def _outside_checkpointing(module: nn.Module) -> Iterator[Tensor]:
    """Upstream's `with_cp` hides parameters in a nested backward pass, where DDP counts them."""
    if isinstance(module, SwinDense):
        yield from module.parameters()
    elif not getattr(module, "with_cp", False):
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _outside_checkpointing(child)


def running_statistics(model: nn.Module) -> list[Tensor]:
    norms = (module for module in model.modules() if hasattr(module, "track_running_stats"))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]


@dataclass
class _Backward:
    """What a model's `train_step` takes for the optimizer wrapper. It only adds up gradients."""

    precision: Precision
    share: float
    synchronise: bool
    parameters: list[Tensor]

    @contextlib.contextmanager
    def optim_context(self, model: Any) -> Iterator[None]:
        local = not self.synchronise and hasattr(model, "no_sync")
        with model.no_sync() if local else contextlib.nullcontext(), self.precision.autocast():
            yield

    def update_params(self, loss: Tensor) -> None:
        trainable = (parameter for parameter in self.parameters if parameter.requires_grad)
        loss = _TieToParameters.apply(loss.float() * self.share, *trainable)
        self.precision.scaler.scale(loss).backward()


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]  # the mean over the step's batches; `loss` also over all ranks
    stop_signal: int  # the same on all ranks
    bad_images: list[str] | None  # None: the step was sound


class Stepper:
    def __init__(self, runner: Any) -> None:
        self._runner, wrapper = runner, runner.optim_wrapper
        waits_for_all = runner.distributed and not runner.cfg.get("find_unused_parameters")
        self._tied = [*_outside_checkpointing(runner.model)] if waits_for_all else []
        flat = [buffer.view(-1) for buffer in running_statistics(runner.model)]
        self._statistics = [[b for b in flat if b.dtype == d] for d in {b.dtype for b in flat}]
        self._clipping = None  # taken over: the wrapper would compute the norm again, and wait
        if wrapper.clip_grad_kwargs and wrapper.grad_name == "grad_norm":
            self._clipping, wrapper.clip_grad_kwargs = wrapper.clip_grad_kwargs, None

    def __call__(self, batches: list[Any]) -> StepResult:
        runner = self._runner
        # OpenMMLab's own `accumulative_counts` counts each batch as an iteration.
        period = runner.optim_wrapper._accumulative_counts
        updates = (runner.iter + 1) % period == 0 or runner.iter + 1 == runner.max_iters
        sizes = [len(batch["inputs"]) for batch in batches]
        shares = [size / sum(sizes) for size in sizes]
        statistics = [torch.cat(buffers) for buffers in self._statistics]

        logs = self._add_gradients(batches, [share / period for share in shares], updates)
        norm = {"grad_norm": self._gradient_norm()} if updates else {}
        *logs, extra, shared = self._read([*logs, norm], shares)
        losses: dict[str, float] = {}
        for log, share in zip(logs, shares, strict=True):
            losses |= {key: losses.get(key, 0) + share * value for key, value in log.items()}
        losses["loss"] = shared["loss"] / get_world_size()
        stop_signal = round(shared["signals"] / max(shared["signalled"], 1))

        sound = finite_loss = math.isfinite(losses["loss"])
        if updates:
            finite = finite_loss and math.isfinite(extra["grad_norm"])
            sound = finite or (finite_loss and runner.precision.expects_overflows())
            losses |= extra if finite else {}
            self._update(finite)
        if sound:
            return StepResult(losses, stop_signal, None)
        for buffers, before in zip(self._statistics, statistics, strict=True):
            for buffer, part in zip(buffers, before.split([*map(len, buffers)]), strict=True):
                buffer.copy_(part)
        if not finite_loss:
            pairs = zip(batches, logs, strict=True)
            batches = [batch for batch, log in pairs if not math.isfinite(log["loss"])]
        names = all_gather_object(_image_names(batches))
        return StepResult(losses, stop_signal, [name for each in names for name in each])

    def _add_gradients(self, batches: list[Any], shares: list[float], updates: bool) -> list[dict]:
        """Returns what the model logs for each batch."""
        runner, logs = self._runner, []
        for position, (batch, share) in enumerate(zip(batches, shares, strict=True)):
            reseed(runner.seed, STEP, runner.iter, position * get_world_size() + get_rank())
            synchronise = updates and position + 1 == len(batches)
            backward = _Backward(runner.precision, share, synchronise, self._tied)
            log = runner.model.train_step(batch, optim_wrapper=backward)
            logs.append({key: value.detach() for key, value in log.items()})
        return logs

    def _gradient_norm(self) -> Tensor:
        """Unscales the gradients and, if the config says so, clips them."""
        optimizer = self._runner.optim_wrapper.optimizer
        self._runner.precision.scaler.unscale_(optimizer)
        groups = optimizer.param_groups
        reached = [p for group in groups for p in group["params"] if p.grad is not None]
        if self._clipping or not hasattr(nn.utils, "get_total_norm"):  # torch 2.6
            return nn.utils.clip_grad_norm_(reached, **(self._clipping or {"max_norm": math.inf}))
        return nn.utils.get_total_norm([parameter.grad for parameter in reached])

    def _read(self, logs: list[dict], shares: list[float]) -> list[dict]:
        """The logs as numbers, then the sums over all ranks, in one exchange and one download.

        The loss's terms may differ between ranks, so they stay local.
        """
        loss: Any = sum(log["loss"].float() * s for log, s in zip(logs, shares, strict=False))
        signal = self._runner.stop_request.signal
        signals, signalled = (loss.new_full((), value) for value in (signal, signal > 0))
        logs = [*logs, dict(loss=loss, signals=signals, signalled=signalled)]
        packed = torch.stack([x.to(loss).reshape(()) for log in logs for x in log.values()])
        all_reduce(packed[-3:])
        numbers = iter(packed.tolist())
        return [{key: next(numbers) for key in log} for log in logs]

    def _update(self, finite: bool) -> None:
        wrapper = self._runner.optim_wrapper
        if finite:
            with merged_groups(wrapper.optimizer):
                wrapper.step()
        self._runner.precision.scaler.update()
        wrapper.zero_grad()


@contextlib.contextmanager
def merged_groups(optimizer: Optimizer) -> Iterator[None]:
    """mmengine gives each parameter a group of its own, and torch launches kernels for each group.

    Schedulers and checkpoints keep those groups. Only the update sees the equal ones as one.
    """
    groups = optimizer.param_groups
    settings: list[dict[str, Any]] = []
    members: list[list[Tensor]] = []
    if type(optimizer) in (SGD, Adam, AdamW):  # others may keep state in their groups
        for group in groups:
            if (own := dict(group, params=None)) not in settings:
                settings.append(own)
                members.append([])
            members[settings.index(own)] += group["params"]
        optimizer.param_groups = [dict(s, params=p) for s, p in zip(settings, members, strict=True)]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def _image_names(batches: list[Any]) -> list[str]:
    samples = (sample for batch in batches for sample in batch.get("data_samples") or ())
    return [str(sample.get("img_path", "an image without a path")) for sample in samples]
