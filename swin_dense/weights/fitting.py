"""Moved; import from the package."""

from .backbone_loading import check_whole

__all__ = ["check_whole"]
