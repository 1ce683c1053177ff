"""What `train` wrote opens as it was trained, and a stranger's checkpoint runs no code."""

import inspect
import json
import re
import shutil

import numpy as np
import pytest
import tifffile
import torch
from mmengine.registry import MODELS, TASK_UTILS

import swin_dense as sd
from swin_dense.checkpoints import PUBLISHED, published, read_checkpoint, sources
from swin_dense.config import stored
from swin_dense.errors import CheckpointError
from swin_dense.images import read_image
from swin_dense.plan.opening import open_model
from tests.inference.models import build, photo, save, small_config
from tests.support.tiny import RECIPES

MASK_RCNN, UPERNET = RECIPES["detection"], RECIPES["segmentation"]
QUICK = dict(iters=2, batch_size=2, image_size=32, seed=0)


def test_a_run_from_another_keeps_its_inputs_widths_and_split(planned, trained):
    run = trained("detection")
    earlier = read_checkpoint(run.work_dir)
    plan, cfg = planned(MASK_RCNN, load_from=run.work_dir)
    assert (plan.image_size, plan.origins["image_size"]) == (64, "earlier run")
    build(cfg).load_state_dict(earlier.state_dict)
    assert plan.split == json.loads((run.work_dir / "split.json").read_text())


def test_a_checkpoint_lists_its_images_and_shows_none_of_them(trained):
    lines = read_checkpoint(trained("detection").work_dir).extra["split"]["train"]
    assert len(lines) == 8 and all(
        re.fullmatch(r"\S+ \| 80x64 [0-9a-f]{16}", line) for line in lines
    )


def test_tiles_flips_limit_and_normalisation_carry_over(planned, shapes, tiny_config, tmp_path):
    def sixteen_bit(name, offset):
        data = shutil.copytree(shapes, tmp_path / name)
        for file in data.glob("*/*.png"):
            pixels = read_image(file).astype(np.uint16) * 100 + offset
            tifffile.imwrite(file.with_suffix(".tif"), pixels)
            file.unlink()
        for file in data.glob("annotations/*.json"):
            file.write_text(file.read_text().replace(".png", ".tif"))
        return data

    config, flags = tiny_config(MASK_RCNN), dict(iters=1, tile=64, no_flip=True, max_dets=7)
    first = sd.train(config, data=sixteen_bit("dark", 0), work_dir=tmp_path / "first", **flags)
    for source in (config, MASK_RCNN):
        plan, cfg = planned(
            source,
            data=tmp_path / "bright" if source == MASK_RCNN else sixteen_bit("bright", 9000),
            load_from=first.work_dir,
        )
        assert (cfg.tile, plan.flip, cfg.model.test_cfg.rcnn.max_per_img) == (64, False, 7)
        assert tuple(cfg.model.data_preprocessor.mean) == first.plan.pixels.mean


def test_a_given_config_runs_the_model_as_it_was_trained(trained, caplog):
    run = trained("detection")
    for config in (run.config, MASK_RCNN):
        opened = open_model(run.work_dir, config)
        cfg = opened.config()
        assert cfg.test_dataloader.dataset.pipeline[1].scale == (107, 64)
        opened.build_model(cfg)
    assert "not the model" not in caplog.text


def test_the_start_is_the_published_model_unless_it_does_not_load(
    planned, trained, monkeypatch, caplog
):
    monkeypatch.setattr("swin_dense.plan.planning.try_loading", lambda cfg, checkpoint: None)
    file = read_checkpoint(trained("segmentation").work_dir).path
    monkeypatch.setattr(sources, "_fetch_published", lambda name: file)
    plan, cfg = planned(UPERNET, iters=100)
    assert published.published_config(cfg.load_from).stem == UPERNET in PUBLISHED
    assert plan.lr < planned(UPERNET, iters=100, pretrained="imagenet")[0].lr

    from swin_dense.plan.opening import try_loading

    monkeypatch.setattr("swin_dense.plan.planning.try_loading", try_loading)  # that file is slim
    assert planned(UPERNET)[0].load_from is None and "cannot be used" in caplog.text


def test_a_loss_of_ones_own_is_not_needed_to_predict(cli, shapes, tiny_config, tmp_path):
    (tmp_path / "my_loss.py").write_text(
        "from mmdet.models import CrossEntropyLoss\n"
        "from mmdet.registry import MODELS\n"
        "MODELS.register_module('MyLoss', module=type('MyLoss', (CrossEntropyLoss,), {}))\n"
    )
    (tmp_path / "mine.py").write_text(
        f"_base_ = {str(tiny_config(MASK_RCNN))!r}\n"
        "custom_imports = dict(imports=['my_loss'])\n"
        "model = dict(rpn_head=dict(loss_cls=dict(type='MyLoss')))\n"
    )
    flags = [
        "--iters",
        1,
        "--image-size",
        64,
        "--cfg-options",
        "model.roi_head.bbox_head.loss_cls.type=MyLoss",
    ]
    done = cli("train", "mine.py", "--data", shapes, "--work-dir", "run", *flags, cwd=tmp_path)
    assert "--config" not in done.stdout
    alone = sd.Predictor(tmp_path / "run", score_thr=0.05)(photo())
    cli("test", "mine.py", "run", cwd=tmp_path)
    assert len(alone) > 0


def test_upstreams_types_need_no_config(tmp_path):
    from mmengine.hub import get_config

    cfg = small_config("atss_swin_t_coco")
    theirs = get_config("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py").model
    theirs.backbone, theirs.data_preprocessor = cfg.model.backbone, cfg.model.data_preprocessor
    theirs.backbone.out_indices, theirs.neck.in_channels = (1, 2, 3), [64, 128, 256]
    theirs.bbox_head.num_classes, cfg.model = 3, theirs
    assert len(sd.Predictor(save(cfg, tmp_path / "model.pth"), score_thr=0.001)(photo())) > 0


def test_no_accepted_class_loads_or_evaluates_anything_when_it_is_built():
    """The list of refused modules, against upstream's source."""
    risky = re.compile(
        r"(?<![\w.])(eval|exec|open|load|load_checkpoint)\(|\.(load|fromfile|from_pretrained|create_model)\("
    )
    kinds = {
        kind
        for root in (MODELS, TASK_UTILS)
        for registry in (root, *root.children.values())
        if not registry.import_from_location()
        for kind in registry.module_dict.values()
    }
    built_in_python = {
        parent
        for kind in filter(stored._is_accepted_class, kinds)
        for parent in kind.__mro__
        if inspect.isfunction(vars(parent).get("__init__"))
    }
    assert len(built_in_python) > 300
    assert [
        kind
        for kind in built_in_python
        if kind.__module__.startswith("mm") and risky.search(inspect.getsource(kind.__init__))
    ] == []


@pytest.mark.parametrize(
    "field", [dict(image_size="big"), dict(pixels=dict(type="text")), dict(data=3)]
)
def test_a_damaged_plan_is_named(trained, tmp_path, field):
    content = torch.load(read_checkpoint(trained("detection").work_dir).path, weights_only=True)
    content["swin_dense"]["config"]["plan"].update(field)
    torch.save(content, tmp_path / "theirs.pth")
    with pytest.raises(CheckpointError, match=next(iter(field))):
        open_model(tmp_path / "theirs.pth")


@pytest.mark.parametrize("labels", ["labels.pkl", "https://example.org/labels.json"])
def test_a_checkpoint_cannot_name_remote_or_pickled_labels(trained, tmp_path, labels):
    content = torch.load(read_checkpoint(trained("detection").work_dir).path, weights_only=True)
    content["swin_dense"]["config"]["test_dataloader"]["dataset"]["ann_file"] = labels
    torch.save(content, tmp_path / "theirs.pth")
    with pytest.raises(CheckpointError, match="remote or pickled"):
        sd.evaluate(tmp_path / "theirs.pth", work_dir=tmp_path)
