"""An exported graph with its linear layers and convolutions in int8, for ONNX Runtime on a CPU.

Each activation has one fixed range, so an image's result does not depend on its batch. Weights have
a scale for each output channel. ONNX Runtime's `quantize_static` is not used: it measures no
layer's sensitivity, and leaves each linear layer's bias to a pass of its own, which is slower.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node, make_opsetid
from onnx.numpy_helper import from_array, to_array

from ..inference.onnx_files import open_session, run_session, set_outputs

# The stem, V2's position bias and the layers that predict: little work, and all depends on them.
_ALWAYS_FP32 = re.compile(r"patch_embed|cpb_mlp|(rpn|fc)_(cls|reg)|conv_(logits|seg)|/head/")
_MOST_NOISE = 0.06  # of a layer's output; a noisier layer stays in fp32...
_MOST_KEPT = 0.07  # ...up to this share of the layers, and of the weights
_WEIGHT_LEVELS = 63  # seven bits: without VNNI, the sum of two products saturates at 16
_ROI_SAMPLES = 2  # along each side of a bin


@dataclass(frozen=True, eq=False)
class _Layer:
    node: onnx.NodeProto
    weight: np.ndarray  # outputs x inputs, and then a convolution's kernel
    bias: np.ndarray
    output: str  # after the bias, and after a convolution's ReLU

    @property
    def is_conv(self) -> bool:
        return self.weight.ndim > 2


@dataclass(frozen=True)
class _Range:
    step: np.float32
    zero: np.uint8
    power: np.ndarray  # each channel's mean square


def quantize(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> tuple[str, ...]:
    """Change `model`, calibrated on these inputs. Return the layers that were too sensitive."""
    for node in model.graph.node:  # a sample for each pixel takes longer than the backbone
        for setting in node.attribute if node.op_type == "RoiAlign" else ():
            if setting.name == "sampling_ratio" and setting.i <= 0:
                setting.i = _ROI_SAMPLES
    layers = _layers(model.graph)
    ranges = _calibrate(model, layers, images)
    kept = _most_sensitive(layers, ranges)
    names = tuple(layer.node.name.strip("/").rpartition("/")[0].replace("/", ".") for layer in kept)
    _rewrite(model, [layer for layer in layers if layer not in kept], ranges)
    return names


def _layers(graph: onnx.GraphProto) -> list[_Layer]:
    stored, readers = {tensor.name: tensor for tensor in graph.initializer}, defaultdict(list)
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in stored:  # equal tensors are stored once
            stored[node.output[0]] = stored[node.input[0]]
        for name in node.input:
            readers[name].append(node)
    layers = []
    for node in graph.node:
        kind, settings = node.op_type, {setting.name: setting.i for setting in node.attribute}
        if kind not in ("MatMul", "Gemm", "Conv") or not stored.keys() >= {*node.input[1:]}:
            continue
        if _ALWAYS_FP32.search(node.name) or settings.get("group", 1) > 1:
            continue
        weight, *bias = (to_array(stored[name]) for name in node.input[1:])
        weight = weight if kind == "Conv" or settings.get("transB") else weight.T
        last = node
        if len(after := readers[node.output[0]]) == 1:
            added = [to_array(stored[name]) for name in after[0].input if name in stored]
            pair = kind, after[0].op_type, [each.shape for each in added]
            if pair in (("MatMul", "Add", [weight.shape[:1]]), ("Conv", "Relu", [])):
                last, bias = after[0], bias or added
        bias = bias or [np.zeros(len(weight), np.float32)]
        layers.append(_Layer(node, weight, bias[0], last.output[0]))
    return layers


def _calibrate(
    model: onnx.ModelProto, layers: list[_Layer], images: Iterable[np.ndarray]
) -> dict[str, _Range]:
    """Each range holds 0, and spans the mean over the images of their extremes."""
    channel_axes = {layer.node.input[0]: 1 if layer.is_conv else -1 for layer in layers}
    channel_axes |= {layer.output: 1 for layer in layers if layer.is_conv}
    probe = copy.deepcopy(model)
    set_outputs(probe, list(channel_axes))
    session, seen = open_session(probe), defaultdict(list)
    for batch in images:
        for name, x in run_session(session, batch).items():
            axes = list(range(x.ndim))
            power = np.einsum(x, axes, x, axes, [axes[channel_axes[name]]])
            seen[name].append([x.min(initial=0), x.max(initial=0), *power * len(power) / x.size])
    ranges = {}
    for name, rows in seen.items():
        low, high, *power = np.mean(rows, axis=0)
        step = max(high - low, 1e-6) / 255
        ranges[name] = _Range(np.float32(step), np.uint8(round(-low / step)), np.array(power))
    return ranges


def _most_sensitive(layers: list[_Layer], ranges: dict[str, _Range]) -> list[_Layer]:
    def noise(layer: _Layer) -> float:
        """What rounding its input adds to its output, as a share of that."""
        seen, weight = ranges[layer.node.input[0]], layer.weight.swapaxes(0, 1)
        gains = np.square(weight).reshape(len(weight), -1).sum(axis=1)
        return float(seen.step * np.sqrt(gains.sum() / 12 / max(gains @ seen.power, 1e-30)))

    kept, room = [], _MOST_KEPT * sum(layer.weight.size for layer in layers)
    for layer in sorted(layers, key=noise, reverse=True)[: round(_MOST_KEPT * len(layers))]:
        if noise(layer) > _MOST_NOISE and layer.weight.size <= room:
            kept.append(layer)
            room -= layer.weight.size
    return kept


def _rewrite(model: onnx.ModelProto, layers: list[_Layer], ranges: dict[str, _Range]) -> None:
    graph = model.graph
    nodes: list[onnx.NodeProto] = []
    constants: dict[Any, str] = {}  # a layer that runs on several levels is stored once
    quantized: dict[str, str] = {}

    def constant(value: Any) -> str:
        key = value.dtype, value.shape, value.tobytes()
        if key not in constants:
            constants[key] = f"int8/{len(constants)}"
            graph.initializer.append(from_array(np.asarray(value), constants[key]))
        return constants[key]

    def scale_and_zero(name: str) -> list[str]:
        return [constant(ranges[name].step), constant(ranges[name].zero)]

    by_output = {layer.output: layer for layer in layers}
    for node in graph.node:
        if (layer := by_output.get(node.output[0])) is None:
            nodes.append(node)
            continue
        source, target = layer.node.input[0], layer.output
        if source not in quantized:
            quantized[source] = f"{source}/int8"
            operands = [source, *scale_and_zero(source)]
            nodes.append(make_node("QuantizeLinear", operands, [quantized[source]]))
        x, (x_scale, x_zero) = quantized[source], scale_and_zero(source)
        levels, steps = _round_weight(layer)
        w_scale, w_zero = constant(steps), constant(np.int8(0))
        if layer.is_conv:
            bias = (layer.bias / steps.astype(float) / ranges[source].step).clip(-(2**30), 2**30)
            operands = [x, x_scale, x_zero, constant(levels), w_scale, w_zero]
            operands += [*scale_and_zero(target), constant(bias.round().astype(np.int32))]
            quantized[target] = f"{target}/int8"
            nodes.append(make_node("QLinearConv", operands, [quantized[target]], layer.node.name))
            nodes[-1].attribute.extend(layer.node.attribute)
            operands = [quantized[target], *scale_and_zero(target)]
            nodes.append(make_node("DequantizeLinear", operands, [target]))
        else:
            operands = [x, constant(levels.T), x_scale, w_scale, x_zero, w_zero]
            nodes.append(
                make_node("MatMulIntegerToFloat", [*operands, constant(layer.bias)], [target])
            )
            nodes[-1].name, nodes[-1].domain = layer.node.name, "com.microsoft"
    nodes = copy.deepcopy(nodes)
    del graph.node[:]
    graph.node.extend(nodes)
    model.opset_import.append(make_opsetid("com.microsoft", 1))
    set_outputs(model, [output.name for output in graph.output])


def _round_weight(layer: _Layer) -> tuple[np.ndarray, np.ndarray]:
    """As int8, and each output channel's step. One of no weights must still hold its bias."""
    rows = layer.weight.reshape(len(layer.weight), -1)
    steps = np.maximum(np.abs(rows).max(axis=1) / _WEIGHT_LEVELS, 1e-6 * np.abs(layer.bias) + 1e-12)
    return (rows / steps[:, None]).round().astype(np.int8).reshape(layer.weight.shape), steps
