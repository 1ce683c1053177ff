"""Moved; import from the package."""

from .sources import list_checkpoints

__all__ = ["list_checkpoints"]
