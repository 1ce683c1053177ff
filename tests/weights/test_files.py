"""Damaged files are named as such, and no file runs code."""

import argparse
import collections
import datetime
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer

from swin_dense.checkpoints import unpickling
from swin_dense.checkpoints.files import DamagedFile, read_file
from swin_dense.errors import WeightsError

STATE = {"weight": torch.arange(4096.0)}


@pytest.fixture(autouse=True, params=["torch's unpickler", "ours, for torch before 2.6"])
def _each_unpickler(request, monkeypatch):
    if request.param.startswith("ours"):
        monkeypatch.setattr(unpickling, "TORCH_RESTRICTS_LOADING", False)


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


class Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function, *args):
        self.function, self.args = function, args

    def __reduce__(self):
        return self.function, self.args


@pytest.mark.parametrize("save", [torch.save, save_legacy, safetensors.torch.save_file])
@pytest.mark.parametrize("kept", [0.002, 0.01, 0.5, 0.999])
def test_truncated(save, kept, tmp_path):
    path = tmp_path / "swin.pth"
    save(STATE, path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(DamagedFile, match=r"swin\.pth is truncated or damaged"):
        read_file(path)


def test_a_changed_byte(tmp_path):
    path = tmp_path / "swin.pth"
    torch.save(STATE, path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(WeightsError, match="a checksum fails"):
        read_file(path)


def test_an_archive_is_checked_once(tmp_path, monkeypatch):
    torch.save(STATE, tmp_path / "swin.pth")
    read_file(tmp_path / "swin.pth")
    monkeypatch.setattr(zipfile, "ZipFile", None)
    assert read_file(tmp_path / "swin.pth").keys() == STATE.keys()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"model = dict()", "not a PyTorch or safetensors file"),
        (b"model = {'a': 1}", "not a PyTorch or safetensors file"),
        (pickle.dumps({"a": 1}, protocol=2), "not saved by torch.save"),
    ],
)
def test_other_files(content, cause, tmp_path):
    (tmp_path / "swin.pth").write_bytes(content)
    with pytest.raises(WeightsError, match=cause):
        read_file(tmp_path / "swin.pth")


@pytest.mark.parametrize(
    ("member", "cause"), [("swin.pth", "Unpack it"), ("model/constants.pkl", "TorchScript")]
)
def test_other_archives(member, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "swin.zip", "w") as archive:
        archive.writestr(member, b"")
    with pytest.raises(WeightsError, match=cause):
        read_file(tmp_path / "swin.zip")


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_no_code_runs(save, tmp_path):
    marker = tmp_path / "ran"
    for intruder in (
        Call(os.mkdir, str(marker)),
        Call(exec, f"open({str(marker)!r}, 'w')"),
        Call(getattr, HistoryBuffer, "__init__"),
        Call(getattr, "text", "format"),
        np.array([None]),
        torch.nn.Linear(1, 1),
    ):
        save({"state_dict": STATE, "meta": intruder}, tmp_path / "swin.pth")
        with pytest.raises(WeightsError, match="more than tensors and plain data"):
            read_file(tmp_path / "swin.pth", history_buffer=HistoryBuffer)
    assert not marker.exists()


def test_what_training_scripts_save_beside_their_weights(tmp_path):
    content = {
        "state_dict": STATE,
        "args": argparse.Namespace(lr=0.1, output=Path("/runs/a")),
        "config": ConfigDict(model=dict(depth=2)),
        "best": np.float64(0.5),
        "palette": np.arange(6, dtype=np.uint8).reshape(2, 3),
        "names": np.array(["cat", "dog"]),
        "nothing": np.zeros((0, 4)),
        "torch": torch.__version__,
        "counts": collections.defaultdict(int, cat=2),
        "by_name": collections.defaultdict(list, cat=[1]),
        "recent": collections.deque([1.0], maxlen=20),
        "started": datetime.datetime(2024, 5, 1),
        "loss": HistoryBuffer([1.0, 3.0], [1, 1]),
    }
    torch.save(content, tmp_path / "swin.pth")
    read = read_file(tmp_path / "swin.pth", history_buffer=HistoryBuffer)
    assert torch.equal(read["state_dict"]["weight"], STATE["weight"])
    assert (read["best"], read["loss"].mean(), read["args"].output) == (0.5, 2, "/runs/a")
    assert read["palette"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert read["names"].tolist() == ["cat", "dog"]
    assert (read["nothing"].shape, read["recent"]) == ((0, 4), [1.0])
    assert all(read[key] == content[key] for key in ("torch", "counts", "by_name", "started"))
    assert read_file(tmp_path / "swin.pth").keys() == content.keys()

    with pytest.raises(pickle.UnpicklingError):  # nothing stays allowed for the rest of the process
        torch.load(tmp_path / "swin.pth", weights_only=True)
