import json

import numpy as np
import pytest

from tests.deploy.models import open_session, photos
from tests.inference.models import save, small_config


@pytest.mark.parametrize("task", ["detection", "segmentation", "classification"])
def test_a_trained_model(cli, trained, tmp_path, task):
    done = cli("export", trained(task).work_dir, "--out", tmp_path / "m.onnx")
    assert done.stdout.count("largest difference") >= 2
    session = open_session(tmp_path / "m.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    first, *_ = session.run(None, {"images": photos(2, 45, 51)})
    shapes = dict(segmentation=(2, len(classes), 45, 51), classification=(2, len(classes)))
    assert first.shape == shapes.get(task, (len(first), 4)) and np.isfinite(first).all()


def test_another_model_is_refused_by_name_but_gives_its_backbone(cli, tmp_path):
    checkpoint, out = (
        save(small_config("atss_swin_t_coco"), tmp_path / "m.pth"),
        tmp_path / "m.onnx",
    )
    assert "ATSS" in cli("export", checkpoint, "--out", out, ok=False).stderr and not out.exists()
    cli("export", checkpoint, "--out", out, "--backbone")
    levels = open_session(out).run(None, {"images": photos(1, 33, 70)})
    assert [level.shape[2:] for level in levels] == [(5, 9), (3, 5), (2, 3)]
