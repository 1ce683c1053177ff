"""mmengine's Runner assumes that it owns the process. This gives the process back afterwards."""

import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from mmengine.logging import MMLogger

from ..openmmlab.compat.threads import own_singletons
from .engine.signals import handling

_one_at_a_time = threading.RLock()  # runs seed the process's random generators


@contextmanager
def isolated() -> Iterator[None]:
    """What runs inside leaves no process-wide setting changed, and sees no earlier run's."""
    with _one_at_a_time, ExitStack() as stack:
        handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
        stack.enter_context(handling(handlers))  # torch's loader takes SIGCHLD
        stack.callback(_set_environment, dict(os.environ))
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        if sys.platform != "win32":
            import resource

            files = resource.RLIMIT_NOFILE
            stack.callback(resource.setrlimit, files, resource.getrlimit(files))
        stack.callback(logging.root.setLevel, logging.root.level)
        stack.callback(setattr, logging.root, "handlers", list(logging.root.handlers))

        for flag in ("benchmark", "deterministic"):
            stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        stack.callback(_set_determinism, torch.get_deterministic_debug_mode())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())

        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        np.random.seed()  # a run without a seed draws it from here, and the next must differ
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.enter_context(torch.random.fork_rng(range(gpus)))

        # mmengine finds them by name, and would hand this run an earlier run's visualizer.
        stack.enter_context(own_singletons())
        stack.callback(_close_log_files)
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_determinism(mode: int) -> None:
    if torch.get_deterministic_debug_mode() != mode:
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _close_log_files() -> None:
    for logger in MMLogger._instance_dict.values():
        for handler in logger.handlers:
            handler.close()
