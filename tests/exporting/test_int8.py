import copy
import json
import re
import tarfile

import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import to_array

import swin_dense as sd
from swin_dense.exporting.quantization import quantize
from swin_dense.exporting.tracing import trace
from swin_dense.inference.onnx_files import open_session, run_session
from tests.exporting.models import photos, tiny_net, whole_export

CALIBRATION = [photos(1, 64, width) for width in (70, 81, 96)]


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ["swin_t_imagenet", "upernet_swin_t_ade20k"])
def test_it_stays_near_fp32_whatever_the_batch(name):
    exact = whole_export(name)[1]
    quantize(graph := copy.deepcopy(exact), CALIBRATION)
    session, images = open_session(graph), photos(2, 59, 83)
    found = run_session(session, images)["logits"]
    assert 1e-3 < error(found, run_session(open_session(exact), images)["logits"]) < 0.05
    np.testing.assert_allclose(run_session(session, images[1:])["logits"][0], found[1], atol=0.01)
    weights = [x for x in graph.graph.initializer if len(x.dims) > 1]
    in_int8 = [to_array(x) for x in weights if x.data_type == onnx.TensorProto.INT8]
    assert sum(x.size for x in in_int8) > 0.9 * sum(np.prod(x.dims) for x in weights)
    # AVX2's vpmaddubsw adds two products of a uint8 and a weight in a saturating int16.
    assert 2 * 255 * max(np.abs(x.astype(int)).max() for x in in_int8) < 2**15


def test_a_layer_that_an_outlier_would_blind_stays_in_fp32():
    net = tiny_net("swin_t_imagenet", backbone_only=True)
    mlp = net.model.backbone.stages[1].blocks[0].mlp
    with torch.no_grad():  # a huge activation that nothing reads
        mlp.fc1.bias[0], mlp.fc2.weight[:, 0] = 1000, 0
    graph, images = trace(net), photos(1, 59, 83)
    wanted = run_session(open_session(graph), images)["stride32"]
    assert quantize(graph, CALIBRATION) == ("backbone.stages.1.blocks.0.mlp.fc2",)
    assert error(run_session(open_session(graph), images)["stride32"], wanted) < 0.05


@pytest.fixture
def release(pytestconfig, tmp_path, monkeypatch):
    """`release(task)` unpacks a trained run and its data, and gives the scores of `test`."""

    def unpack(task):
        with tarfile.open(pytestconfig.rootpath / f"tests/release/format_1/{task}.tar.xz") as file:
            file.extractall(tmp_path, filter="data")
        return json.loads((tmp_path / "expected.json").read_text())["tested"]

    monkeypatch.chdir(tmp_path)
    return unpack


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_the_scores_are_those_of_test(task, release, tmp_path, capsys):
    tested, before = release(task), set(tmp_path.rglob("*"))
    done = sd.export("run", "m.onnx", int8=True, data="data")
    fp32, int8 = done.trials["fp32"], done.trials["int8"]
    assert fp32.scores == pytest.approx(tested, abs=2e-3)
    best = max(tested, key=tested.get)
    assert int8.scores[best] == pytest.approx(tested[best], rel=0.1)
    assert int8.size == done.path.stat().st_size < fp32.size
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "m.onnx"}
    assert capsys.readouterr().out == ""


def test_the_command_prints_both_and_warns_of_a_loss(release, monkeypatch, capsys):
    from swin_dense.cli import main

    tested = release("detection")
    monkeypatch.setattr("swin_dense.exporting.quantization._WEIGHT_LEVELS", 0.1)  # all become 0
    assert main(["export", "run", "--out", "m.onnx", "--int8", "--data", "data"]) == 0
    printed = capsys.readouterr()
    fp32, int8 = map(float, re.findall(r"MB +\d+ ms an image  box mAP ([\d.]+)", printed.out))
    assert fp32 == pytest.approx(tested["coco/bbox_mAP"], abs=2e-3)
    lost = re.search(r"more than a point on val: ([\d.]+) of box mAP", printed.err)[1]
    assert float(lost) == pytest.approx(100 * (fp32 - int8), abs=0.2)


def test_bare_weights_take_any_dataset_and_are_compared_by_their_features(shapes, tmp_path):
    torch.manual_seed(0)
    net = sd.SwinDense(embed_dims=16, depths=[1] * 4, num_heads=[1, 2, 2, 4])
    torch.save(net.state_dict(), weights := tmp_path / "swin.pth")
    done = sd.export(weights, tmp_path / "m.onnx", int8=True, backbone=True, data=shapes)
    assert 0 < done.trials["int8"].scores["stride32 error"] < 0.1
    with pytest.raises(sd.UserError, match="Give a dataset"):
        sd.export(weights, tmp_path / "m.onnx", int8=True, backbone=True)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        (dict(data="."), "needs int8=True"),
        (dict(int8="yes"), "`int8` takes True or False"),
        (dict(int8=True, data="nowhere"), "does not exist"),
        (dict(out=3), "ends in .onnx"),
    ],
)
def test_mistaken_keywords(keywords, cause):
    with pytest.raises(sd.UserError, match=cause):
        sd.export(**dict(checkpoint="run", out="m.onnx") | keywords)
