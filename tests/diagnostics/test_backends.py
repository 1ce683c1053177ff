"""The CPU stands for a GPU, and `torch` with a planted fault for the Triton kernels."""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from swin_dense import SwinDense
from swin_dense.backbone import kernels, record
from swin_dense.diagnostics import backends, trial
from swin_dense.ops.modes import cpu_as_accelerator
from swin_dense.training.engine.backend import agree_on_backend

FORK = multiprocessing.get_context("fork")
NET = dict(embed_dims=16, depths=(2,), num_heads=(1,), window_size=2)


class Child(FORK.Process):
    """`Popen`'s interface on a fork, which inherits the fault and imports nothing."""

    def wait(self, seconds):
        self.join(seconds)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired("trial", seconds)
        return self.exitcode


def fail(error):
    raise error


FAULTS = {
    "none": lambda x: x,
    "slow": lambda x: x,
    "values": lambda x: x * 1.01,
    "inference": lambda x: x if torch.is_grad_enabled() else x * 1.01,
    "gradients": lambda x: x * 1.01 - x.detach() * 0.01,
    "nan": lambda x: x * torch.nan,
    "compiler": lambda x: fail(RuntimeError("Failed to find C compiler.\nMore")),
    "memory": lambda x: fail(RuntimeError("CUDA out of memory.")),
    "crash": lambda x: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda x: time.sleep(600),
}


@pytest.fixture
def plant(monkeypatch, tmp_path, caplog):
    """`plant(fault)` returns a function that counts the children started so far."""
    if torch.cuda.is_available():
        pytest.skip("with a GPU, autograd has threads that a fork lacks")
    monkeypatch.setenv("SWIN_DENSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(record, "_in_force", {})
    monkeypatch.setattr(kernels, "check_installed", lambda: None)
    monkeypatch.setattr(kernels, "check_device", lambda device: None)
    monkeypatch.setattr(backends, "_shape", lambda *_: (1, 8, 8))
    monkeypatch.setattr(backends, "UPSTREAM", "reference")
    monkeypatch.setattr(logging.getLogger("swin_dense"), "propagate", True)
    caplog.set_level(logging.INFO, "swin_dense")
    build = trial._build

    def start(folder):
        (tmp_path / f"started {folder.name}").touch()
        child = Child(target=trial.serve, args=(folder,))
        child.folder = folder
        child.start()
        return child

    def scripted_times(work, device):
        """No real clock decides: a net with the fault "slow" takes 4, `torch` 2, the kernels 1."""
        while True:
            work()
            yield work.args[0].cost

    monkeypatch.setattr(trial, "_start_child", start)
    monkeypatch.setattr(trial, "_samples", scripted_times)

    def plant(fault):
        def build_faulty(settings, contender, drop_path):
            net = build(settings, contender.replace("triton", "torch"), drop_path)
            net.cost = 2
            if contender == "triton":
                net.cost = 4 if fault == "slow" else 1
                net.register_forward_hook(lambda _, __, maps: [*map(FAULTS[fault], maps)])
            return net

        monkeypatch.setattr(trial, "_build", build_faulty)
        return lambda: len([*tmp_path.glob("started *")])

    with cpu_as_accelerator():
        yield plant


def start_a_run():
    """What `auto` then takes."""
    record._in_force.clear()
    net = SwinDense(**NET)
    agree_on_backend(nn.ModuleDict(dict(backbone=net)), torch.float32)
    return net.stages[0].blocks[0].attn.backend_for(torch.zeros(1, 2, 2, 16))


def the_record():
    return record.Key(torch.device("cpu"), torch.float32, SwinDense(**NET).workload).path


@pytest.mark.parametrize(
    ("fault", "backend", "words"),
    [
        ("none", "triton", "2.00x the speed of torch"),
        ("slow", "torch", "0.50x the speed of torch"),
        ("values", "torch", "level 0 is off by 1.0e-02"),
        ("inference", "torch", "inference level 0 is off by 1.0e-02"),
        ("gradients", "torch", "the gradient of"),
        ("nan", "torch", "off by inf"),
        ("compiler", "torch", "triton raised RuntimeError: Failed to find C compiler.)"),
        ("crash", "torch", "triton crashed with SIGKILL"),
    ],
)
def test_the_first_run_checks_and_later_ones_read(plant, caplog, fault, backend, words):
    children = plant(fault)
    for runs in (1, 2):
        assert start_a_run() == backend and children() == 1
        assert len(caplog.messages) == runs and words in caplog.messages[-1]
        assert caplog.messages[-1].startswith(f"Backend: {backend} (")


@pytest.mark.parametrize(("share", "culprit"), [(0.9, "triton"), (0.1, "the whole trial")])
def test_a_hanging_kernel_is_ended(plant, caplog, monkeypatch, share, culprit):
    """It is blamed, and recorded, if it has had more than half of the time."""
    plant("hang")
    wait, clock = Child.wait, [0.0]
    monkeypatch.setattr(trial, "time", SimpleNamespace(time=lambda: clock[0]))
    start = trial._start_child

    def start_later(folder):
        clock[0] = 55 * (1 - share)  # all that the child ever reads
        return start(folder)

    def time_is_up_in_the_kernel(child, seconds):
        notes = child.folder / "outcome"
        while not (notes.exists() and pickle.loads(notes.read_bytes()).busy_with == "triton"):
            assert child.is_alive() or clock[0] == 55
            time.sleep(0.01)
        clock[0] = 55
        return wait(child, 0.1 if seconds == 55 else seconds)

    monkeypatch.setattr(trial, "_start_child", start_later)
    monkeypatch.setattr(Child, "wait", time_is_up_in_the_kernel)
    before = multiprocessing.active_children()
    assert start_a_run() == "torch" and multiprocessing.active_children() == before
    (line,) = caplog.messages
    assert f"{culprit} did not finish in 55 s" in line
    assert the_record().exists() == (culprit == "triton")


def test_a_full_gpu_is_not_held_against_the_kernels(plant, caplog):
    plant("memory")
    assert start_a_run() == "torch" and len(caplog.messages) == 1
    assert not the_record().exists()


def test_a_cache_that_cannot_be_written_is_not_worth_a_check(plant, caplog, tmp_path):
    children = plant("none")
    (tmp_path / "cache").touch()  # permissions would not stop root
    assert start_a_run() == "torch" and not children()
    (line,) = caplog.messages
    assert "Cannot write" in line


def test_a_damaged_record_gives_torch_until_the_benchmark_replaces_it(plant, caplog):
    plant("none")
    the_record().parent.mkdir(parents=True)
    the_record().write_text('{"key"')
    assert start_a_run() == "torch"
    (line,) = caplog.messages
    assert "Cannot read" in line
    result = backends.benchmark(SwinDense(**NET), "cpu", ["fp32"])
    assert result.sound and "fp32: auto takes triton" in result.text
    assert "1000.0 ms (2.00x)" in result.text and start_a_run() == "triton"


def test_the_benchmark_times_the_others_after_a_crash(plant):
    plant("crash")
    result = backends.benchmark(SwinDense(**NET), "cpu", ["fp32"])
    rows = {line.split("|")[2].strip(): line for line in result.text.splitlines() if "|" in line}
    assert "2000.0 ms (1.00x)" in rows["torch"] and "failed" in rows["triton"]
    assert not result.sound and "auto takes torch (triton crashed with SIGKILL)" in result.text


@pytest.mark.parametrize(("fault", "backend"), [("none", "triton"), ("values", "torch")])
def test_each_node_checks_once_and_all_ranks_agree(plant, tmp_path, fault, backend):
    """Ranks 0 and 1 share a node. Rank 2's node has the fault."""

    def work(rank):
        plant(fault if rank == 2 else "none")
        socket.gethostname = lambda: f"node {rank // 2}"
        os.environ["SWIN_DENSE_CACHE"] = str(tmp_path / socket.gethostname())
        store = torch.distributed.FileStore(str(tmp_path / "store"), 3)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=3)
        (tmp_path / f"rank {rank}").write_text(start_a_run())

    ranks = [FORK.Process(target=work, args=(rank,)) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert [path.read_text() for path in tmp_path.glob("rank *")] == [backend] * 3
    assert plant("none")() == 2


def test_the_command_on_the_cpu(cli, tmp_path):
    """A real child, on V2, whose baseline needs no import of mmdet."""
    backbone = dict(NET, type="SwinDense", variant="v2")
    (tmp_path / "small.py").write_text(f"model = dict(backbone={backbone})")
    flags = ["--dtype", "bf16", "--image-size", 16, "--device", "cpu"]
    env = dict(SWIN_DENSE_CACHE=str(tmp_path / "cache"))
    output = cli("benchmark", tmp_path / "small.py", *flags, env=env).stdout
    (row,) = (line for line in output.splitlines() if "| torch" in line)
    value_error, gradient_error = map(float, row.split("|")[3:5])
    assert 0 < value_error < 0.05 and 0 < gradient_error < 0.5 and row.count("x)") == 2
    assert "auto takes torch" in output and not (tmp_path / "cache").exists()
    assert "Choose from" in cli("benchmark", "--device", "cuda:99", ok=False).stderr
