"""PyTorch's and mmcv's layers as ONNX nodes, and the refusal of all others."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .graph import Value

_LIBRARIES = ("torch", "mmcv", "mmengine", "mmdet", "mmseg", "swin_dense")


class NoOnnxForm(Exception):
    """Its message names the part of the model, as in "its neck, PAFPN"."""


def kind_of(part: Any) -> str:
    """A part's class name. Subclasses and namesakes may compute anything, so they do not count."""
    kind = type(part)
    if kind.__module__.partition(".")[0] not in _LIBRARIES:
        return f"{kind.__module__}.{kind.__name__}"
    ours = kind.__module__.startswith("swin_dense.")  # with the values of upstream's class
    return kind.__name__.lstrip("_").removeprefix("Fast") if ours else kind.__name__


def require(role: str, part: Any, *kinds: str) -> None:
    if kind_of(part) not in kinds:
        raise NoOnnxForm(f"its {role}, {kind_of(part)}")


def require_setting(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise NoOnnxForm(f"its setting {name}={value!r}")


def apply(layers: nn.Module | Iterable[nn.Module], x: Value) -> Value:
    """One layer, or several in turn, as in evaluation."""
    if isinstance(layers, Iterable):
        for layer in layers:
            x = apply(layer, x)
        return x
    require("layer", layers, *_LAYERS)
    return _LAYERS[kind_of(layers)](layers, x)


def after_convolution(block: Any, x: Value) -> Value:
    """The norm and activation of one of mmcv's ConvModules."""
    require_setting("order", block.order, ("conv", "norm", "act"))
    require_setting("with_explicit_padding", block.with_explicit_padding, False)
    x = apply(block.norm, x) if block.with_norm else x
    return apply(block.activate, x) if block.with_activation else x


def resize(x: Value, like: Value, mode: str = "linear", align_corners: bool = False) -> Value:
    """`F.interpolate` of an NCHW map to the height and width of another."""
    coordinates = "align_corners" if align_corners else "half_pixel"
    return x.op(
        "Resize",
        None,
        None,
        [x.op("Shape", end=2), like.op("Shape", start=2)],
        mode=mode,
        coordinate_transformation_mode="asymmetric" if mode == "nearest" else coordinates,
        nearest_mode="floor",
    )


def pad_to(x: Value, height: Value, width: Value, value: float = 0.0) -> Value:
    """An NCHW map, padded at the bottom and right."""
    return x.op("Pad", [0, 0, 0, 0, 0, 0, height - x.size(2), width - x.size(3)], float(value))


def bilinear_weights(places: Value, cells: Value) -> Value:
    """(..., cells): what a sample at each place takes from each cell of a row, zero beyond it."""
    return (1.0 - (places.unsqueeze(-1) - cells).op("Abs")).op("Relu")


def _linear(layer: Any, x: Value) -> Value:
    x = x @ layer.weight.T
    return x if layer.bias is None else x + layer.bias


def _convolution(layer: Any, x: Value) -> Value:
    require_setting("padding_mode", layer.padding_mode, "zeros")
    extra = dict(output_padding=layer.output_padding) if layer.transposed else {}
    return x.op(
        "ConvTranspose" if layer.transposed else "Conv",
        layer.weight,
        *([] if layer.bias is None else [layer.bias]),
        kernel_shape=layer.kernel_size,
        strides=layer.stride,
        pads=layer.padding * 2,
        dilations=layer.dilation,
        group=layer.groups,
        **extra,
    )


def _batch_norm(layer: Any, x: Value) -> Value:
    require_setting("track_running_stats", layer.track_running_stats, True)
    mean, variance = layer.running_mean, layer.running_var
    weight = layer.weight if layer.affine else mean.new_ones(len(mean))
    bias = layer.bias if layer.affine else mean.new_zeros(len(mean))
    return x.op("BatchNormalization", weight, bias, mean, variance, epsilon=layer.eps)


def _group_norm(layer: Any, x: Value) -> Value:
    groups = layer.num_groups
    members = x.size(2) * x.size(3) * (layer.num_channels // groups)
    grouped = x.reshape(x.size(0), groups, members)
    grouped = grouped.op(
        "LayerNormalization", x.graph.op("Expand", 1.0, members), epsilon=layer.eps
    )
    x = grouped.reshape(x.op("Shape"))
    return x * layer.weight[:, None, None] + layer.bias[:, None, None] if layer.affine else x


def _gelu(layer: Any, x: Value) -> Value:
    if layer.approximate == "tanh":
        return x * (((x + x * x * x * 0.044715) * (2 / math.pi) ** 0.5).op("Tanh") + 1.0) * 0.5
    return x * ((x / 2**0.5).op("Erf") + 1.0) * 0.5  # in the order that runtimes fuse


_LAYERS: dict[str, Callable[[Any, Value], Value]] = {
    "Linear": _linear,
    "Conv2d": _convolution,
    "ConvTranspose2d": _convolution,
    "ConvModule": lambda block, x: after_convolution(block, apply(block.conv, x)),
    "LayerNorm": lambda norm, x: x.op(
        "LayerNormalization", norm.weight, norm.bias, epsilon=norm.eps
    ),
    "GroupNorm": _group_norm,
    **dict.fromkeys(["BatchNorm2d", "SyncBatchNorm", "_BatchNormXd"], _batch_norm),
    "GELU": _gelu,
    "ReLU": lambda _, x: x.op("Relu"),
    "LeakyReLU": lambda layer, x: x.op("LeakyRelu", alpha=float(layer.negative_slope)),
    "ReLU6": lambda _, x: x.op("Clip", 0.0, 6.0),
    "ELU": lambda layer, x: x.op("Elu", alpha=float(layer.alpha)),
    "Sigmoid": lambda _, x: x.op("Sigmoid"),
    "Tanh": lambda _, x: x.op("Tanh"),
    "SiLU": lambda _, x: x * x.op("Sigmoid"),
    "Identity": lambda _, x: x,
}
