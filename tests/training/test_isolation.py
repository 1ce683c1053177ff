import logging
import multiprocessing
import os
import random
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import psutil
import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer

from swin_dense.training.engine.runner import DenseRunner
from swin_dense.training.isolation import isolated
from tests.training.engine.toy import toy_config


def process_state():
    singletons = (MMLogger, MessageHub, Visualizer, DefaultScope)
    return dict(
        signals=[signal.getsignal(number) for number in sorted(signal.valid_signals())],
        singletons=[list(kind._instance_dict.items()) for kind in singletons],
        logging=(logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        environment=dict(os.environ),
        start_method=multiprocessing.get_start_method(allow_none=True),
        threads=(cv2.getNumThreads(), torch.get_num_threads()),
        files=resource.getrlimit(resource.RLIMIT_NOFILE),
        cudnn=(torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        modes=(torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        random=(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().sum()),
        children=set(multiprocessing.active_children()),
    )


def train(folder, **changes):
    cfg = toy_config(folder, **changes)
    cfg.train_dataloader.update(num_workers=1, persistent_workers=True)
    cfg.env_cfg = dict(
        cudnn_benchmark=True, mp_cfg=dict(opencv_num_threads=5), resource_limit=2**20
    )
    with isolated():
        os.environ["SET_BY_A_LIBRARY"] = "1"
        runner = DenseRunner.from_cfg(cfg)
        runner.train()
    return runner


def test_runs_leave_the_process_as_they_found_it(tmp_path):
    users = Visualizer.get_instance("visualizer")
    try:
        with torch.no_grad():
            before = process_state()
            first = train(tmp_path / "first", randomness=dict(seed=None, deterministic=True))
            with pytest.raises(
                ZeroDivisionError
            ) as caught:  # its frames are kept, as in a notebook
                train(tmp_path / "failed", fault=("crash", [2]))
            with ThreadPoolExecutor() as pool:
                others = list(pool.map(train, [tmp_path / "second", tmp_path / "third"]))
            unseeded = train(tmp_path / "fourth", randomness=dict(seed=None))
            assert process_state() == before, caught
    finally:
        del Visualizer._instance_dict["visualizer"]
    assert first.visualizer is not users and first.seed != unseeded.seed
    assert others[0].metrics["score"] == others[1].metrics["score"]
    for name in ("first", "second", "third"):  # each has its own log, though all began at once
        (log,) = tmp_path.glob(f"{name}/*/*.log")
        assert log.read_text().count("Checkpoints will be saved") == 1
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
