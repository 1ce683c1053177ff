"""Moved; import from the package."""

from .checkpoint import to_plain

__all__ = ["to_plain"]
