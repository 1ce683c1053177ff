"""Hooks that make things go wrong on cue. Runs import them through `custom_imports`."""

import os
import resource
import signal
import time

import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS


@HOOKS.register_module()
class Fault(Hook):
    """Does `what` on process `rank`, before each of `steps`."""

    def __init__(self, what, steps, rank=0):
        self.what, self.steps, self.rank = what, steps, rank

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 in self.steps and get_rank() == self.rank:
            getattr(self, self.what)(runner, data_batch)

    def signal_in_validation(self, runner, batch):
        self.before_val_iter = lambda *_, **__: signal.raise_signal(signal.SIGTERM)

    def terminate(self, runner, batch):
        signal.raise_signal(signal.SIGTERM)

    def kill(self, runner, batch):
        os.kill(os.getpid(), signal.SIGKILL)

    def crash(self, runner, batch):
        raise ZeroDivisionError("the planted fault")

    def nan(self, runner, batch):
        batch["inputs"] = [image.float() * torch.nan for image in batch["inputs"]]

    def exhaust_memory(self, runner, batch):
        torch.empty(2**50)

    def fill_disk(self, runner, batch):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    def await_signal(self, runner, batch):
        print(f"waiting in {os.getpid()}", flush=True)
        deadline = time.monotonic() + 120
        while not runner.stop_request.signal and time.monotonic() < deadline:
            time.sleep(0.01)


@HOOKS.register_module()
class Step(Hook):
    """Tells metrics which step is being validated."""

    def before_val(self, runner):
        runner.message_hub.update_info("step", runner.iter)


@TRANSFORMS.register_module()
class Announce:
    def __call__(self, results):
        print("loading an image", flush=True)
        return results
