import re

import pytest

from swin_dense.checkpoints import PUBLISHED
from swin_dense.config.files import load_config
from swin_dense.config.model import max_dets_of
from swin_dense.shipped import shipped_configs
from tests.support.tiny import RECIPES


def test_lists_every_config_with_its_size_and_score(cli):
    lines = cli("info").stdout.split("\n\n")[0].splitlines()[1:]
    listed = {line.split()[0]: " ".join(line.split()[1:]) for line in lines}
    assert set(listed) == set(shipped_configs())
    assert listed["swin_t_imagenet"] == "28.3 M 4.5 G 224x224 * 81.2 top-1"
    assert listed["htcpp_swin_l_coco"].endswith("G 1280x800 57.1 box AP, 49.5 mask AP")
    assert {name for name, row in listed.items() if "*" in row} == set(PUBLISHED)


@pytest.mark.parametrize("task", RECIPES)
def test_latency(task, cli, tiny_config):
    config = tiny_config(RECIPES[task])
    printed = cli("info", config, "--time", "--shape", "96x64", "--device", "cpu").stdout
    assert re.search(r"Latency: [\d,.]+ ms for one image on cpu \(\d+ threads?\), fp32\n", printed)
    limit = max_dets_of(load_config(config).model)
    assert (f"finds {limit} objects" in printed) == (task == "detection")


def test_flags_that_need_another(cli):
    assert "need a config" in cli("info", "--time", ok=False).stderr
    assert "Add --time" in cli("info", "swin_t_imagenet", "--device", "cpu", ok=False).stderr


def rows(finished):
    table = finished.stdout.split("\n\n")[1].splitlines()[1:]
    return {line.split()[0]: line.split()[1:] for line in table}


def test_parts_of_a_config(cli):
    finished = cli("info", "mask_rcnn_swin_t_coco")
    assert finished.stderr == ""
    table = rows(finished)
    assert list(table)[:3] == ["backbone", "neck", "rpn_head"]
    assert table["backbone"][0] == "27,520,698"
    assert table["total"][0] == "47,794,602" and round(float(table["total"][1])) == 267
    for fact in ("v1.0.2/mask_rcnn_swin_tiny_patch4_window7.pth", "Apache-2.0", "46.0 box AP"):
        assert fact in finished.stdout


def test_another_shape(cli):
    assert rows(cli("info", "swin_t_imagenet", "--shape", "448x224"))["total"][1] == "9.0"
    assert "1280x800" in cli("info", "swin_t_imagenet", "--shape", "0x5", ok=False).stderr


def test_upstreams_own_model_with_a_head_we_cannot_run(cli, tmp_path):
    path = tmp_path / "detr.py"
    path.write_text('_base_ = "mmdet::detr/detr_r18_8xb2-500e_coco.py"')
    table = rows(cli("info", path))
    assert float(table["backbone"][1]) > 0
    assert table["encoder"][1:] == table["total"][1:] == ["not", "counted"]


def test_an_unknown_name(cli):
    assert "htcpp_swin_l_coco" in cli("info", "htcpp_swin_x_coco", ok=False).stderr
