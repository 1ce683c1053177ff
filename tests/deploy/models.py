"""Tiny models whose every weight matters, and their exports."""

import numpy as np
import onnx
import onnxruntime
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch.nn import functional as F

from swin_dense.config.files import load_config
from swin_dense.config.slim import slim
from swin_dense.config.walk import set_num_classes
from swin_dense.deploy.models import graph_of

CLASSES = ["cat", "Hündin", '猫 "quoted", <b>']


def tiny_model(name, options=None):
    """A config and its model. Biases, tables and running statistics are far from their defaults."""
    cfg = load_config(name)
    slim(cfg)
    cfg.model.backbone.update(embed_dims=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 2, 4])
    _halve_backbone_widths(cfg.model)
    set_num_classes(cfg.model, len(CLASSES))
    cfg.merge_from_dict({f"model.{key}": value for key, value in (options or {}).items()})
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmengine"):
        model = revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
    for key, tensor in model.state_dict().items():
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
    for name in ("neck", "decode_head", "auxiliary_head", "head"):
        if isinstance(part := model.get(name), dict):
            part["in_channels"] = (np.array(part["in_channels"]) // 2).tolist()


def session_of(model, backbone_only=False):
    graph, outputs = graph_of(model, backbone_only)
    file = graph.model(outputs, {})
    onnx.checker.check_model(file, full_check=True)
    return open_session(file.SerializeToString())


def open_session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def photos(batch, height, width, bands=3):
    random = torch.Generator().manual_seed(height * width)
    blobs = torch.rand(batch, bands, height // 12 + 1, width // 12 + 1, generator=random)
    x = F.interpolate(blobs, (height, width), mode="bilinear")
    return (x * 215 + torch.rand(x.shape, generator=random) * 40).round().numpy()
