"""How far a long job is: a bar in a terminal or notebook, log lines when redirected."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_log = logging.getLogger("swin_dense")
_BAR = "{desc} {bar} {n_fmt}/{total_fmt}{postfix}, {remaining} left"
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Shown only where the `swin_dense` logger shows INFO. Use it as a context manager."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._first, self._total = label, done, total
        self._started = self._printed = time.monotonic()
        interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=label,
            initial=done,
            total=total,
            disable=not (interactive and _log.isEnabledFor(logging.INFO)),
            leave=False,
            delay=0.5,
            smoothing=0.05,
            dynamic_ncols=True,
            bar_format=_BAR,
        )

    def show(self, done: float, note: str = "", *, line: bool | None = None) -> None:
        """`done` may hold a fraction of an item. `line` overrides when a log line is due."""
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(int(done) - self._bar.n)
        elif line or (line is None and now - self._printed > _SECONDS_BETWEEN_LINES):
            self._printed = now
            pace = (now - self._started) / ((done - self._first) or 1)
            left = timedelta(seconds=round(pace * max(0, self._total - done)))
            parts = (f"{self._label} {int(done)}/{self._total}", note, f"{left} left")
            _log.info("  ".join(filter(None, parts)))

    def close(self) -> None:
        self._bar.close()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tracked(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    with Progress(label, total) as progress:
        for done, item in enumerate(items, 1):
            yield item
            progress.show(done)
