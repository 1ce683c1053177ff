"""Work folders that a release wrote must test, predict, export and resume for ever.

`record.py` made the archives. Never make them again: add a folder for each release.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

ARCHIVES = sorted(Path(__file__).parent.glob("format_*/*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.name.split('.')[0]}")
def expected(request, tmp_path):
    """Unpacks into `tmp_path`, and gives what the release made of those files."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return read(tmp_path / "expected.json")


def read(path):
    return json.loads(path.read_text())


def assert_holds(found, wanted, where=""):
    """`found` may have gained keys. Numbers differ by rounding from one processor to another."""
    if where.endswith(".mask"):
        assert coco_mask.iou([found], [wanted], [False]).item() > 0.95 or found == wanted, where
    elif isinstance(wanted, dict):
        for key in wanted.keys() - {"swin_dense"}:
            assert_holds(found[key], wanted[key], f"{where}.{key}")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), where
        for index, pair in enumerate(zip(found, wanted, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(wanted, str | None):
        assert found == wanted, where
    else:
        assert found == pytest.approx(wanted, rel=2e-3, abs=2e-3), where


def test_every_task_is_recorded():
    assert len(ARCHIVES) % 3 == 0 < len(ARCHIVES)


def test_it_scores_the_same(cli, expected, tmp_path):
    cli("test", "config.py", "run", "--data", "data", "--work-dir", "tested", cwd=tmp_path)
    assert max(expected["tested"].values()) > 0.3
    assert_holds(read(tmp_path / "tested/metrics.json"), expected["tested"])


def test_it_predicts_the_same(cli, expected, tmp_path):
    for model in ("run", "model.onnx"):
        out = tmp_path / f"from {model}"
        cli("predict", model, expected["image"], "--out", out, "--score-thr", 0.05, cwd=tmp_path)
        assert_holds(read(out / "predictions.json"), expected["predicted"])
        for recorded in tmp_path.glob("predicted/labels/*.png"):
            maps = [np.asarray(Image.open(f)) for f in (recorded, out / "labels" / recorded.name)]
            assert np.mean(maps[0] == maps[1]) > 0.995


def test_it_exports_the_same_function(cli, expected, tmp_path):
    cli("export", "run", "--out", "again.onnx", cwd=tmp_path)
    pixels = np.asarray(Image.open(tmp_path / expected["image"]), np.float32)
    old, new = (onnxruntime.InferenceSession(tmp_path / f"{n}.onnx") for n in ("model", "again"))
    names = [output.name for output in old.get_outputs()]
    assert [output.name for output in new.get_outputs()] == names
    feed = {"images": pixels.transpose(2, 0, 1)[None]}
    for before, now in zip(old.run(names, feed), new.run(names, feed), strict=True):
        assert (now.dtype, now.shape) == (before.dtype, before.shape) and now.size
        assert np.isclose(now, before, atol=1e-2).mean() > 0.999
    metadata = [session.get_modelmeta().custom_metadata_map for session in (old, new)]
    assert metadata[0].keys() <= metadata[1].keys()
    assert all(metadata[0][key] == metadata[1][key] for key in ("task", "classes", "test_steps"))


def test_it_resumes_along_the_same_losses(cli, expected, tmp_path):
    flags = ["--work-dir", "run", "--resume", *expected["flags"]]
    done = cli("train", "config.py", *flags, cwd=tmp_path)
    assert "Resumed from" in done.output and "not the checkpoint's" not in done.output
    lines = (tmp_path / "run/history.jsonl").read_text().splitlines()
    losses, wanted = (
        {entry["step"]: entry["loss"] for entry in history if "loss" in entry}
        for history in (map(json.loads, lines), expected["history"])
    )
    # Rounding changes which proposals are sampled, so a detector's losses drift apart.
    assert losses == pytest.approx(wanted, rel=0.15 if "--epochs" in flags else 0.02)
    assert read(tmp_path / "run/metrics.json").keys() >= expected["resumed"].keys()
