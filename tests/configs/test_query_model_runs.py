"""Mask2Former and DINO through the commands, as the other models are elsewhere."""

import json
import shutil

import pytest

from tests.training.engine.runs import assert_identical, metrics, options

MAIN_SCORES = {
    "mask2former_swin_t_coco": "coco/segm_mAP",
    "mask2former_swin_t_ade20k": "mIoU",
    "dino_swin_t_coco": "coco/bbox_mAP",
}
SIZES = {"dino_swin_t_coco": ["--tile", 48]}


@pytest.mark.parametrize("name", MAIN_SCORES)
def test_fine_tunes_resumes_exactly_and_predicts_alone(cli, shapes, tiny_config, tmp_path, name):
    train = ["train", tiny_config(name), "--data", shapes, "--recipe", "finetune", "--seed", 0]
    train += ["--iters", 2, "--batch-size", 2, *SIZES.get(name, ["--image-size", 64])]
    train += options(
        "default_hooks.checkpoint.interval=1", "default_hooks.checkpoint.max_keep_ckpts=2"
    )
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert "--config" not in cli(*train, "--work-dir", whole).stdout
    assert MAIN_SCORES[name] in metrics(whole) and "cone" in (whole / "report.html").read_text()

    shutil.copytree(whole, parts)
    (parts / "iter_2.pth").unlink()
    assert "after step 1" in cli(*train, "--work-dir", parts, "--resume").output
    assert_identical(parts / "iter_2.pth", whole / "iter_2.pth")

    alone = shutil.copy(whole / "iter_2.pth", tmp_path)
    cli("predict", alone, shapes / "val", "--tile", 48, "--out", tmp_path / "found")
    assert "cone" in json.dumps(json.loads((tmp_path / "found/predictions.json").read_text()))
