"""`--augment`, `--freeze` and `--show-dir`, through the command line."""

import numpy as np
import pytest
import torch
from PIL import Image

from swin_dense.checkpoints import read_checkpoint
from swin_dense.config.augmenting import add_augmentations, drop_augmentations
from swin_dense.config.files import load_config
from swin_dense.config.walk import nodes
from swin_dense.errors import ConfigError
from swin_dense.options import AUGMENTATIONS
from swin_dense.tasks import task_for
from tests.support.tiny import RECIPES, write_class_folders


def steps_in(cfg):
    return [node["type"] for node in nodes(cfg.train_dataloader.dataset) if "type" in node]


def loaded(name):
    cfg = load_config(name)
    cfg.task = task_for(cfg).name
    return cfg


@pytest.mark.parametrize(
    ("config", "name", "cause"),
    [
        ("swin_t_imagenet", "mosaic", "one label"),
        ("swin_t_imagenet", "copy-paste", "one label"),
        ("faster_rcnn_swin_t_coco", "copy-paste", "boxes alone"),
    ],
)
def test_an_augmentation_without_meaning_is_refused_by_name(config, name, cause):
    with pytest.raises(ConfigError, match=f"{name}.*{cause}"):
        add_augmentations(loaded(config), [name])


def test_augmentations_can_be_taken_out_again():
    cfg = loaded("mask_rcnn_swin_t_coco")
    before = steps_in(cfg)
    add_augmentations(cfg, AUGMENTATIONS)
    assert len(steps_in(cfg)) == len(before) + len(AUGMENTATIONS) + 1  # and the wrapper
    drop_augmentations(cfg, AUGMENTATIONS)
    assert steps_in(cfg) == ["MultiImageMixDataset", *before]


@pytest.mark.parametrize(
    ("task", "size"), [("detection", ("--tile", 64)), ("segmentation", ("--image-size", 64))]
)
def test_a_resumed_run_and_its_final_config_augment_as_the_run_did(
    task, size, cli, shapes, tiny_config, tmp_path
):
    keep = [f"default_hooks.checkpoint.{each}" for each in ("interval=2", "max_keep_ckpts=9")]
    flags = ["--data", shapes, "--iters", 4, "--seed", 0, *size, "--cfg-options", *keep]
    config, whole, resumed = tiny_config(RECIPES[task]), tmp_path / "whole", tmp_path / "resumed"
    cli("train", config, "--work-dir", whole, "--augment", *AUGMENTATIONS, *flags)
    final = whole / config.name
    cli("train", final, "--work-dir", resumed, "--resume", whole / "iter_2.pth")
    assert steps_in(load_config(resumed / config.name)) == steps_in(load_config(final))
    assert steps_in(load_config(final)).count("RandomFourCorners") == 1
    weights = (read_checkpoint(each / "iter_4.pth").state_dict for each in (resumed, whole))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_freeze_keeps_exactly_the_stem_and_the_first_stages(cli, trained, tmp_path):
    run = trained("segmentation")
    start = run.work_dir / "iter_6.pth"
    flags = ["--load-from", start, "--iters", 2, "--freeze", 2, "--work-dir", tmp_path]
    cli("train", run.config, "--data", run.data, *flags)
    before, after = (read_checkpoint(path).state_dict for path in (start, tmp_path / "iter_2.pth"))
    backbone = [k for k, v in before.items() if k.startswith("backbone.") and v.is_floating_point()]
    parts = ("patch_embed.", "stages.0.", "stages.1.", "norm0.", "norm1.")
    frozen = {key for key in backbone if key.removeprefix("backbone.").startswith(parts)}
    assert frozen and {key for key in backbone if torch.equal(before[key], after[key])} == frozen


@pytest.mark.parametrize("task", RECIPES)
def test_a_dry_run_draws_samples_and_writes_nothing_else(task, cli, shapes, tiny_config, tmp_path):
    data = write_class_folders(tmp_path / "data") if task == "classification" else shapes
    names = AUGMENTATIONS[:4] if task == "classification" else AUGMENTATIONS
    (here := tmp_path / "here").mkdir()
    command = ["train", tiny_config(RECIPES[task]), "--data", data, "--image-size", 64]
    command += ["--batch-size", 2]
    cli(*command, "--dry-run", "--show-dir", "drawn", "--augment", *names, cwd=here)
    assert [path.name for path in here.iterdir()] == ["drawn"]
    pictures = sorted((here / "drawn").glob("[!.]*"))
    assert len({np.asarray(Image.open(path)).tobytes() for path in pictures}) == 16


def test_show_dir_spares_the_users_files(cli, shapes, tmp_path):
    (mine := tmp_path / "sample_03.jpg").write_text("mine")
    command = ["train", "mask_rcnn_lite_swin_t_coco", "--data", shapes, "--pretrained", "none"]
    assert "--dry-run" in cli(*command, "--show-dir", tmp_path, ok=False).stderr
    for folder, cause in {tmp_path: "replaced", mine: "is a file", shapes: "dataset"}.items():
        assert cause in cli(*command, "--dry-run", "--show-dir", folder, ok=False).stderr
    assert [*tmp_path.iterdir()] == [mine] and mine.read_text() == "mine"
