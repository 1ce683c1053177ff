"""Keeps a model busy: threads prepare its inputs, and those of one size share a batch."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Out = TypeVar("Out")

LOOK_AHEAD = 4  # an item waits for others of its size during at most this many batches
_THREADS = min(4, max(1, (os.cpu_count() or 1) // 2))


def ahead(work: Callable[[Item], Out], items: Iterable[Item], depth: int) -> Iterator[Out]:
    """`map(work, items)`, up to `depth` items ahead. `items` is read in the caller's thread."""
    pool = ThreadPoolExecutor(min(depth, _THREADS), thread_name_prefix="swin-dense")
    running: deque[Future[Out]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_batches(
    run: Callable[[Sequence[Item]], Iterable[Out]],
    items: Iterable[Item],
    key: Callable[[Item], Hashable],
    batch_size: int,
) -> Iterator[Out]:
    """One output for each item, from runs on up to `batch_size` items that have one `key`."""
    waiting: dict[Hashable, dict[int, Item]] = {}  # the batch of the earliest item comes first
    done: dict[int, Out] = {}
    given = 0

    def flush(chosen: Hashable) -> Iterator[Out]:
        nonlocal given
        batch = waiting.pop(chosen)
        done.update(zip(batch, run(list(batch.values())), strict=True))
        while given in done:
            given += 1
            yield done.pop(given - 1)

    for number, item in enumerate(items):
        batch = waiting.setdefault(key(item), {})
        batch[number] = item
        if len(batch) == batch_size:
            yield from flush(key(item))
        if number - given >= LOOK_AHEAD * batch_size:
            yield from flush(next(iter(waiting)))
    while waiting:
        yield from flush(next(iter(waiting)))
