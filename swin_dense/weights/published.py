"""Where the authors' ImageNet classifiers are published."""

_WINDOWS = {"tiny": (7,), "small": (7,), "base": (7, 12), "large": (7, 12)}


def imagenet_source(arch: str, window_size: int = 7) -> str:
    """The hub id of one size's ImageNet weights, at the nearest published window."""
    window = min(_WINDOWS[arch], key=lambda published: abs(published - window_size))
    return f"microsoft/swin-{arch}-patch4-window{window}-{32 * window}"
