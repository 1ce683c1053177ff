"""Where the authors' ImageNet weights of each backbone are."""

from dataclasses import replace

from ...checkpoints.published import RELEASES
from .architecture import SIZES, Size, size_name

_V1_WINDOWS = {"tiny": (7,), "small": (7,), "base": (7, 12), "large": (7, 12)}
_V2_NAMES = {8: "window8-256", 16: "window16-256"}
_V2_LARGE_NAMES = {16: "window12to16-192to256-22kto1k-ft", 24: "window12to24-192to384-22kto1k-ft"}
_MIXERS = {
    (SIZES["base"], 7): "base_patch4_window7_224",
    (replace(SIZES["tiny"], num_heads=(4, 8, 16, 32)), 8): "tiny_c24_patch4_window8_256",
    (replace(SIZES["tiny"], num_heads=(8, 16, 32, 64)), 8): "tiny_c12_patch4_window8_256",
    (replace(SIZES["tiny"], num_heads=(16, 32, 64, 128)), 8): "tiny_c6_patch4_window8_256",
}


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
