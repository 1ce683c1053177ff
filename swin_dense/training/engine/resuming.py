"""The state of training beyond the weights: optimizer, schedule, loss scale and position."""

import logging
from typing import Any

from ...checkpoints import Checkpoint, to_plain
from ...errors import CheckpointError
from ...messages import option

_log = logging.getLogger("swin_dense")


def training_state(runner: Any) -> dict[str, Any]:
    """Under mmengine's keys, so that its own Runner can resume from it too."""
    return dict(
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or ()],
        message_hub=dict(log_scalars={}, runtime_info={}, resumed_keys={}),
        loss_scaler=runner.precision.scaler.state_dict(),
        schedule=_schedule(runner),
    )


def restore_training_state(runner: Any, checkpoint: Checkpoint) -> None:
    state, loop, wrapper = checkpoint.extra, runner.train_loop, runner.optim_wrapper
    loop._epoch, loop._iter = _position(runner, checkpoint)
    fresh = [{k: v for k, v in group.items() if k != "params"} for group in wrapper.param_groups]
    if len(state["optimizer"]["param_groups"]) != len(wrapper.optimizer.param_groups):
        raise CheckpointError(
            f"Cannot resume from {checkpoint.path}: its optimizer groups the parameters otherwise. "
            f"Repeat that run's settings, or start a new run from it with {option('load_from')}."
        )
    wrapper.load_state_dict(dict(state["optimizer"]))
    if state["loss_scaler"]:
        runner.precision.scaler.load_state_dict(state["loss_scaler"])

    schedulers = runner.param_schedulers or ()
    if state["schedule"] == _schedule(runner) and _rates(fresh) == _rates(wrapper.param_groups):
        for scheduler, saved in zip(schedulers, state["param_schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        return
    _log.warning("The schedule is not the checkpoint's. The run follows the new one.")
    for group, settings in zip(wrapper.param_groups, fresh, strict=True):
        group.update(settings)
    for step in range(1, loop._iter + 1):
        ends_epoch = (
            step % len(loop.dataloader) == 0 and step // len(loop.dataloader) <= loop._epoch
        )
        for scheduler in schedulers:
            if ends_epoch or not scheduler.by_epoch:
                scheduler.step()


def _schedule(runner: Any) -> dict[str, Any]:
    """Everything that decides the learning rate at each step."""
    cfg = runner.cfg
    return to_plain(
        dict(
            steps=runner.max_iters,
            steps_per_epoch=len(runner.train_dataloader) if runner.counts_epochs else None,
            schedulers=cfg.get("param_scheduler"),
            optimizer=cfg.optim_wrapper.get("optimizer"),
            lr_scale=runner.lr_scale,
        )
    )


def _rates(groups: list[dict[str, Any]]) -> list[float | None]:
    """What `paramwise_cfg` made of each layer, before any scheduler."""
    keys = ("lr", "weight_decay")
    return [group.get(f"initial_{key}", group.get(key)) for group in groups for key in keys]


def _position(runner: Any, checkpoint: Checkpoint) -> tuple[int, int]:
    """Epochs and steps done. With another batch size, the same share of the data is done."""
    epoch, step = checkpoint.meta["epoch"], checkpoint.meta["iter"]
    if not runner.counts_epochs:
        return 0, step
    now, before = len(runner.train_dataloader), checkpoint.extra["schedule"]["steps_per_epoch"]
    return (epoch, step * now // before) if before else (step // now, step)
