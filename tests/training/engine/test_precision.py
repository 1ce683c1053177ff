import pytest
import torch

from tests.training.engine.runs import metrics, options, saved


def all_finite(path):
    return all(tensor.isfinite().all() for tensor in saved(path)["state_dict"].values())


@pytest.mark.parametrize(("amp", "steps"), [("bf16", 2), ("fp16", 10)])
def test_amp_trains_and_tests(cli, command, tmp_path, amp, steps):
    if amp == "fp16" and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("needs torch 2.3")
    train = command("detection", tmp_path, "--iters", steps, "--batch-size", 1)
    cli(*train, "--amp", amp, "--image-size", 32)
    last = tmp_path / f"iter_{steps}.pth"
    checkpoint = saved(last)
    assert all_finite(last) and checkpoint["optimizer"]["state"]
    if amp == "fp16":  # the first steps overflowed, were skipped, and stopped nothing
        assert checkpoint["loss_scaler"]["scale"] < 2**16
    cli("test", train[1], tmp_path, "--amp", amp, "--work-dir", tmp_path / "scored")
    assert "coco/segm_mAP" in metrics(tmp_path / "scored")


def test_one_bad_step_is_skipped_and_leaves_no_trace(cli, command, tmp_path):
    train = command("segmentation", tmp_path, "--iters", 3, "--batch-size", 2)
    keep_each = (f"default_hooks.checkpoint.{each}" for each in ("interval=1", "max_keep_ckpts=3"))
    done = cli(*train, *options(*keep_each, fault=("nan", [2])))
    assert "step 2" in done.stderr and all_finite(tmp_path / "iter_3.pth")
    before, after = (saved(tmp_path / f"iter_{step}.pth")["state_dict"] for step in (1, 2))
    torch.testing.assert_close(before, after, rtol=0, atol=0)
