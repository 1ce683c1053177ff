"""Reading any weights file safely, downloads, and our checkpoint format. It needs torch alone."""

from .checkpoint import Checkpoint, read_checkpoint, to_plain, write_checkpoint
from .files import DamagedFile
from .published import PUBLISHED, published_config, published_source
from .sources import find_checkpoint, list_checkpoints

__all__ = [
    "PUBLISHED",
    "Checkpoint",
    "DamagedFile",
    "find_checkpoint",
    "list_checkpoints",
    "published_config",
    "published_source",
    "read_checkpoint",
    "to_plain",
    "write_checkpoint",
]
