"""Shipped configs, loaded once, and slimmed models built from them."""

import copy
from functools import cache

import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import MODELS, DefaultScope

from swin_dense.config.files import load_config
from swin_dense.config.slim import slim

_load = cache(load_config)


def config(name):
    return copy.deepcopy(_load(name))


def slimmed(name):
    cfg = config(name)
    slim(cfg)
    return cfg


def scope_of(cfg):
    return DefaultScope.overwrite_default_scope(cfg.default_scope)


def build(cfg):
    torch.manual_seed(0)
    with scope_of(cfg):
        return MODELS.build(cfg.model).eval()


def batch_of(cfg, pipeline, items):
    with scope_of(cfg):
        return pseudo_collate([Compose(pipeline)(dict(item)) for item in items])


def step_of(pipeline, kind):
    (step,) = [step for step in pipeline if step["type"] == kind]
    return step
