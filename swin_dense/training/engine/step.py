"""One optimizer step: accumulation, mixed precision, and no update that is not finite."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import all_gather_object, all_reduce, get_rank, get_world_size
from torch import Tensor, nn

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
    losses: dict[str, float]  # the mean over the step's batches and all processes
    stop_signal: int  # the same on all processes
    bad_images: list[str] | None  # None: the step was sound


class Stepper:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        waits_for_all = runner.distributed and not runner.cfg.get("find_unused_parameters")
        self._parameters = [*_outside_checkpointing(runner.model)] if waits_for_all else []
        self._statistics = running_statistics(runner.model)

    def __call__(self, batches: list[Any]) -> StepResult:
        runner, wrapper = self._runner, self._runner.optim_wrapper
        # OpenMMLab's own `accumulative_counts` counts each batch as an iteration.
        period = wrapper._accumulative_counts
        updates = (runner.iter + 1) % period == 0 or runner.iter + 1 == runner.max_iters
        statistics = [buffer.clone() for buffer in self._statistics]
        totals, faulty = self._add_gradients(batches, period, synchronise=updates)

        losses, stop_signal = self._agree(totals)
        finite_loss = math.isfinite(losses["loss"])
        sound = finite_loss
        if updates:
            overflow_is_normal = runner.precision.expects_overflows()
            sound = (self._update(finite_loss) or overflow_is_normal) and finite_loss
        if sound:
            return StepResult(losses, stop_signal, None)
        for buffer, before in zip(self._statistics, statistics, strict=True):
            buffer.copy_(before)
        images = _image_names(faulty if not finite_loss else batches)
        return StepResult(
            losses, stop_signal, [n for each in all_gather_object(images) for n in each]
        )

    def _add_gradients(
        self, batches: list[Any], period: int, synchronise: bool
    ) -> tuple[dict[str, Tensor], list[Any]]:
        """Returns the mean losses, and the batches whose loss was not finite."""
        runner = self._runner
        sizes = [len(batch["inputs"]) for batch in batches]
        totals: dict[str, Tensor] = {}
        faulty = []
        for position, (batch, size) in enumerate(zip(batches, sizes, strict=True)):
            reseed(runner.seed, STEP, runner.iter, position * get_world_size() + get_rank())
            share, last = size / sum(sizes), position + 1 == len(batches)
            backward = _Backward(
                runner.precision, share / period, synchronise and last, self._parameters
            )
            logged = runner.model.train_step(batch, optim_wrapper=backward)
            for key, value in logged.items():
                totals[key] = totals.get(key, 0) + share * value.detach().float()
            if not logged["loss"].isfinite():
                faulty.append(batch)
        return totals, faulty

    def _agree(self, losses: dict[str, Tensor]) -> tuple[dict[str, float], int]:
        """One exchange a step. The other terms may differ between processes, so they stay local."""
        signal = self._runner.stop_request.signal
        shared = torch.tensor([float(losses["loss"]), signal, signal > 0], device=get_device())
        all_reduce(shared)
        loss, signals, signalled = shared.tolist()
        values = {key: float(value) for key, value in losses.items()}
        return {**values, "loss": loss / get_world_size()}, round(signals / max(signalled, 1))

    def _update(self, finite_loss: bool) -> bool:
        """Step the optimizer if the gradients are finite, and return whether they were."""
        wrapper, scaler = self._runner.optim_wrapper, self._runner.precision.scaler
        scaler.unscale_(wrapper.optimizer)
        gradients = [p.grad for p in self._runner.model.parameters() if p.grad is not None]
        finite = finite_loss and bool(torch.stack(torch._foreach_norm(gradients)).isfinite().all())
        if finite:
            wrapper.step()
        scaler.update()
        wrapper.zero_grad()
        return finite


def _image_names(batches: list[Any]) -> list[str]:
    samples = (sample for batch in batches for sample in batch.get("data_samples") or ())
    return [str(sample.get("img_path", "an image without a path")) for sample in samples]
