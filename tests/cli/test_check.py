import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.exports import CLASSES, PHOTOS, Photo, as_coco, as_voc, as_yolo, write_image
from tests.data.layouts import binary, lay_out, photo, three_classes
from tests.support.command import run_python


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_json_and_pictures_without_torch(tmp_path):
    root = as_yolo(tmp_path / "set", PHOTOS)
    before = contents(root)
    flags = ["--json", "--show-dir", tmp_path / "shown"]
    done = run_python("-X", "importtime", "-m", "swin_dense", "check", root, *flags)
    assert " torch\n" not in done.stderr and " mmengine\n" not in done.stderr
    found = json.loads(done.stdout)
    assert (found["task"], found["classes"], found["problems"]) == ("detection", CLASSES, [])
    assert found["splits"]["train"] == dict(
        images=2, instances=3, per_class=dict.fromkeys(CLASSES, 1)
    )
    assert len(list((tmp_path / "shown").glob("*/*.jpg"))) == 3 and contents(root) == before


def test_problems_that_stop_training_exit_1(cli, tmp_path):
    root = as_coco(tmp_path / "set", PHOTOS)
    (root / "val/c.png").unlink()
    ascii_only = dict(PYTHONIOENCODING="ascii")
    assert "c.png" in run_python("-m", "swin_dense", "check", root, ok=False, env=ascii_only).stdout
    for folder in (root, tmp_path / "nowhere"):
        done = cli("check", folder, "--json", ok=False)
        assert (
            done.returncode == 1 and json.loads(done.stdout)["problems"][0]["severity"] == "error"
        )
    assert "new folder" in cli("check", root, "--show-dir", root / "train", ok=False).stderr


def test_boxes_train_htc_and_an_unlabelled_split_is_predicted(cli, tiny_config, tmp_path):
    root = as_voc(tmp_path / "set", PHOTOS, masks=False)
    write_image(root / "test/new.png")
    config, run = tiny_config("htc_swin_t_coco"), root / "run"  # inside the dataset
    # At this size no anchor fits inside an image.
    done = cli("train", config, "--data", root, "--work-dir", run, "--iters", 1, "--image-size", 32)
    assert "only the box branch" in done.stderr and "without its semantic branch" in done.stderr
    assert "coco/segm_mAP" not in json.loads((run / "metrics.json").read_text())
    cli("test", config, run, "--split", "test", "--work-dir", tmp_path / "tested")
    assert isinstance(json.loads((tmp_path / "tested/test.bbox.json").read_text()), list)
    assert not json.loads(cli("check", root, "--json").stdout)["problems"]


@pytest.mark.parametrize(("channels", "dtype", "nodata"), [(1, "u2", 65535), (6, "f4", -9999)])
def test_rasters_with_stated_labels(cli, tiny_config, tmp_path, channels, dtype, nodata):
    import torch

    root = lay_out(tmp_path, {"manual/p{n}.png": binary, "mask/p{n}.png": three_classes})
    (root / "images").mkdir()
    for n in range(6):
        pixels = np.tile(photo(n), 2)[..., :channels].astype(dtype)
        pixels[:8] = nodata
        tags = dict(planarconfig="contig", extratags=[(42113, "s", 0, str(nodata))])
        tifffile.imwrite(root / f"images/p{n}.tif", pixels.squeeze(), photometric=1, **tags)
    run, config = tmp_path / "run", tiny_config("upernet_swin_t_ade20k")
    train = ["train", config, "--data", root, "--iters", 1, "--image-size", 32, "--work-dir", run]
    assert f"--labels {root / 'manual'}" in cli(*train, ok=False).stderr
    cli(*train, "--labels", root / "manual")
    weights = torch.load(run / "iter_1.pth")["state_dict"]
    assert weights["backbone.patch_embed.proj.weight"].shape[1] == channels

    cli("test", run, "--work-dir", tmp_path / "tested")
    scores = (json.loads((f / "metrics.json").read_text()) for f in (run, tmp_path / "tested"))
    assert next(scores)["mIoU"] == next(scores)["mIoU"]
    cli("predict", run, root / "images/p0.tif", "--out", tmp_path / "found")
    labels = np.array(Image.open(next((tmp_path / "found").rglob("p0*.png"))))
    assert (labels[:8] == 255).all() and (labels[8:] < 2).all()


def test_perfect_predictions_of_300_objects_score_one(tmp_path):
    import torch
    from mmengine.config import Config
    from mmengine.registry import METRICS

    from swin_dense.config.model import set_max_dets
    from swin_dense.data import prepare

    corners = [(3 * x, 3 * y) for x in range(20) for y in range(15)]
    crowded = Photo("d", "val", (60, 45), [("cat", [x, y, x + 2, y, x, y + 2]) for x, y in corners])
    data = prepare(as_coco(tmp_path / "set", [*PHOTOS[:2], crowded]), "detection", tmp_path / "out")
    cfg = Config(dict(model=dict(test_cfg=dict(rcnn=dict(max_per_img=100)))))
    cfg.val_evaluator = dict(type="FastCocoMetric", ann_file=str(data.splits["val"].file))
    set_max_dets(cfg, 300)
    metric = METRICS.build(cfg.val_evaluator)
    metric.dataset_meta = dict(classes=CLASSES)
    boxes = torch.tensor([[x, y, x + 2.0, y + 2] for x, y in corners])
    found = dict(bboxes=boxes, scores=torch.ones(300), labels=torch.zeros(300, dtype=torch.long))
    metric.process({}, [dict(img_id=0, img_path="d", ori_shape=(45, 60), pred_instances=found)])
    assert metric.evaluate(1)["coco/bbox_mAP"] == 1 and cfg.model.test_cfg.rcnn.max_per_img == 300
