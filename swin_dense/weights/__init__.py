"""Weights and checkpoints: where they come from, other libraries' layouts, and loading them."""

from .checkpoint import Checkpoint, find_checkpoint, read_checkpoint, write_checkpoint
from .files import DamagedFile
from .folders import list_checkpoints
from .imagenet import imagenet_source
from .loading import load_weights, remap_in_place
from .model_loading import load_model_weights
from .plain import to_plain
from .report import LoadReport
from .sources import fetch

__all__ = [
    "Checkpoint",
    "DamagedFile",
    "LoadReport",
    "fetch",
    "find_checkpoint",
    "imagenet_source",
    "list_checkpoints",
    "load_model_weights",
    "load_weights",
    "read_checkpoint",
    "remap_in_place",
    "to_plain",
    "write_checkpoint",
]
