"""Reading many files at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..progress import tracked

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK = 32


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """`work` on each item, in order. Decoders and file reads release the interpreter's lock."""
    chunks = [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        done = pool.map(lambda chunk: [work(item) for item in chunk], chunks)
        yield from tracked((result for chunk in done for result in chunk), label, len(items))
    finally:
        pool.shutdown(cancel_futures=True)
