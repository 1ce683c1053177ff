"""The mock device stands for a GPU, and `torch` with a planted fault for the Triton kernels."""

import faulthandler
import logging
import multiprocessing
import os
import signal
import socket
import time
from tempfile import TemporaryFile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.backbone_counts import idle_kernels
from swin_dense import SwinDense
from swin_dense.backbone import kernels, record
from swin_dense.diagnostics import backends, trial
from swin_dense.training.engine.backend import agree_on_backend
from tests.support.device import DEVICE, on_device

FORK = multiprocessing.get_context("fork")
NET = dict(embed_dims=16, depths=(2,), num_heads=(1,), window_size=2)


TIMERS = []  # the arguments of each watchdog timer that the child has set
start_timer, run_real_child = faulthandler.dump_traceback_later, trial._run_child


def let_pass(seconds):
    """No test waits for a real limit: the child's timer fires at once if it would have fired."""
    if seconds > TIMERS[-1][0]:
        start_timer(0.001, **TIMERS[-1][1])
        time.sleep(600)


def hang():
    let_pass(800)


def build_slowly():
    from triton import knobs

    knobs.runtime.jit_cache_hook(key="")
    let_pass(800)
    knobs.runtime.jit_post_compile_hook(key="")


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
    "hang": lambda x: hang(),
    "slow build": lambda x: build_slowly() or x,
}


@pytest.fixture
def plant(monkeypatch, tmp_path, caplog):
    """`plant(fault)` returns a function that counts the children started so far."""
    pytest.importorskip("triton", minversion="3.6")
    monkeypatch.setenv("SWIN_DENSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(record, "_in_force", {})
    monkeypatch.setattr(kernels, "check_installed", lambda: None)
    monkeypatch.setattr(kernels, "check_device", lambda device: None)
    monkeypatch.setattr(backends, "_shape", lambda *_: (1, 8, 8))
    monkeypatch.setattr(backends, "UPSTREAM", "reference")
    monkeypatch.setattr(logging.getLogger("swin_dense"), "propagate", True)
    monkeypatch.setattr(backends, "_SHORT_CHECK_LIMITS", dict(seconds=900, patience=600))
    caplog.set_level(logging.INFO, "swin_dense")
    build = trial._build

    def run_in_a_fork(settings):
        """A fork inherits the fault and the device, and imports nothing."""
        (tmp_path / f"started {time.time_ns()}").touch()
        with TemporaryFile() as reports:
            child = FORK.Process(target=trial.serve, args=(settings, reports))
            child.start()
            child.join()
            reports.seek(0)
            return child.exitcode, reports.read()

    def scripted_times(work, device):
        """No real clock decides: a net with the fault "slow" takes 4, `torch` 2, the kernels 1."""
        while True:
            work()
            yield work.args[0].cost

    monkeypatch.setattr(trial, "_run_child", run_in_a_fork)
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda s, **k: TIMERS.append((s, k)))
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

    return plant


def start_a_run():
    """What `auto` then takes."""
    record._in_force.clear()
    net = SwinDense(**NET).to(DEVICE)
    agree_on_backend(nn.ModuleDict(dict(backbone=net)), torch.float32)
    return net.stages[0].blocks[0].attn.backend_for(torch.zeros(1, 2, 2, 16, device=DEVICE))


def the_record():
    return record.Key(torch.device(DEVICE, 0), torch.float32, SwinDense(**NET).workload).path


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
        ("hang", "torch", "triton hung for 600 s"),
        ("slow build", "triton", "2.00x the speed of torch"),
    ],
)
@on_device
def test_the_first_run_checks_and_later_ones_read(plant, caplog, fault, backend, words):
    children = plant(fault)
    for runs in (1, 2):
        assert start_a_run() == backend and children() == 1
        assert len(caplog.messages) == runs and words in caplog.messages[-1]
        assert caplog.messages[-1].startswith(f"Backend: {backend} (")


@on_device
def test_running_out_of_time_is_not_held_against_the_kernels(plant, caplog, monkeypatch):
    plant("none")
    monkeypatch.setattr(trial, "_run_child", run_real_child)
    monkeypatch.setattr(backends, "_SHORT_CHECK_LIMITS", dict(seconds=0.001, patience=30))
    assert start_a_run() == "torch" and not the_record().exists()
    (line,) = caplog.messages
    assert "the whole trial took over 0.001 s" in line


@on_device
def test_tf32_is_no_fault_and_has_a_record_of_its_own(plant, caplog, monkeypatch):
    """Here TF32 keeps 7 bits and not 10, so that two blocks lose as much as a whole network."""
    plant("none")

    def rounding_linear(x, weight, bias=None, linear=F.linear):
        if kernels.uses_tf32(x.dtype):
            x = x + (x.bfloat16().float() - x).detach()
        return linear(x, weight, bias)

    monkeypatch.setattr(F, "linear", rounding_linear)
    exact_record = the_record()
    torch.backends.cuda.matmul.allow_tf32 = True  # `on_device` runs this in a fork
    result = backends.benchmark(SwinDense(**NET), DEVICE, ["fp32"])
    (row,) = (line for line in result.text.splitlines() if "| triton" in line)
    assert result.sound and float(row.split("|")[4]) > 1e-3
    assert the_record().exists() and not exact_record.exists()


def test_triton_reports_its_builds(monkeypatch):
    triton = pytest.importorskip("triton", minversion="3.6")
    for hook in ("jit_cache_hook", "jit_post_compile_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    notes = []
    trial._watch_builds(notes.append)
    with idle_kernels(), torch.no_grad():
        SwinDense(**NET, backend="triton")(torch.zeros(1, 3, 8, 8))
    assert notes and notes == [True, False] * (len(notes) // 2)


@on_device
def test_a_full_gpu_is_not_held_against_the_kernels(plant, caplog):
    plant("memory")
    assert start_a_run() == "torch" and len(caplog.messages) == 1
    assert not the_record().exists()


@on_device
def test_a_cache_that_cannot_be_written_is_not_worth_a_check(plant, caplog, tmp_path):
    children = plant("none")
    (tmp_path / "cache").touch()  # permissions would not stop root
    assert start_a_run() == "torch" and not children()
    (line,) = caplog.messages
    assert "Cannot write" in line


@on_device
def test_a_damaged_record_gives_torch_until_the_benchmark_replaces_it(plant, caplog):
    plant("none")
    the_record().parent.mkdir(parents=True)
    the_record().write_text('{"key"')
    assert start_a_run() == "torch"
    (line,) = caplog.messages
    assert "Cannot read" in line
    result = backends.benchmark(SwinDense(**NET), DEVICE, ["fp32"])
    assert result.sound and "fp32: auto takes triton" in result.text
    assert "1000.0 ms (2.00x)" in result.text and start_a_run() == "triton"


@on_device
def test_the_benchmark_times_the_others_after_a_crash(plant):
    plant("crash")
    result = backends.benchmark(SwinDense(**NET), DEVICE, ["fp32"])
    rows = {line.split("|")[2].strip(): line for line in result.text.splitlines() if "|" in line}
    assert "2000.0 ms (1.00x)" in rows["torch"] and "failed" in rows["triton"]
    assert not result.sound and "auto takes torch (triton crashed with SIGKILL)" in result.text


@pytest.mark.parametrize(("fault", "backend"), [("none", "triton"), ("values", "torch")])
@on_device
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
    assert "cuda:99" in cli("benchmark", "--device", "cuda:99", ok=False).stderr
