"""Each kind of shipped model, slimmed, on a device that is not the CPU."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

import swin_dense
import swin_dense.training.runs  # once, instead of in each test's child
from swin_dense.demo.shapes import write_shapes
from tests.support.device import DEVICE, counting, on_device
from tests.support.tiny import write_class_folders
from tests.training.engine.runs import saved

KINDS = [
    "mask_rcnn_swinv2_t_coco",  # which the test fine-tunes, so with Muon
    "htcpp_swin_b_coco",  # Cascade R-CNN's heads, a semantic branch and global attention
    "atss_swin_t_coco",
    "sparse_rcnn_swin_t_coco",
    "dino_swin_t_coco",
    "mask2former_swin_t_coco",
    "mask2former_swin_t_ade20k",
    "upernet_swin_t_ade20k",
    "swin_mixer_t_imagenet",
]
SMALL = dict(batch_size=2, image_size=64, seed=0, pretrained="none")


@pytest.fixture(scope="module")
def few_shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), train=4, val=1, side=64)


def first_moments(checkpoint):
    """AdamW's average of the gradients. The weights would also amplify mere rounding noise."""
    states = saved(checkpoint)["optimizer"]["state"]
    return torch.cat([states[index]["exp_avg"].flatten() for index in sorted(states)])


@pytest.mark.parametrize("name", KINDS)
@on_device
def test_resumes_tests_and_predicts_as_on_the_cpu(tiny_config, few_shapes, tmp_path, name):
    data = write_class_folders(tmp_path / "photos") if name.endswith("imagenet") else few_shapes
    every_step = {
        f"default_hooks.checkpoint.{k}": v for k, v in dict(interval=1, max_keep_ckpts=2).items()
    }
    settings = dict(SMALL, data=data, iters=2, cfg_options=every_step)
    settings["recipe"] = "finetune" if name == KINDS[0] else None
    cpu, device = tmp_path / "cpu", tmp_path / "device"
    reference = swin_dense.train(tiny_config(name), work_dir=cpu, device="cpu", **settings)
    shutil.copytree(cpu, device, ignore=shutil.ignore_patterns("iter_2.pth", "best_*"))
    with counting() as counts:
        run = swin_dense.train(
            tiny_config(name), work_dir=device, device=DEVICE, resume=True, **settings
        )
    assert counts.launches["_fused_adamw_"] and not counts.doubles
    assert run.plan.muon == (name == KINDS[0])
    expected, found = (first_moments(folder / "iter_2.pth") for folder in (cpu, device))
    assert (found - expected).norm() < 1e-3 * expected.norm()

    last, image = device / "iter_2.pth", min(data.glob("val/**/*.png"))
    tested = swin_dense.evaluate(last, device=DEVICE)
    for scores in (run.scores, tested.scores):
        assert scores == pytest.approx(reference.scores, abs=0.05, nan_ok=True)
    threshold = dict(score_thr=0.001) if name.endswith("coco") else {}
    results = [
        swin_dense.Predictor(last, device=each, **threshold)(image) for each in ("cpu", DEVICE)
    ]
    if name.endswith("ade20k"):
        assert (results[0].label_map == results[1].label_map).mean() > 0.999
    else:
        assert len(results[0].scores)
        # Sparse R-CNN pools from its own boxes six times over, which amplifies rounding.
        tolerance = dict(atol=1e-4, rtol=0.02 if name.startswith("sparse") else 0)
        np.testing.assert_allclose(results[1].scores, results[0].scores, **tolerance)


@HOOKS.register_module(force=True)
class CountStep(Hook):
    """Counts from the start of the third step to the start of the fourth."""

    stack, counts = ExitStack(), []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.stack.close()
        if runner.iter == 2:
            self.counts.append(self.stack.enter_context(counting()))


@pytest.mark.parametrize(
    ("name", "amp", "waits"),
    [("mask_rcnn_swin_t_coco", "fp16", 8), ("upernet_swin_t_ade20k", "bf16", 1)],
)
@on_device
def test_a_whole_step_seldom_waits(tiny_config, shapes, tmp_path, name, amp, waits):
    """With its upload, its hooks and the optimizer."""
    rare = ("default_hooks.logger.interval", "default_hooks.checkpoint.interval")
    hooks = dict.fromkeys([*rare, "train_cfg.val_interval"], 50)
    hooks["custom_hooks"] = [dict(type="CountStep")]
    settings = dict(SMALL, data=shapes, iters=4, work_dir=tmp_path, cfg_options=hooks)
    swin_dense.train(tiny_config(name), device=DEVICE, amp=amp, recipe="finetune", **settings)
    (counts,) = CountStep.counts
    assert counts.launches["convolution"] and 0 < counts.waits.total() <= waits, counts.waits
