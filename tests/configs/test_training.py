"""Every config, slimmed, trains and evaluates on a dataset laid out like its own."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch

from swin_dense.shipped import shipped_configs
from tests.configs.datasets import SIDE, write_datasets
from tests.configs.models import build, slimmed
from tests.support.command import run_python

BOXES_ONLY = ("faster", "atss", "sparse", "dino", "grounding")
# These differ from another config only in the backbone's size or the schedule.
SAME_WHEN_SLIMMED = {
    "cascade_mask_rcnn_swin_s_coco": "cascade_mask_rcnn_swin_t_coco",
    "cascade_mask_rcnn_swin_b_coco": "cascade_mask_rcnn_swin_t_coco",
    "htc_swin_b_coco": "htc_swin_t_coco",
    "htcpp_swin_l_coco": "htcpp_swin_b_coco",
    "mask2former_swin_s_coco": "mask2former_swin_t_coco",
    "mask_rcnn_swin_s_coco": "mask_rcnn_swin_t_coco",
    "mask_rcnn_swin_t_1x_coco": "mask_rcnn_swin_t_coco",
    "swin_s_imagenet": "swin_t_imagenet",
    "swin_b_imagenet": "swin_t_imagenet",
    "upernet_swin_s_ade20k": "upernet_swin_t_ade20k",
    "upernet_swin_b_ade20k": "upernet_swin_t_ade20k",
    "upernet_swin_l_22k_ade20k": "upernet_swin_b_22k_ade20k",
}


def expected_scores(name):
    if name.endswith("panoptic"):
        return {"coco_panoptic/PQ", "coco_panoptic/PQ_th", "coco_panoptic/PQ_st"}
    if name.endswith("coco"):
        return {"coco/bbox_mAP"} | (set() if name.startswith(BOXES_ONLY) else {"coco/segm_mAP"})
    return {"mIoU"} if name.endswith("ade20k") else {"accuracy/top1", "accuracy/top5"}


def scores_in(work_dir):
    return json.loads((work_dir / "metrics.json").read_text())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def train(cli, tiny_config, home):
    @cache
    def two_steps(name):
        flags = ["--iters", 2, "--batch-size", 2, "--image-size", SIDE, "--seed", 0]
        cli("train", tiny_config(name), *flags, cwd=home)
        return home / "work_dirs" / name

    return two_steps


@pytest.mark.parametrize(("name", "trained"), SAME_WHEN_SLIMMED.items())
def test_a_config_that_is_not_trained_here_equals_one_that_is(name, trained):
    schedule = dict(param_scheduler=None, train_cfg=None)
    assert slimmed(name).to_dict() | schedule == slimmed(trained).to_dict() | schedule


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - SAME_WHEN_SLIMMED.keys()))
def test_trains_every_parameter_and_evaluates(train, name):
    work_dir = train(name)
    assert set(scores_in(work_dir)) >= expected_scores(name)
    # AdamW keeps a state for exactly those parameters that have had a gradient.
    optimizer = torch.load(work_dir / "iter_2.pth")["optimizer"]
    keys = [key for key, p in build(slimmed(name)).named_parameters() if p.requires_grad]
    steps = {keys[index]: int(state["step"]) for index, state in optimizer["state"].items()}
    assert steps == dict.fromkeys(keys, 2)
    assert all(state["exp_avg"].isfinite().all() for state in optimizer["state"].values())


@pytest.mark.parametrize("name", ["htcpp_swin_b_coco", "upernet_swin_t_ade20k"])
def test_tta_flag(cli, train, tiny_config, home, tmp_path, name):
    cli("test", tiny_config(name), train(name), "--tta", "--work-dir", tmp_path, cwd=home)
    assert set(scores_in(tmp_path)) >= expected_scores(name)


def test_a_classifiers_checkpoint_starts_a_detector(cli, train, tiny_config, home, tmp_path):
    source = train("swin_t_imagenet") / "iter_2.pth"
    flags = ["--iters", 1, "--image-size", SIDE, "--lr", 1e-12, "--work-dir", tmp_path]
    cli("train", tiny_config("atss_swin_t_coco"), "--pretrained", source, *flags, cwd=home)
    before, after = (torch.load(file)["state_dict"] for file in (source, tmp_path / "iter_1.pth"))
    blocks = [key for key in after if key.startswith(("backbone.stages", "backbone.patch_embed"))]
    assert len(blocks) > 50
    torch.testing.assert_close([after[key] for key in blocks], [before[key] for key in blocks])


def test_plain_mmengine_loads_and_runs_them_in_a_new_interpreter(home):
    names = ["htcpp_swin_l_coco", "upernet_swin_t_ade20k", "swin_t_imagenet"]
    script = Path(__file__).with_name("plain_runner.py")
    done = run_python(script, *(shipped_configs()[name] for name in names), cwd=home)
    for name, keys in zip(names, json.loads(done.stdout.splitlines()[-1]), strict=True):
        assert set(keys) >= expected_scores(name)
