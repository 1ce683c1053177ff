"""`nproc`: one call, made in several processes on this machine, which end together.

torchrun's agent cannot do this. It must own the main thread and its signals. And when one rank
fails, it kills the others after 30 seconds and reports their deaths as the cause.
"""

import contextlib
import copyreg
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import Stopped, TrainingError, UserError
from ..messages import on_command_line, option, options_as_flags
from ..outputs import atomic_file
from .engine.signals import StopRequest, end_with_parent

Result = TypeVar("Result")

_SECONDS_TO_SAVE = 120  # after a signal
_SECONDS_TO_FOLLOW = 5  # after a failure. NCCL's survivors never notice it, and are killed
_POLL_SECONDS = 0.1


class WorkerTraceback(Exception):
    """The `__cause__` of a worker's error."""


@dataclass
class _Worker:
    process: subprocess.Popen
    rank: int
    folder: Path  # where it leaves RANK.done or RANK.failed

    def file(self, outcome: str) -> Path:
        return self.folder / f"{self.rank}.{outcome}"

    def failed(self) -> bool:
        return self.file("failed").exists()

    def died(self) -> bool:
        return self.process.poll() is not None and not (self.failed() or self.file("done").exists())


def call_in_processes(nproc: int, function: Callable[..., Result], *args: Any) -> Result:
    """Return rank 0's result, or raise the failure that came first. The call must pickle."""
    with tempfile.TemporaryDirectory(prefix="swin-dense-") as name, StopRequest() as stop:
        folder, shared = Path(name), _environment(nproc)
        (folder / "call").write_bytes(pickle.dumps((function, args, on_command_line())))
        workers: list[_Worker] = []
        try:
            for rank in range(nproc):
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, name],
                    env=dict(shared, RANK=str(rank), LOCAL_RANK=str(rank)),
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C reaches them once, through this process
                )
                workers.append(_Worker(process, rank, folder))
            _wait(workers, stop)
            _raise_first_failure(workers, stop.signal)
            return pickle.loads(workers[0].file("done").read_bytes())
        finally:
            for worker in workers:
                worker.process.kill()
                worker.process.wait()


def _environment(nproc: int) -> dict[str, str]:
    import torch

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, port = probe.getsockname()
    return dict(
        {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // nproc)), **os.environ},
        WORLD_SIZE=str(nproc),
        LOCAL_WORLD_SIZE=str(nproc),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        PYTHONPATH=os.pathsep.join(map(str, sys.path)),
    )


def _wait(workers: list[_Worker], stop: StopRequest) -> None:
    deadline, forwarded = math.inf, False
    while any(w.process.poll() is None for w in workers) and time.monotonic() < deadline:
        if stop.signal and not forwarded:
            for worker in workers:
                worker.process.send_signal(stop.signal)
            deadline, forwarded = min(deadline, time.monotonic() + _SECONDS_TO_SAVE), True
        if any(worker.failed() or worker.died() for worker in workers):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)
        time.sleep(_POLL_SECONDS)


def _raise_first_failure(workers: list[_Worker], stop_signal: int) -> None:
    """A rank that died without a report is the cause. The others only report losing it."""
    dead = next(filter(_Worker.died, workers), None)
    reports = [pickle.loads(w.file("failed").read_bytes()) for w in workers if w.failed()]
    if reports and not dead:
        _, rank, pickled, text, trace = min(reports)
        error: BaseException = RuntimeError(text)
        with contextlib.suppress(Exception):  # its class may not be importable here
            error = pickle.loads(pickled)
        raise error from WorkerTraceback(f"in rank {rank}\n{trace}")
    if stop_signal and (dead or not workers[0].file("done").exists()):
        raise KeyboardInterrupt if stop_signal == signal.SIGINT else Stopped(stop_signal)
    if dead:
        status = dead.process.returncode
        cause = f"exited with status {status}."
        if status < 0:
            cause = f"was ended by {signal.Signals(-status).name}."
        if cause.endswith("SIGKILL."):
            cause += f" If memory ran out, lower {option('batch_size')} or {option('nproc')}."
        raise TrainingError(
            f"Rank {dead.rank} {cause} {option('resume', True)} resumes from the last checkpoint."
        )


def _work(folder: Path) -> None:
    rank = int(os.environ["RANK"])
    end_with_parent()
    outcome, content = "done", None
    try:
        function, args, as_flags = pickle.loads((folder / "call").read_bytes())
        with options_as_flags() if as_flags else contextlib.nullcontext():
            result = function(*args)
        content = None if rank else result
    except BaseException as error:
        # A `UserError` without a message is one that rank 0 reports.
        if not (rank and isinstance(error, UserError) and not str(error)):
            text = f"{type(error).__name__}: {error}"
            content = time.monotonic(), rank, _pickled(error), text, traceback.format_exc()
            outcome = "failed"
    with atomic_file(folder / f"{rank}.{outcome}") as file:
        pickle.dump(content, file)


def _pickled(error: BaseException) -> bytes:
    copyreg.pickle(Stopped, lambda stop: (Stopped, (stop.signal, str(stop))))
    try:
        return pickle.dumps(error)
    except Exception:
        return b""


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
