import copy

import pytest
import torch
from mmengine.runner import Runner

from swin_dense.errors import Stopped, TrainingError
from swin_dense.training.engine.step import Stepper
from swin_dense.training.isolation import isolated
from tests.support.device import DEVICE, counting, on_device
from tests.training.engine.runs import assert_identical, saved
from tests.training.engine.toy import run, toy_config


@pytest.mark.parametrize("fused", [None, False])
def test_the_update_and_the_logs_are_mmengines(tmp_path, fused):
    """With clipping, and with groups of two kinds. The fused kernel rounds differently."""
    cfg = toy_config(tmp_path)
    cfg.optim_wrapper.clip_grad = dict(max_norm=0.5)
    # The bias before the norm has a gradient of pure rounding noise, which Adam would amplify.
    cfg.optim_wrapper.optimizer.update(fused=fused, eps=1e-3)
    ours = run(cfg)
    with isolated():
        theirs = Runner.from_cfg(cfg)
        theirs.train()
    tolerance = dict(rtol=0, atol=0 if fused is False else 1e-4)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), **tolerance)
    assert len(ours.optim_wrapper.optimizer.param_groups) == 6
    for name in ("loss", "loss_fit", "grad_norm"):
        logged = [each.message_hub.get_scalar(f"train/{name}").data[0] for each in (ours, theirs)]
        assert logged[0] == pytest.approx(logged[1], rel=1e-4) and max(logged[0]) > 0.5


@pytest.mark.parametrize("amp", [None, "fp16"])
@on_device
def test_a_step_does_not_wait_until_its_losses_are_read(tmp_path, amp):
    cfg = toy_config(tmp_path, amp=amp, device=DEVICE)
    cfg.optim_wrapper.clip_grad = dict(max_norm=1)
    runner = run(cfg)
    runner.precision.scaler.update(1.0)  # no overflow
    runner.optim_wrapper.clip_grad_kwargs = dict(max_norm=1)
    stepper, batches = Stepper(runner), [dict(inputs=[*torch.randn(2, 4)]) for _ in range(3)]
    runner.model.train()
    with counting() as counts:
        result = stepper(batches)
        assert not counts.waits
        assert result["grad_norm"] > 0 and not result.failed
    assert counts.waits.total() == 1
    assert counts.launches["_fused_adamw_"] == 2  # with and without weight decay


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
@on_device
def test_bad_steps_signals_and_resuming_on_a_device(tmp_path, optimizer):
    """Results are read a step late there, which must change nothing."""

    def config(name, **changes):
        cfg = toy_config(tmp_path / name, device=DEVICE, **changes)
        cfg.optim_wrapper.optimizer.type = optimizer
        cfg.default_hooks.logger.interval = cfg.train_cfg.val_interval = 100
        return cfg

    with pytest.raises(TrainingError, match=r"(?s)since step 7.*iter_4\.pth"):
        run(config("diverged", fault=("nan", range(7, 13))))
    assert [path.name for path in tmp_path.glob("diverged/*.pth")] == ["iter_4.pth"]

    with pytest.raises(Stopped, match="after step 5"):
        run(config("parts", fault=("terminate", [5])))
    for name in ("whole", "parts"):
        run(config(name, fault=("nan", [6])), resume="iter_5.pth" if name == "parts" else None)
    assert_identical(tmp_path / "parts/iter_12.pth", tmp_path / "whole/iter_12.pth")
    last = saved(tmp_path / "whole/iter_12.pth")
    assert last["state_dict"]["layers.1.num_batches_tracked"] == 11
    assert all(state.get("step", 11) == 11 for state in last["optimizer"]["state"].values())

    on_cpu = copy.deepcopy(config("parts", fault=("nan", [6])))
    on_cpu.device = "cpu"
    weights = run(on_cpu, resume="iter_5.pth").model.state_dict()
    torch.testing.assert_close(weights["layers.3.weight"], last["state_dict"]["layers.3.weight"])
