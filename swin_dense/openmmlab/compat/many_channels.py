"""Normalising images that are neither grey nor RGB."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import ImgDataPreprocessor

from . import repair


@repair
def normalise_any_number_of_channels() -> None:
    """Without this, detectors' preprocessors assert that `mean` has one or three values."""
    upstream_init = ImgDataPreprocessor.__init__

    @functools.wraps(upstream_init)
    def init(
        self: ImgDataPreprocessor,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if mean is None or std is None or len(mean) in (1, 3):
            upstream_init(self, mean, std, *args, **kwargs)
        else:
            upstream_init(self, mean[:1], std[:1], *args, **kwargs)
            self.mean, self.std = torch.tensor([mean, std]).view(2, -1, 1, 1).unbind()

    ImgDataPreprocessor.__init__ = init
