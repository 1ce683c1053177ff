"""Calls for `call_in_processes`. Most import no torch, so that their workers start at once."""

import os
import signal
import time
from pathlib import Path

from swin_dense.errors import DataError, Stopped, UserError
from swin_dense.messages import option
from swin_dense.training.engine.signals import StopRequest


def rank():
    return int(os.environ["RANK"])


def place(word):
    return word, rank(), os.environ["WORLD_SIZE"], option("nproc", 3)


def block(folder):
    """As a rank inside NCCL does: no signal handler runs, and no peer's death is noticed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(folder, f"pid {os.getpid()}").touch()
    time.sleep(600)


def fail(how, folder):
    """Rank 2 fails, rank 0 then complains of having lost it, and rank 1 hangs."""
    if rank() == 1:
        block(folder)
    while not [*Path(folder).glob("pid *")]:
        time.sleep(0.01)
    if rank() == 0:
        while not Path(folder, "failing").exists():
            time.sleep(0.01)
        time.sleep(0.3)
        raise RuntimeError("Connection closed by peer")
    Path(folder, "failing").touch()
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exits":
        os._exit(7)

    class Local(Exception):
        pass

    raise dict(mistake=DataError, bug=ZeroDivisionError, unpicklable=Local)[how]("the cause")


def refuse_late():
    if rank() == 0:
        time.sleep(0.7)
        raise DataError("the cause")
    raise UserError


def stop_in_good_order():
    with StopRequest() as stop:
        Path(os.environ["FOLDER"], str(rank())).touch()
        while len(os.listdir(os.environ["FOLDER"])) < 2:  # noqa: PTH208
            time.sleep(0.01)
        if rank() == 0:
            os.kill(os.getppid(), signal.SIGTERM)
        while not stop.signal:
            time.sleep(0.01)
    raise Stopped(stop.signal, "" if rank() else "saved")
