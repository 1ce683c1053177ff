import logging
import multiprocessing
import os
import random
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import psutil
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import HOOKS, DefaultScope
from mmengine.visualization import Visualizer
from torch.nn.modules.module import register_module_module_registration_hook

import swin_dense
from swin_dense.training.engine.runner import DenseRunner
from swin_dense.training.isolation import isolated
from tests.training.engine.runs import assert_identical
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


@HOOKS.register_module(force=True)
class Meanwhile(Hook):
    """Calls `action` in the middle of a step, after the step has seeded the generators."""

    action = None

    def before_train(self, runner):
        runner.model.backbone.register_forward_pre_hook(lambda *_: Meanwhile.action())


def test_a_predictor_in_another_thread_neither_breaks_nor_changes_a_run(
    trained, tiny_config, shapes, tmp_path
):
    """A segmentor is half built while a detector takes a step, and each has its own scope."""
    checkpoint, image = trained("segmentation").work_dir, shapes / "val/val_001.png"
    alone = swin_dense.Predictor(checkpoint)(image).label_map
    building, stepped, jobs = threading.Event(), threading.Event(), []

    def pause(_parent, _name, layer):
        if (
            isinstance(layer, swin_dense.SwinDense)
            and threading.current_thread().name != "MainThread"
        ):
            building.set()
            assert stepped.wait(120)

    def interleave():
        if not jobs:
            jobs.append(pool.submit(lambda: swin_dense.Predictor(checkpoint)(image).label_map))
            assert building.wait(120), jobs[0].exception(0)
        else:
            stepped.set()
            jobs[0].result()

    settings = dict(data=shapes, iters=2, batch_size=2, image_size=64, seed=0, pretrained="none")
    settings.update(cfg_options=dict(custom_hooks=[dict(type="Meanwhile")]))
    with ThreadPoolExecutor() as pool, register_module_module_registration_hook(pause):
        for name, Meanwhile.action in dict(alone=lambda: None, beside=interleave).items():
            swin_dense.train(
                tiny_config("mask_rcnn_swin_t_coco"), work_dir=tmp_path / name, **settings
            )
    assert np.array_equal(jobs[0].result(), alone)
    assert_identical(tmp_path / "alone/iter_2.pth", tmp_path / "beside/iter_2.pth")
