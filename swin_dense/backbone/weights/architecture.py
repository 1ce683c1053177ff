"""The four sizes, their ImageNet weights, and the architecture that a backbone's tensors imply."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ...checkpoints.published import RELEASES
from .layouts import TABLE


@dataclass(frozen=True)
class Size:
    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]


SIZES = {  # arXiv 2103.14030, table 7
    "tiny": Size(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "small": Size(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    "base": Size(128, (2, 2, 18, 2), (4, 8, 16, 32)),
    "large": Size(192, (2, 2, 18, 2), (6, 12, 24, 48)),
}

_V1_WINDOWS = {"tiny": (7,), "small": (7,), "base": (7, 12), "large": (7, 12)}
_V2_NAMES = {8: "window8-256", 16: "window16-256"}
_V2_LARGE_NAMES = {16: "window12to16-192to256-22kto1k-ft", 24: "window12to24-192to384-22kto1k-ft"}
_MIXERS = {
    (SIZES["base"], 7): "base_patch4_window7_224",
    (replace(SIZES["tiny"], num_heads=(4, 8, 16, 32)), 8): "tiny_c24_patch4_window8_256",
    (replace(SIZES["tiny"], num_heads=(8, 16, 32, 64)), 8): "tiny_c12_patch4_window8_256",
    (replace(SIZES["tiny"], num_heads=(16, 32, 64, 128)), 8): "tiny_c6_patch4_window8_256",
}


def sizes_of(variant: str) -> dict[str, Size]:
    if variant != "mixer":
        return SIZES
    heads = (4, 8, 16, 32)  # 24 channels each, as in the first of the published tiny Mixers
    return SIZES | {name: replace(SIZES[name], num_heads=heads) for name in ("tiny", "small")}


def size_name(size: Size, variant: str) -> str | None:
    return next((name for name, known in sizes_of(variant).items() if known == size), None)


def imagenet_source(size: Size, window_size: int, variant: str) -> str | None:
    """The authors' ImageNet weights of this size. Only a Mixer needs exactly its own window."""
    if variant == "mixer":
        name = _MIXERS.get((size, window_size))
        return name and f"{RELEASES}/v1.0.5/swin_mlp_{name}.pth"
    if (arch := size_name(size, variant)) is None:
        return None
    v2_names = _V2_LARGE_NAMES if arch == "large" else _V2_NAMES
    windows = v2_names if variant == "v2" else _V1_WINDOWS[arch]
    window = min(windows, key=lambda published: abs(published - window_size))
    if variant == "v2":
        return f"microsoft/swinv2-{arch}-patch4-{v2_names[window]}"
    return f"microsoft/swin-{arch}-patch4-window{window}-{32 * window}"


@dataclass(frozen=True)
class Architecture:
    variant: str
    width: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    window: int  # 0 for V2, whose parameters do not show it

    @classmethod
    def of(cls, backbone: Mapping[str, Tensor], variant: str = "v1") -> "Architecture":
        """Read from tensors under our names. What an incomplete backbone does not show is 0."""
        depths: dict[int, int] = defaultdict(int)
        heads: dict[int, int] = defaultdict(int)
        width = window = 0
        for key, tensor in backbone.items():
            if not tensor.ndim or not (match := re.match(r"stages\.(\d+)\.blocks\.(\d+)\.", key)):
                continue
            stage = int(match[1])
            depths[stage] = max(depths[stage], int(match[2]) + 1)
            if key.endswith(TABLE):
                heads[stage] = tensor.shape[-1]
                window = max(window, window_of(tensor))
            elif key.endswith("attn.logit_scale"):
                heads[stage] = len(tensor)
            elif key.endswith("spatial_mlp.weight") and tensor.ndim == 3 and tensor.numel():
                heads[stage], window = len(tensor) // tensor.shape[1], math.isqrt(tensor.shape[1])
            elif stage == 0 and key.endswith("mlp.fc1.weight"):
                width = tensor.shape[-1]
        stages = range(max(depths, default=-1) + 1)
        return cls(
            variant,
            width,
            tuple(depths[i] for i in stages),
            tuple(heads[i] for i in stages),
            window,
        )

    @property
    def size(self) -> str | None:
        """tiny, small, base or large, if it is one of the paper's."""
        return size_name(Size(self.width, self.depths, self.heads), self.variant)

    @property
    def arguments(self) -> str:
        if self.size:
            return f'arch="{self.size}"'
        return f"embed_dims={self.width}, depths={self.depths}, num_heads={self.heads}"

    def __str__(self) -> str:
        name = f"Swin-{self.size[0].upper()} ({self.size}: " if self.size else "a Swin ("
        return f"{name}width {self.width}, depths {self.depths}, heads {self.heads})"


def window_of(table: Tensor) -> int:
    """The window size M of a bias table of shape ((2M-1)^2, heads)."""
    return (math.isqrt(len(table)) + 1) // 2
