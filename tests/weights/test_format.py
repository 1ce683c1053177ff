"""Our checkpoint file."""

import errno
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config

from swin_dense.checkpoints.checkpoint import FORMAT_VERSION, read_checkpoint, write_checkpoint
from swin_dense.errors import CheckpointError, OutputError

STATE = torch.nn.BatchNorm1d(2).state_dict()
CLASSES = ["猫", 'it\'s {{ a }} "dog"']
CONFIG = dict(model=dict(type="MaskRCNN", scale=(1333, 800), strides=[4, 8], init_cfg=None))
VERSION_1 = {
    "state_dict": {"weight": torch.ones(2)},
    "meta": {"iter": 7},
    "optimizer": {"state": {}},
    "swin_dense": {"format_version": 1, "task": "detection", "classes": ["a"], "config": {"b": 1}},
}


def write(path, **changes):
    content = dict(state_dict=STATE, classes=CLASSES, task="detection", config=Config(CONFIG))
    write_checkpoint(path, **content | changes)
    return path


def test_it_is_plain_data_and_reads_back(tmp_path):
    meta = dict(iter=np.int64(5), config="raise SystemExit", folder=Path("runs"))
    path = write(tmp_path / "iter_5.pth", meta=meta, extra=dict(optimizer={"lr": np.float32(0.5)}))
    assert torch.load(path, weights_only=True)["swin_dense"]["format_version"] == FORMAT_VERSION

    read = read_checkpoint(tmp_path)
    assert (read.path, read.classes, read.task, read.config) == (path, CLASSES, "detection", CONFIG)
    assert read.meta == dict(iter=5, folder="runs", dataset_meta={"classes": tuple(CLASSES)})
    assert read.extra == {"optimizer": {"lr": 0.5}}
    torch.testing.assert_close(read.state_dict, dict(STATE))


def test_version_1_stays_readable(tmp_path):
    torch.save(VERSION_1, tmp_path / "a.pth")
    read = read_checkpoint(tmp_path / "a.pth")
    assert (read.classes, read.task, read.config) == (["a"], "detection", {"b": 1})
    assert read.validation == {}


def test_what_validation_found_is_kept(tmp_path):
    found = dict(score_thr=np.float32(0.5), per_class={CLASSES[0]: dict(score_thr=0.25, recall=1)})
    assert read_checkpoint(write(tmp_path / "a.pth", validation=found)).validation == found


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade swin-dense"),
        ({"format_version": "1"}, "no valid format_version"),
        ({"task": 3}, "no valid task"),
        ({"classes": "cat"}, "no valid classes"),
        ({"config": "import os"}, "no valid config"),
        ({"validation": {"score_thr": "0.5"}}, "no valid validation"),
        ({"validation": {"per_class": {"a": {"score_thr": 7}}}}, "no valid validation"),
    ],
)
def test_a_record_that_cannot_be_understood(change, cause, tmp_path):
    torch.save(VERSION_1 | {"swin_dense": VERSION_1["swin_dense"] | change}, tmp_path / "a.pth")
    with pytest.raises(CheckpointError, match=cause):
        read_checkpoint(tmp_path / "a.pth")


def test_objects_are_refused_by_their_place(tmp_path):
    with pytest.raises(CheckpointError, match=r"config\.model\.type is <class"):
        write(tmp_path / "a.pth", config=dict(model=dict(type=torch.nn.Linear)))
    assert not list(tmp_path.iterdir())


def test_a_full_disk_keeps_the_earlier_file(tmp_path, monkeypatch):
    def fail(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write(tmp_path / "a.pth")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OutputError, match=r"Cannot write .*a\.pth: No space left"):
        write(path, classes=["other"])
    assert list(tmp_path.iterdir()) == [path]
    assert read_checkpoint(path).classes == CLASSES


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ('\ufeff{"id2label": {"1": "b", "0": "ä"}}', ["ä", "b"]),
        ('{"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}', None),
        ("{}", None),
    ],
)
def test_class_names_beside_a_hub_model(text, classes, tmp_path):
    torch.save(STATE, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_bytes(text.encode())
    assert read_checkpoint(tmp_path).classes == classes


@pytest.mark.parametrize("text", ['{"id2label": {"0"', '{"id2label": {"0": "a", "2": "c"}}', "[]"])
def test_class_names_that_cannot_be_read(text, tmp_path):
    torch.save(STATE, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"class names in .*config\.json"):
        read_checkpoint(tmp_path)
