"""One optimizer step: accumulation, mixed precision, and no update that is not finite.

The host does not wait for the device here. Whether the update is skipped is decided on the device,
and the losses are downloaded in the background, to be read after the next step is launched.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from mmengine.dist import all_reduce, get_rank, get_world_size
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...backbone import SwinDense
from ...errors import ConfigError
from ...messages import option
from ...openmmlab.muon import MuonAdamW
from ...ops.devices import HALF_DTYPES, autocast
from .batches import STEP, reseed


class Precision:
    """Mixed precision on any device. mmengine's `AmpOptimWrapper` insists on a GPU."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self.dtype = HALF_DTYPES.get(name, torch.float32)
        self.scaler: Any
        if hasattr(torch.amp, "GradScaler"):
            self.scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")
        elif name == "fp16" and device.type != "cuda":
            raise ConfigError(f"fp16 on {device} needs torch 2.3. Use {option('amp', 'bf16')}.")
        else:
            self.scaler = torch.cuda.amp.GradScaler(enabled=name == "fp16")

    def autocast(self) -> contextlib.AbstractContextManager:
        return autocast(self._device, self._name)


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
class _GradientAccumulator:
    """Stands in for the optimizer wrapper in a model's `train_step`, and only adds up gradients."""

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


class StepResult(Mapping[str, float]):
    """A step's losses by name, as hooks expect them. The first look waits for the device.

    Each is the mean over the step's batches, and `loss` is also the mean over all ranks.
    """

    def __init__(
        self, logs: list[dict], totals: dict, shares: list[float], images: list[list[str]]
    ) -> None:
        self._names = [list(log) for log in (*logs, totals)]
        self._shares, self._images = shares, images
        values = (value for log in (*logs, totals) for value in log.values())
        self._packed = torch.stack([value.to(totals["loss"]).reshape(()) for value in values])
        self._downloaded = None
        if self._packed.is_cuda:  # `tolist` on the GPU's tensor would wait for later steps too
            self._packed = self._packed.to("cpu", non_blocking=True)
            self._downloaded = torch.cuda.current_stream().record_event()

    @cached_property
    def _numbers(self) -> list[dict[str, float]]:
        """What the model logged for each batch, and then the totals."""
        if self._downloaded:
            self._downloaded.synchronize()
        values = iter(self._packed.tolist())
        return [{name: next(values) for name in names} for names in self._names]

    @cached_property
    def _losses(self) -> dict[str, float]:
        *logs, totals = self._numbers
        losses: dict[str, float] = {}
        for log, share in zip(logs, self._shares, strict=True):
            losses |= {name: losses.get(name, 0) + share * value for name, value in log.items()}
        losses["loss"] = totals["loss"] / get_world_size()
        if math.isfinite(totals["loss"] + totals.get("grad_norm", math.nan)):
            losses["grad_norm"] = totals["grad_norm"]
        return losses

    def __getitem__(self, name: str) -> float:
        return self._losses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._losses)

    def __len__(self) -> int:
        return len(self._losses)

    @property
    def stop_signal(self) -> int:
        """The signal that any rank had received by the end of this step, or 0."""
        totals = self._numbers[-1]
        return round(totals["signals"] / max(totals["ranks_signalled"], 1))

    @property
    def failed(self) -> bool:
        """Whether the loss or the gradient was not finite. All ranks agree on it."""
        return bool(self._numbers[-1]["failed"])

    def suspect_images(self) -> list[str]:
        """This rank's images whose loss was not finite, or all of them if only the gradient was."""
        *logs, totals = self._numbers
        return [
            name
            for log, names in zip(logs, self._images, strict=True)
            if math.isfinite(totals["loss"]) or not math.isfinite(log["loss"])
            for name in names
        ]


class Stepper:
    """Launches one step for each call."""

    def __init__(self, runner: Any) -> None:
        self._runner, wrapper = runner, runner.optim_wrapper
        needs_all_gradients = runner.distributed and not runner.cfg.get("find_unused_parameters")
        self._tied = [*_outside_checkpointing(runner.model)] if needs_all_gradients else []
        flat = [buffer.view(-1) for buffer in running_statistics(runner.model)]
        self._statistics = [[b for b in flat if b.dtype == d] for d in {b.dtype for b in flat}]
        self._clipping = None  # we clip, because the wrapper would wait to log the norm
        if wrapper.clip_grad_kwargs and wrapper.grad_name == "grad_norm":
            self._clipping, wrapper.clip_grad_kwargs = wrapper.clip_grad_kwargs, None
        self._fused = _can_fuse(wrapper.optimizer, runner.device)
        if self._fused:
            _lay_out_for_fusing(wrapper.optimizer)

    def __call__(self, batches: list[Any]) -> StepResult:
        runner, scaler = self._runner, self._runner.precision.scaler
        # OpenMMLab's own `accumulative_counts` counts each batch as an iteration.
        period = runner.optim_wrapper._accumulative_counts
        updates = (runner.iter + 1) % period == 0 or runner.iter + 1 == runner.max_iters
        sizes = [len(batch["inputs"]) for batch in batches]
        shares = [size / sum(sizes) for size in sizes]
        statistics = [torch.cat(buffers) for buffers in self._statistics]

        logs = self._add_gradients(batches, [share / period for share in shares], updates)
        totals = self._sum_over_ranks(logs, shares)
        failed = bad_loss = ~totals["loss"].isfinite()
        if updates:
            totals["grad_norm"] = self._gradient_norm()
            failed = skip = bad_loss | ~totals["grad_norm"].isfinite()
            if scaler.is_enabled():
                # The scaler finds its scale by overflowing. Below 1, the scale is not the cause.
                failed = bad_loss | (skip & (scaler.scale(torch.ones_like(totals["loss"])) < 1))
            self._update_unless(skip)
        for buffers, before in zip(self._statistics, statistics, strict=True):
            kept = torch.where(failed, before, torch.cat(buffers))
            torch._foreach_copy_(buffers, kept.split([*map(len, buffers)]))
        return StepResult(logs, dict(totals, failed=failed), shares, [*map(_image_names, batches)])

    def _add_gradients(self, batches: list[Any], shares: list[float], updates: bool) -> list[dict]:
        """Returns what the model logs for each batch."""
        runner, logs = self._runner, []
        for position, (batch, share) in enumerate(zip(batches, shares, strict=True)):
            reseed(runner.seed, STEP, runner.iter, position * get_world_size() + get_rank())
            synchronise = updates and position + 1 == len(batches)
            accumulator = _GradientAccumulator(runner.precision, share, synchronise, self._tied)
            log = runner.model.train_step(batch, optim_wrapper=accumulator)
            logs.append({key: value.detach() for key, value in log.items()})
        return logs

    def _sum_over_ranks(self, logs: list[dict], shares: list[float]) -> dict[str, Tensor]:
        """The loss and the stop signals. The loss's terms may differ by rank, and stay local."""
        loss: Any = sum(log["loss"].float() * s for log, s in zip(logs, shares, strict=True))
        signal = self._runner.stop_request.signal
        sums = torch.stack([loss, *(loss.new_full((), value) for value in (signal, signal > 0))])
        all_reduce(sums)
        return dict(zip(("loss", "signals", "ranks_signalled"), sums, strict=True))

    def _gradient_norm(self) -> Tensor:
        """Unscales the gradients and, if the config says so, clips them."""
        optimizer = self._runner.optim_wrapper.optimizer
        self._runner.precision.scaler.unscale_(optimizer)
        groups = optimizer.param_groups
        reached = [p for group in groups for p in group["params"] if p.grad is not None]
        if self._clipping or not hasattr(nn.utils, "get_total_norm"):  # torch 2.6
            return nn.utils.clip_grad_norm_(reached, **(self._clipping or {"max_norm": math.inf}))
        return nn.utils.get_total_norm([parameter.grad for parameter in reached])

    def _update_unless(self, skip: Tensor) -> None:
        wrapper = self._runner.optim_wrapper
        if self._fused:
            wrapper.optimizer.found_inf = skip.float()  # the kernel then changes nothing
            with merged_groups(wrapper.optimizer, fused=True):
                wrapper.step()
        elif not skip:  # any other optimizer makes the host wait here
            with merged_groups(wrapper.optimizer):
                wrapper.step()
        self._runner.precision.scaler.update()
        wrapper.zero_grad()


def _can_fuse(optimizer: Optimizer, device: torch.device) -> bool:
    """Not SGD, whose fused form leaves its momentum uninitialised if the first step is skipped."""
    # Older kernels refuse the strides of a 1x1 convolution's channels-last gradient.
    has_kernel = torch.__version__ >= "2.6" and device.type not in ("mps", "xpu")
    declined = optimizer.defaults.get("fused") is False or optimizer.defaults.get("foreach")
    return type(optimizer) in (Adam, AdamW, MuonAdamW) and has_kernel and not declined


def _lay_out_for_fusing(optimizer: Optimizer) -> None:
    """The fused kernel needs a resumed run's state on each parameter's device, with its strides."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            like = parameter.new_empty((), dtype=torch.float32) if name == "step" else parameter
            state[name] = torch.empty_like(like).copy_(value)


@contextlib.contextmanager
def merged_groups(optimizer: Optimizer, **overrides: Any) -> Iterator[None]:
    """mmengine gives each parameter a group of its own, and torch launches kernels for each group.

    Only the update sees groups with equal settings as one, and sees the `overrides`. Schedulers and
    checkpoints keep mmengine's groups, so a run can resume on any device and under any runner.
    """
    groups = optimizer.param_groups
    settings: list[dict[str, Any]] = []
    members: list[list[Tensor]] = []
    if type(optimizer) in (SGD, Adam, AdamW, MuonAdamW):  # others may keep state in their groups
        for group in groups:
            if (own := dict(group, params=None, **overrides)) not in settings:
                settings.append(own)
                members.append([])
            members[settings.index(own)] += group["params"]
        optimizer.param_groups = [dict(s, params=p) for s, p in zip(settings, members, strict=True)]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def _image_names(batch: Any) -> list[str]:
    samples = batch.get("data_samples") or ()
    return [str(sample.get("img_path", "an image without a path")) for sample in samples]
