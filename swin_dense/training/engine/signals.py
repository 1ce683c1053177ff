"""SIGTERM and Ctrl-C ask for a checkpoint at the end of the step, instead of killing the run."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_log = logging.getLogger("swin_dense")

_STOPPING = (signal.SIGTERM, signal.SIGINT)
_ECHO_SECONDS = 2  # a launcher passes on the signal that the whole group has just had


class StopRequest:
    """While entered, `signal` is the number of the stopping signal that has arrived, or 0."""

    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _STOPPING}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            if number == signal.SIGINT:
                _log.info("Stopping after this step. Ctrl-C again stops at once, without saving.")
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt


def start_worker(upstream_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Terminals and schedulers signal loader workers too. They must outlive the last step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    if upstream_init:
        upstream_init(worker_id)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGTERM}, 0.5)
        if received and received.si_pid == parent:
            break
    os._exit(0)
