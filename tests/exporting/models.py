"""Tiny models whose every weight matters, and their exports."""

from functools import cache

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch.nn import functional as F

from swin_dense.config.files import load_config
from swin_dense.config.model import set_num_classes
from swin_dense.config.slim import slim
from swin_dense.exporting.tracing import trace
from swin_dense.tasks import task_for
from swin_dense.tasks.traceable import TraceableBackbone
from tests.inference.models import CLASSES


def tiny_model(name, options=None):
    """A config and its model. Biases, tables and running statistics are far from their defaults."""
    cfg = load_config(name)
    slim(cfg)
    cfg.model.backbone.update(embed_dims=16, depths=[1, 1, 1, 1], num_heads=[1, 2, 2, 4])
    _halve_backbone_widths(cfg.model)
    set_num_classes(cfg.model, len(CLASSES))
    cfg.merge_from_dict({f"model.{key}": value for key, value in (options or {}).items()})
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmengine"):
        model = revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
    for key, tensor in model.state_dict().items():
        if "coords" in key:  # which states the pretrained window
            continue
        if "table" in key or "pos_embed" in key:
            tensor.normal_()
        elif tensor.dim() > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5 * (0.3 if "rpn_reg" in key else 1))
        elif key.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.02 if "conv_logits" in key else 0.2)
    return cfg, model


def _halve_backbone_widths(model):
    for name in ("neck", "decode_head", "auxiliary_head", "head", "panoptic_head"):
        if isinstance(part := model.get(name), dict):
            part["in_channels"] = (np.array(part["in_channels"]) // 2).tolist()


def tiny_net(name, options=None, backbone_only=False):
    cfg, model = tiny_model(name, options)
    return (TraceableBackbone if backbone_only else task_for(cfg).traceable)(model)


@cache
def whole_export(name):
    """A model with shifted windows on its first and last level, and its graph. Change neither."""
    net = tiny_net(name, {"backbone.depths": [2, 1, 1, 2]})
    return net, trace(net)


def photos(batch, height, width, channels=3):
    random = torch.Generator().manual_seed(height * width)
    blobs = torch.rand(batch, channels, height // 12 + 1, width // 12 + 1, generator=random)
    x = F.interpolate(blobs, (height, width), mode="bilinear")
    return (x * 215 + torch.rand(x.shape, generator=random) * 40).round().numpy()
