"""What `backend="auto"` takes in a run: checked once on each node, and the same on every rank."""

import logging
import socket

import torch
from mmengine.dist import all_gather_object, get_rank
from torch import nn

from ...backbone import SwinDense, record
from ...diagnostics.backends import short_check
from ...ops.modes import on_accelerator

_log = logging.getLogger("swin_dense")


def agree_on_backend(model: nn.Module, dtype: torch.dtype) -> None:
    """`dtype` is checked if it has no record. Validation runs in float32, and goes by its own."""
    dtypes = dict.fromkeys([dtype, torch.float32])
    for net in (module for module in model.modules() if isinstance(module, SwinDense)):
        weight = next(net.parameters())
        is_auto = any(getattr(module, "backend", None) == "auto" for module in net.modules())
        if not (is_auto and net.workload and on_accelerator(weight)):
            continue
        keys = [record.Key(weight.device, each, net.workload) for each in dtypes]
        place = socket.gethostname(), keys[0].path  # the path tells kinds of GPU apart
        choices = []
        if all_gather_object(place).index(place) == get_rank():
            choices = [short_check(net, keys[0])]
            choices += [record.read(key) or record.Choice() for key in keys[1:]]
        nodes = [each for each in all_gather_object(choices) if each]
        agreed = [min(each, key=_is_triton) for each in zip(*nodes, strict=True)]
        for key, choice in zip(keys, agreed, strict=True):
            record.use(key, choice.backend)
        if not nodes[0][0].note.startswith("the record"):  # else rank 0 has warned of it
            hint = "" if _is_triton(agreed[0]) else " `swin-dense benchmark` says more."
            _log.info(f"Backend: {agreed[0].backend} ({agreed[0].note}).{hint}")


def _is_triton(choice: record.Choice) -> bool:
    return choice.backend == "triton"
