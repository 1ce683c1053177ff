"""SIGTERM and Ctrl-C ask for a checkpoint at the end of the step, instead of killing the run."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_log = logging.getLogger("swin_dense")

_ECHO_SECONDS = 2  # a launcher passes on the signal that the whole group has just had


@contextmanager
def handling(handlers: Mapping[int, Any]) -> Iterator[None]:
    """Install these handlers within the block. Only the main thread can, so others do nothing."""
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    before = {number: signal.getsignal(number) for number in handlers}
    try:
        _install(handlers)
        yield
    finally:
        _install(before)


def _install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        if handler is not None and handler is not signal.getsignal(number):  # None: set in C
            signal.signal(number, handler)


class StopRequest(ExitStack):
    """While entered, `signal` is the number of the stopping signal that has arrived, or 0."""

    def __init__(self, on_ctrl_c: str = "") -> None:
        super().__init__()
        self.signal, self._since, self._on_ctrl_c = 0, 0.0, on_ctrl_c

    def __enter__(self) -> "StopRequest":
        self.enter_context(handling({signal.SIGTERM: self._note, signal.SIGINT: self._note}))
        return self

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            if number == signal.SIGINT and self._on_ctrl_c:
                _log.info(self._on_ctrl_c)
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt


def obey_only_the_parent() -> None:
    """Terminals and schedulers signal loader workers too. They must outlive the last step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        end_with_parent(_sigterm_from)


def _sigterm_from(parent: int) -> bool:
    received = signal.sigtimedwait({signal.SIGTERM}, 0.5)
    return received is not None and received.si_pid == parent


def end_with_parent(told_by: Callable[[int], object] = lambda _: time.sleep(0.5)) -> None:
    """Exit once the parent is gone, since a parent that is killed cannot stop its children.

    `told_by(parent)` waits for a moment, and returns true if the parent has asked for the exit.
    """
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent and not told_by(parent):
            pass
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
