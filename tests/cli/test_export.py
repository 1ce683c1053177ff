import json

import numpy as np
import onnx
from onnxruntime import InferenceSession

from tests.exporting.models import photos
from tests.inference.models import save, small_config


def test_it_replaces_its_own_file_and_no_other(cli, trained, tmp_path):
    """tests/release exports a trained model of each task."""
    run, out = trained("classification").work_dir, tmp_path / "m.onnx"
    for content in (b"my notes", onnx.ModelProto(producer_name="pytorch").SerializeToString()):
        out.write_bytes(content)
        assert "would be replaced" in cli("export", run, "--out", out, ok=False).stderr
        assert out.read_bytes() == content
    onnx.save(onnx.ModelProto(producer_name="swin-dense"), out)
    assert cli("export", run, "--out", out).stdout.count("largest difference") == 3
    session = InferenceSession(out)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    (logits,) = session.run(None, {"images": photos(2, 45, 51)})
    assert logits.shape == (2, len(classes)) and np.isfinite(logits).all()
    assert list(tmp_path.iterdir()) == [out]


def test_another_model_is_refused_by_name_but_gives_its_backbone(cli, tmp_path):
    checkpoint, out = (
        save(small_config("sparse_rcnn_swin_t_coco"), tmp_path / "m.pth"),
        tmp_path / "m.onnx",
    )
    assert (
        "EmbeddingRPNHead" in cli("export", checkpoint, "--out", out, ok=False).stderr
        and not out.exists()
    )
    cli("export", checkpoint, "--out", out, "--backbone")
    levels = InferenceSession(out).run(None, {"images": photos(1, 33, 70)})
    assert [level.shape[2:] for level in levels] == [(9, 18), (5, 9), (3, 5), (2, 3)]
