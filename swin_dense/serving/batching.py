"""A queue of images between the server's requests and the one thread that runs the model."""

import ctypes
import platform
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ..inference.predictor import Predictor
from ..results import Result

# glibc keeps freed memory in a heap for each thread. With images of many sizes those heaps fill
# with gaps, and the process grows although it holds no more, unless the gaps are given back.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_IMAGES_BETWEEN_TRIMS = 32


@dataclass(eq=False)
class _Job:
    image: bytes
    keywords: dict[str, Any]  # for `Predictor.predict`
    future: Future[Result] = field(default_factory=Future)


class Batcher:
    """Runs the images that have arrived while the model was busy, in batches.

    No image waits for a batch to fill, so a lone request is answered as quickly as by `Predictor`.
    """

    def __init__(self, predictor: Predictor, batch_size: int) -> None:
        self.predictor, self._batch_size = predictor, batch_size
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._answered = 0

    def submit(self, image: bytes, **keywords: Any) -> Future[Result]:
        """Queues an image file's content. Cancelling the future takes it out of the queue."""
        job = _Job(image, keywords)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        job.future.add_done_callback(self._drop_if_cancelled)
        return job.future

    def close(self) -> None:
        """Makes `run` return once the queue is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        """Works through the queue in the calling thread until it is closed."""
        while True:
            with self._changed:
                # The timeout lets Ctrl-C through on Windows, where waiting cannot be interrupted.
                while not self._changed.wait_for(lambda: self._waiting or self._closed, 0.5):
                    pass
                if not self._waiting:
                    return
                keywords = self._waiting[0].keywords
            self._predict(self._take_jobs(keywords), keywords)

    def _take_jobs(self, keywords: dict[str, Any]) -> Iterator[_Job]:
        """Yields from the front of the queue until it is empty or a job has other keywords."""
        while True:
            with self._changed:
                if not self._waiting or self._waiting[0].keywords != keywords:
                    return
                job = self._waiting.popleft()
            if job.future.set_running_or_notify_cancel():
                yield job

    def _predict(self, jobs: Iterator[_Job], keywords: dict[str, Any]) -> None:
        """`Predictor` decodes the next images while the model runs, and answers in order."""
        started: deque[_Job] = deque()

        def images() -> Iterator[bytes]:
            for job in jobs:
                started.append(job)
                yield job.image

        def on_error(_: str, error: Exception) -> None:
            started.popleft().future.set_exception(error)

        try:
            for result in self.predictor.predict(
                images(), batch_size=self._batch_size, on_error=on_error, **keywords
            ):
                started.popleft().future.set_result(result)
                del result  # It holds the image's pixels.
                self._answered += 1
                if _GLIBC and self._answered % _IMAGES_BETWEEN_TRIMS == 0:
                    _GLIBC.malloc_trim(0)
        except Exception as error:
            # The error's frames hold the batch's tensors, and memory may be what ran out.
            failure = error.with_traceback(None) if len(started) > 1 else error
        else:
            return
        if len(started) > 1:  # One image must not fail those that came with it.
            while started:
                self._predict(iter([started.popleft()]), keywords)
        elif job := started.pop() if started else next(jobs, None):
            job.future.set_exception(failure)

    def _drop_if_cancelled(self, future: Future[Result]) -> None:
        if future.cancelled():
            with self._changed:
                self._waiting = deque(job for job in self._waiting if job.future is not future)
