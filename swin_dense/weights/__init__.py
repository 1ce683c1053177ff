"""Weights and checkpoints: where they come from, other libraries' layouts, and loading them."""

from .backbone_loading import backbone_arguments, load_weights, remap_in_place
from .checkpoint import Checkpoint, read_checkpoint, to_plain, write_checkpoint
from .files import DamagedFile
from .load_report import LoadReport
from .model_loading import load_model_weights
from .published import PUBLISHED, imagenet_source, published_config, published_source
from .sources import find_checkpoint, list_checkpoints

__all__ = [
    "PUBLISHED",
    "Checkpoint",
    "DamagedFile",
    "LoadReport",
    "backbone_arguments",
    "find_checkpoint",
    "imagenet_source",
    "list_checkpoints",
    "load_model_weights",
    "load_weights",
    "published_config",
    "published_source",
    "read_checkpoint",
    "remap_in_place",
    "to_plain",
    "write_checkpoint",
]

fetch = find_checkpoint  # the old name
