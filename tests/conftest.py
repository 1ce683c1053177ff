import gc
import os
import signal
from functools import cache, partial

import pytest

from tests.support.command import ForkedCommandLine, run_python
from tests.support.tiny import RECIPES, Trained, write_class_folders, write_tiny_config

# The suite runs one process per core, on models too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A shell's background job ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # mmengine collects for each dataset, and would walk all of the imports each time


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu:
        import torch

        for item in on_gpu:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))


@pytest.fixture(params=["default", "oneDNN"])
def matmul_library(request, monkeypatch):
    """Each of the CPU's two paths, whichever this processor would take."""
    import torch

    from swin_dense.ops import matmul

    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    dtypes = (torch.float32,) if request.param == "oneDNN" else ()
    monkeypatch.setattr(matmul, "_onednn_dtypes", lambda: dtypes)
    monkeypatch.setattr(matmul, "_is_intel", lambda: False)


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    """`cli("train", ..., ok=True)` runs a command; `cli.start(...)` leaves it running."""
    return ForkedCommandLine(tmp_path_factory.mktemp("cli"))


@pytest.fixture(scope="session")
def fresh_cli():
    """The same in a new interpreter."""
    return partial(run_python, "-m", "swin_dense")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """8 training and 5 validation images of 64x80 with instance masks. Do not change them."""
    from swin_dense.demo.shapes import write_shapes

    return write_shapes(tmp_path_factory.mktemp("shapes"), train=8, val=5, side=64)


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    """`tiny_config("mask_rcnn_swin_t_coco")` is the path of that config, slimmed."""
    return cache(partial(write_tiny_config, folder=tmp_path_factory.mktemp("configs")))


@pytest.fixture(scope="session")
def trained(cli, shapes, tiny_config, tmp_path_factory):
    """`trained(task)` is a run of six steps at --image-size 64. Do not change its files."""

    @cache
    def train(task):
        config, folder = tiny_config(RECIPES[task]), tmp_path_factory.mktemp(task)
        data = write_class_folders(folder / "data") if task == "classification" else shapes
        flags = ["--iters", 6, "--batch-size", 2, "--image-size", 64, "--lr", 1e-3, "--seed", 0]
        done = cli("train", config, "--data", data, "--work-dir", folder / "run", *flags)
        return Trained(config, data, folder / "run", done.output)

    return train
