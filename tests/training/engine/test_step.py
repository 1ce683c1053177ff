import pytest
import torch
from mmengine.runner import Runner

from benchmarks.gpu_counter import counting
from swin_dense.training.engine.step import Stepper, merged_groups
from swin_dense.training.isolation import isolated
from tests.training.engine.toy import run, toy_config


def test_the_update_and_the_logs_are_mmengines(tmp_path):
    """With clipping, and with groups of two kinds."""
    cfg = toy_config(tmp_path)
    cfg.optim_wrapper.clip_grad = dict(max_norm=0.5)
    ours = run(cfg)
    with isolated():
        theirs = Runner.from_cfg(cfg)
        theirs.train()
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)
    assert len(ours.optim_wrapper.optimizer.param_groups) == 6
    for name in ("loss", "loss_fit", "grad_norm"):
        logged = [each.message_hub.get_scalar(f"train/{name}").data[0] for each in (ours, theirs)]
        assert logged[0] == pytest.approx(logged[1]) and max(logged[0]) > 0.5


@pytest.mark.parametrize("clip_grad", [None, dict(max_norm=1)])
@pytest.mark.parametrize("amp", [None, "fp16"])
def test_a_step_waits_for_the_device_once(tmp_path, amp, clip_grad):
    wrapper = dict(optimizer=dict(type="SGD", lr=0.01, foreach=True), clip_grad=clip_grad)
    loop = dict(type="IterBasedTrainLoop", max_iters=1)
    runner = run(toy_config(tmp_path, optim_wrapper=wrapper, amp=amp, train_cfg=loop))
    runner.precision.scaler.update(1.0)  # no overflow
    runner.optim_wrapper.clip_grad_kwargs = clip_grad
    stepper, batches = Stepper(runner), [dict(inputs=[*torch.randn(2, 4)]) for _ in range(3)]
    runner.model.train()
    with counting(runner.model) as counts:
        assert "grad_norm" in stepper(batches).losses
    assert counts.waits == {"tolist": 1}


def test_the_optimizers_launches_do_not_grow_with_the_parameters():
    def launches(count):
        parameters = torch.nn.ParameterList(torch.ones(3) for _ in range(count))
        groups = [dict(params=[p], weight_decay=i % 2) for i, p in enumerate(parameters)]
        optimizer = torch.optim.AdamW(groups, foreach=True)
        sum(parameters).sum().backward()
        with counting(parameters) as counts, merged_groups(optimizer):
            optimizer.step()
        return sum("foreach" in launch.name for launch in counts.log)

    assert 0 < launches(40) == launches(2)
