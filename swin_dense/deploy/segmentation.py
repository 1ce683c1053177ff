"""UPerNet's head as ONNX nodes."""

from typing import Any

from .graph import FLOAT, Value, concat
from .layers import after_convolution, apply, bilinear_weights, require, require_setting, resize


def logits_of(head: Any, levels: list[Value]) -> Value:
    """`head(levels)`, at the finest level's size."""
    require("decode head", head, "UPerHead")
    *finer, coarsest = (levels[i] for i in head.in_index)
    context = [coarsest]
    for pool, block in head.psp_modules:
        pooled = apply(block, _adaptive_average(coarsest, pool.output_size))
        context.append(resize(pooled, coarsest, align_corners=head.align_corners))
    top_down = apply(head.bottleneck, concat(context, axis=1))
    maps = [top_down]
    for i in reversed(range(len(finer))):
        lateral = apply(head.lateral_convs[i], finer[i])
        top_down = lateral + resize(top_down, lateral, align_corners=head.align_corners)
        maps.insert(0, apply(head.fpn_convs[i], top_down))
    return apply(head.conv_seg, _fuse(head.fpn_bottleneck, maps, head.align_corners))


def _adaptive_average(x: Value, bins: int) -> Value:
    """ONNX has no adaptive pooling. PyTorch's bins may overlap, and may differ in size."""

    def averaging(size: Value) -> Value:
        number, cell = x.graph.constant([[i] for i in range(bins)]), size.arange()
        start, stop = number * size // bins, ((number + 1) * size + (bins - 1)) // bins
        return ((cell >= start) & (cell < stop)).to(FLOAT) / (stop - start).to(FLOAT)

    return averaging(x.size(2)) @ x @ averaging(x.size(3)).permute(1, 0)


def _fuse(block: Any, maps: list[Value], align_corners: bool) -> Value:
    """`block` of all maps, upsampled to the first one's size and concatenated.

    As in openmmlab/seg/fusion.py, the convolution's nine taps are applied to each map at its own
    size. Upsampling, shifting and summing them is then one matrix product along each axis.
    """
    conv, first = block.conv, maps[0]
    require("layer", conv, "Conv2d")
    require_setting("padding_mode", conv.padding_mode, "zeros")
    weights, channels = conv.weight.chunk(len(maps), dim=1), conv.out_channels
    bias = [] if conv.bias is None else [conv.bias]
    total = first.op("Conv", weights[0], *bias, pads=[1] * 4)
    batch, height, width = first.size(0), first.size(2), first.size(3)
    for x, weight in zip(maps[1:], weights[1:], strict=True):
        by_tap = weight.permute(0, 2, 3, 1).reshape(9 * channels, -1, 1, 1)
        taps = x.op("Conv", by_tap).reshape(-1, 3, x.size(2), x.size(3))  # by column tap
        taps = taps.permute(0, 2, 1, 3).reshape(-1, 3 * x.size(3))
        wide = taps @ _upsampling(x.size(3), width, align_corners).permute(1, 0)
        wide = wide.reshape(batch, channels, -1, width)  # its rows: by row tap
        total = total + _upsampling(x.size(2), height, align_corners) @ wide
    return after_convolution(block, total)


def _upsampling(size: Value, new_size: Value, align_corners: bool) -> Value:
    """(new_size, 3 taps * size): what each output position reads along one axis."""
    read = new_size.arange().unsqueeze(1) + [-1, 0, 1]  # noqa: RUF005
    inside = (read >= 0) & (read < new_size)  # the rest is the convolution's padding
    last = (size - 1).to(FLOAT)
    if align_corners:
        places = read.to(FLOAT) * (last / (new_size - 1).op("Max", 1).to(FLOAT))
    else:
        places = (read.to(FLOAT) + 0.5) * (size.to(FLOAT) / new_size.to(FLOAT)) - 0.5
    weights = bilinear_weights(places.clamp(0.0, last), size.arange().to(FLOAT))
    return (weights * inside.to(FLOAT).unsqueeze(2)).reshape(new_size, -1)
