"""`swin-dense info --env`, and the check of OpenCV that other commands share with it."""

import os
import sys

import pytest
import torch
import torchvision

from swin_dense import installation
from swin_dense.diagnostics import environment
from swin_dense.errors import InstallationError
from swin_dense.ops import devices


def test_a_sound_installation(cli):
    output = cli("info", "--env").stdout
    assert f"torch           {torch.__version__.partition('+')[0]}" in output
    assert "No problems found" in output


@pytest.fixture
def without_libgl(tmp_path, monkeypatch):
    error = "libGL.so.1: cannot open shared object file: No such file or directory"
    (tmp_path / "cv2.py").write_text(f"raise ImportError({error!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    monkeypatch.setattr(installation, "installed_version", {"opencv-python": "4.10.0.84"}.get)


def test_opencv_without_libgl_gives_one_command(without_libgl, capsys):
    command = "pip install --force-reinstall --no-deps opencv-python-headless==4.10.0.84"
    with pytest.raises(InstallationError, match="libGL") as raised:
        installation.require_opencv()
    assert str(raised.value).endswith(command)
    assert environment.describe() == 1
    output = capsys.readouterr().out
    assert output.count("problem:") == 1 and command in output


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(
    ("gpus", "advice"),
    [
        ("7.0, 580.65.06", "whl/cu126"),  # a V100
        ("8.0, 535.104.05", "whl/cu126"),
        ("9.0, 580.65.06\n6.1, 580.65.06", "whl/cu126"),
        ("12.0, 580.65.06", "whl/cu130"),
        ("12.0, 570.86.10", "from 570 to 580"),
        ("7.5, 515.48.07", "from 515 to 525"),
        ("NVIDIA-SMI has failed", "install or update NVIDIA's driver"),
    ],
)
def test_a_gpu_that_cannot_be_used_names_the_wheel(gpus, advice, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(devices, "cuda_problem", lambda: "torch has no kernels for it.")
    assert environment.describe() == 1
    output = capsys.readouterr().out
    assert "no kernels" in output and advice in output


def test_an_nms_that_does_not_run_is_a_problem(monkeypatch, capsys):
    def missing(*arguments):
        raise NotImplementedError("Could not run 'torchvision::nms'. This could be because")

    monkeypatch.setattr(torchvision.ops, "nms", missing)
    assert environment.describe() == 1
    assert "NMS does not run" in capsys.readouterr().out
