"""Joining the other processes of a job, and work that only one of them does."""

import atexit
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
from mmengine.dist import broadcast_object_list, is_main_process
from torch import distributed

from ..errors import ConfigError, UserError
from ..messages import option
from ..ops.devices import choose_device, cuda_problem
from .engine.signals import end_with_parent, handling

Result = TypeVar("Result")

# Where each launcher puts the rank, the number of processes and the rank on this node.
_VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}
_STARTERS = {"pytorch": "torchrun", "slurm": "srun", "mpi": "mpirun"}
_TIMEOUT = timedelta(hours=1)  # the others wait while rank 0 checks the data or scores


@contextlib.contextmanager
def join_process_group(launcher: str, device: str | None = None) -> Iterator[None]:
    """Connect the job's processes: over NCCL between GPUs, and over gloo between CPUs.

    The group lasts until the process ends: a second one would read the first's addresses from
    torchrun's store.
    """
    if launcher == "none":
        yield
        return
    _export_rank_variables(launcher)
    own = _device_of_rank(device)
    if own.type == "cuda":
        os.environ["LOCAL_RANK"] = str(own.index)  # mmengine gives this to DDP as the device
        torch.cuda.set_device(own)
    if not distributed.is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            end_with_parent()
        backend = "nccl" if own.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_TIMEOUT)
    atexit.unregister(_leave_process_group)  # after a failure, it would wait for the other ranks
    yield
    distributed.barrier()  # rank 0 may still be writing the report
    atexit.register(_leave_process_group)


def _device_of_rank(asked: str | None) -> torch.device:
    if asked is None:  # as `choose_device` does, whose warning the run gives later
        asked = "cuda" if torch.cuda.is_available() and not cuda_problem() else "cpu"
    if int(os.environ["WORLD_SIZE"]) > 1 and asked not in ("cpu", "cuda"):
        raise ConfigError(
            f"{option('device', asked)} cannot be shared by several processes. Give cuda or cpu, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    device = choose_device(asked)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda" and ranks > (gpus := torch.cuda.device_count()):
        raise ConfigError(
            f"{ranks} processes need a GPU each, and this machine has {gpus}. "
            f"Lower {option('nproc')}, or torchrun's --nproc-per-node."
        )
    return device


def _leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """Every rank gets the result. An error is shown by rank 0 alone."""
    outcome: list[Any] = [None, False]
    if is_main_process():
        try:
            outcome[0] = work()
        except Exception:
            broadcast_object_list([None, True])
            raise
    # Python's own handler would not run until the wait is over.
    with handling({} if is_main_process() else {signal.SIGINT: signal.SIG_DFL}):
        broadcast_object_list(outcome)
    result, failed = outcome
    if failed:
        raise UserError
    return result


def _export_rank_variables(launcher: str) -> None:
    if missing := [name for name in _VARIABLES[launcher] if name not in os.environ]:
        raise ConfigError(
            f"{option('launcher', launcher)} is for processes that {_STARTERS[launcher]} starts, "
            f"and {missing[0]} is not set. On one machine, {option('nproc')} starts them."
        )
    for ours, theirs in zip(_VARIABLES["pytorch"], _VARIABLES[launcher], strict=True):
        os.environ[ours] = os.environ[theirs]
    if launcher == "slurm":
        job = int(os.environ.get("SLURM_JOB_ID", 0))
        os.environ.setdefault("MASTER_PORT", str(20000 + job % 10000))  # jobs may share a node
        if "MASTER_ADDR" not in os.environ:
            command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    os.environ.setdefault("MASTER_PORT", "29500")
    if "MASTER_ADDR" not in os.environ:
        raise ConfigError("Set MASTER_ADDR to the first node's name or address.")
