"""The choice of device, on machines that are described by patching `torch.cuda`."""

import logging

import pytest
import torch

from swin_dense.errors import ConfigError
from swin_dense.ops import devices
from swin_dense.ops.devices import choose_device, choose_precision, loader_workers, without_tf32

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


@pytest.fixture
def machine(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("swin_dense"), "propagate", True)
    for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def describe(gpus, capability=(9, 0), launch_error=None, driver_error=None):
        def fail_with(message):
            if message:
                raise RuntimeError(message)
            return torch.zeros(1)

        answers = dict(
            is_available=gpus > 0 and not driver_error,
            is_initialized=False,
            device_count=gpus,
            get_device_capability=capability,
            get_device_name="Tesla V100",
            get_arch_list=["sm_80", "sm_90"],
        )
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "init", lambda: fail_with(driver_error))
        monkeypatch.setattr(torch, "ones", lambda *_, **__: fail_with(launch_error))
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: gpus > 0)

    return describe


def test_each_rank_takes_its_own_gpu(machine, monkeypatch, caplog):
    machine(gpus=4)
    assert choose_device() == GPU and choose_device("cpu") == CPU
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert choose_device() == choose_device("cuda") == torch.device("cuda:3")
    with pytest.raises(ConfigError, match="the last GPU is cuda:3"):
        choose_device("cuda:4")
    machine(gpus=0)
    assert choose_device() == CPU and not caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (dict(launch_error="CUDA error: no kernel image is available"), "Tesla V100 .sm_70."),
        (dict(driver_error="The NVIDIA driver is too old (12020). Please update."), "too old"),
    ],
)
def test_an_unusable_gpu_is_explained(machine, caplog, fault, cause):
    machine(gpus=1, capability=(7, 0), **fault)
    assert choose_device() == CPU and "pytorch.org" in caplog.text
    with pytest.raises(ConfigError, match=cause):
        choose_device("cuda")


@pytest.mark.parametrize("name", ["gpu", "0", "meta", "xla"])
def test_what_is_no_usable_device_is_refused(name):
    with pytest.raises(ConfigError, match=name):
        choose_device(name)


def test_precision_goes_by_the_gpus_generation(machine):
    asked = (None, "auto", "off", "fp16")
    assert [choose_precision(amp, CPU) for amp in asked] == ["fp32", "bf16", "fp32", "fp16"]
    machine(gpus=1, capability=(8, 0))
    assert [choose_precision(amp, GPU) for amp in asked] == ["bf16", "bf16", "fp32", "fp16"]
    machine(gpus=1, capability=(7, 5))
    assert [choose_precision(amp, GPU) for amp in asked] == ["fp16", "fp16", "fp32", "fp16"]
    with pytest.raises(ConfigError, match="fp16"):
        choose_precision("bf16", GPU)


@pytest.mark.parametrize(
    ("cores", "ranks", "on_gpu", "on_cpu"), [(2, 1, 1, 0), (32, 8, 3, 0), (64, 1, 8, 2)]
)
def test_workers_go_by_the_cores_of_each_rank(monkeypatch, cores, ranks, on_gpu, on_cpu):
    monkeypatch.setattr(devices, "_usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert (loader_workers(GPU), loader_workers(CPU)) == (on_gpu, on_cpu)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="reads torch's newer switch")
def test_tf32_is_switched_off_and_on_again():
    with without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32
