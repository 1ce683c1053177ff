"""The checks that refuse an argument of SwinDense by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn

from torch import nn

from ..errors import ConfigError
from .weights.architecture import SIZES, Size, sizes_of

BACKENDS = ("auto", "torch", "triton", "reference")
ACTIVATIONS = ("GELU", "ReLU", "ReLU6", "LeakyReLU", "ELU", "SiLU", "Sigmoid", "Tanh")


@dataclass(frozen=True)
class BlockOptions:
    """What the blocks of a stage have in common."""

    window_size: int
    shift_small_maps: bool
    mlp_ratio: float
    qkv_bias: bool
    qk_scale: float | None
    drop_rate: float
    attn_drop_rate: float
    norm: Callable[[int], nn.Module]
    activation: Callable[[], nn.Module]
    with_cp: bool
    backend: str
    pretrained_window_size: int = 0  # for V2; 0 stands for `window_size`


def refuse(name: str, value: object, remedy: str) -> NoReturn:
    raise ConfigError(f"SwinDense cannot honour {name}={value!r}: {remedy}.")


def integer(name: str, value: Any, lowest: int = 1, highest: int | None = None) -> int:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < lowest or (highest is not None and value > highest):
        span = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
        refuse(name, value, f"give a whole number {span}")
    return int(value)


def integers(
    name: str, values: Any, lowest: int = 1, highest: int | None = None
) -> tuple[int, ...]:
    if not isinstance(values, Sequence) or isinstance(values, str) or not values:
        refuse(name, values, "give a list of whole numbers")
    return tuple(integer(f"{name}[{i}]", value, lowest, highest) for i, value in enumerate(values))


def pair(name: str, value: Any) -> tuple[int, int]:
    sides = integers(name, value) if isinstance(value, Sequence) else (integer(name, value),)
    if len(sides) > 2:
        refuse(name, value, "give one number, or a height and a width")
    return sides[0], sides[-1]


def square(name: str, value: Any) -> int:
    height, width = pair(name, value)
    if height != width:
        refuse(name, value, "height and width must be equal")
    return height


def window_sizes(value: Any, stages: int) -> tuple[int, ...]:
    """Each stage's window. Two numbers are a height and a width; more are one for each stage."""
    if not isinstance(value, Sequence) or len(value) <= 2:
        return (square("window_size", value),) * stages
    if len(value) != stages:
        refuse("window_size", value, f"give one number, or one for each of the {stages} stages")
    return integers("window_size", value)


def positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        refuse(name, value, "give a number above 0")
    return float(value)


def rate(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        refuse(name, value, "give a number that is at least 0 and below 1")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):  # the text "false" would otherwise count as true
        refuse(name, value, "give True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        refuse(name, value, f"choose from {', '.join(choices)}")
    return value


def size_of(arch: str, variant: str, embed_dims: Any, depths: Any, num_heads: Any) -> Size:
    """The size called `arch`, with whatever is not None in place of its own values."""
    named = sizes_of(variant)[choice("arch", arch, tuple(SIZES))]
    size = Size(
        named.embed_dims if embed_dims is None else integer("embed_dims", embed_dims),
        named.depths if depths is None else integers("depths", depths),
        named.num_heads if num_heads is None else integers("num_heads", num_heads),
    )
    stages = len(size.depths)
    if len(size.num_heads) < stages:
        refuse("num_heads", size.num_heads, f"give one number for each of the {stages} stages")
    for stage, heads in enumerate(size.num_heads[:stages]):
        if (width := size.embed_dims * 2**stage) % heads:
            cause = f"{heads} heads do not divide the {width} channels of stage {stage}"
            refuse("num_heads", size.num_heads, cause)
    return Size(size.embed_dims, size.depths, size.num_heads[:stages])


def pretrained_windows(sizes: Any, variant: str, own: Sequence[int]) -> tuple[int, ...]:
    """Each stage's window in pretraining, or 0 where it is left to the weights.

    A given 0 stands for the stage's entry in `own`, as in the authors' code.
    """
    stages = len(own)
    if sizes is None:
        return (0,) * stages
    if variant != "v2":
        refuse("pretrained_window_sizes", sizes, 'only variant="v2" has them')
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * stages
    sizes = integers("pretrained_window_sizes", sizes, 0)
    if len(sizes) < stages or 1 in sizes:
        refuse("pretrained_window_sizes", sizes, f"give 2 or more for each of the {stages} stages")
    return tuple(size or window for size, window in zip(sizes, own, strict=False))


def check_strides(strides: Any, patch_size: int, stages: int) -> None:
    expected = (patch_size, *[2] * (stages - 1))
    if strides is not None and integers("strides", strides)[:stages] != expected:
        refuse("strides", strides, f"patches do not overlap and merge 2x2, so give {expected}")


def norm_from(norm_cfg: Any) -> Callable[[int], nn.Module]:
    settings = _settings("norm_cfg", norm_cfg, "LN")
    if settings.pop("type") not in ("LN", "LayerNorm", nn.LayerNorm):
        refuse("norm_cfg", norm_cfg, "Swin normalises each token, so the type must be 'LN'")
    eps = positive("norm_cfg.eps", settings.pop("eps", 1e-5))
    trained = flag("norm_cfg.requires_grad", settings.pop("requires_grad", True))
    if not settings.pop("elementwise_affine", True) or settings:
        refuse("norm_cfg", norm_cfg, "only `eps` and `requires_grad` can be changed")
    return lambda width: nn.LayerNorm(width, eps).requires_grad_(trained)


def activation_from(act_cfg: Any) -> Callable[[], nn.Module]:
    settings = _settings("act_cfg", act_cfg, "GELU")
    kind = settings.pop("type")
    name = "SiLU" if kind == "Swish" else getattr(kind, "__name__", kind)
    build = partial(getattr(nn, choice("act_cfg.type", name, ACTIVATIONS)), **settings)
    try:
        build()
    except TypeError:
        refuse("act_cfg", act_cfg, f"torch.nn.{name} does not take these arguments")
    return build


def checkpoint_from(init_cfg: Any) -> Any:
    """The weights that `init_cfg` names, or None."""
    if not init_cfg:
        return None
    entry = init_cfg[0] if isinstance(init_cfg, list | tuple) and len(init_cfg) == 1 else init_cfg
    settings = _settings("init_cfg", entry, "Pretrained")
    checkpoint = settings.pop("checkpoint", None)
    # load_weights finds the backbone in a whole model's file itself, and reads it on the CPU.
    settings.pop("map_location", None)
    prefix = settings.pop("prefix", None)
    kind = settings.pop("type")
    if getattr(kind, "__name__", kind) not in ("Pretrained", "PretrainedInit") or not checkpoint:
        refuse("init_cfg", init_cfg, "give dict(type='Pretrained', checkpoint=...) or None")
    if settings or prefix not in (None, "", "backbone", "backbone."):
        refuse("init_cfg", init_cfg, "beside the checkpoint, only prefix='backbone' can be given")
    return checkpoint


def _settings(name: str, cfg: Any, default_type: str) -> dict[str, Any]:
    if cfg is not None and not isinstance(cfg, Mapping):
        refuse(name, cfg, f"give a dict such as dict(type={default_type!r})")
    return {"type": default_type, **(cfg or {})}
