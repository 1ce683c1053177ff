"""Swin-T, V1 or V2, from each library that is installed, with random weights.

Every contender maps images to four feature maps, in its library's own default settings. timm and
torchvision return channels-last maps without output norms, which is a little less work.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swin_dense import SwinDense
from swin_dense.backbone.options import SIZES

OURS = "swin-dense"
PEERS = ("mmdet", "timm", "torchvision", "transformers")
DROP_PATH = 0.2  # the detection recipes' rate
V1_ONLY = {"mmdet", "FlexAttention"}
TINY = SIZES["tiny"]

Size = tuple[int, int]


class Model(NamedTuple):
    variant: str
    window: int


V1 = Model("v1", 7)


class _Wrapped(nn.Module):
    def __init__(self, net: nn.Module, call: Callable[[nn.Module, Tensor], list[Tensor]]) -> None:
        super().__init__()
        self.net, self.call = net, call

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.call(self.net, images)


def mmdet_swin() -> type[nn.Module]:
    import swin_dense.openmmlab  # noqa: F401  (lets mmdet import without compiled mmcv)

    # isort: split
    from mmdet.models.backbones import SwinTransformer

    return SwinTransformer


def _mmdet(size: Size, model: Model) -> nn.Module:
    return mmdet_swin()(window_size=model.window, drop_path_rate=DROP_PATH)


def _timm(size: Size, model: Model) -> nn.Module:
    import timm

    name = "swinv2_tiny_window8_256" if model.variant == "v2" else "swin_tiny_patch4_window7_224"
    # Built for the one size, so that it makes its masks only once.
    return timm.create_model(
        name, features_only=True, img_size=size, window_size=model.window, drop_path_rate=DROP_PATH
    )


def _torchvision(size: Size, model: Model) -> nn.Module:
    from torchvision.models import swin_transformer as swin

    def pyramid(features: nn.Module, x: Tensor) -> list[Tensor]:
        maps = [x := layer(x) for layer in features.children()]
        return maps[1::2]

    v2 = dict(block=swin.SwinTransformerBlockV2, downsample_layer=swin.PatchMergingV2)
    net = swin.SwinTransformer(
        [4, 4],
        TINY.embed_dims,
        list(TINY.depths),
        list(TINY.num_heads),
        [model.window] * 2,
        stochastic_depth_prob=DROP_PATH,
        **(v2 if model.variant == "v2" else {}),
    )
    return _Wrapped(net.features, pyramid)


def _transformers(size: Size, model: Model) -> nn.Module:
    import transformers

    settings = dict(out_indices=[1, 2, 3, 4], window_size=model.window, drop_path_rate=DROP_PATH)
    if model.variant == "v2":  # a smaller `image_size` would shrink the last stage's window
        config = transformers.Swinv2Config.from_dict(dict(settings, image_size=size))
        net: nn.Module = transformers.Swinv2Backbone(config)
    else:
        net = transformers.SwinBackbone(transformers.SwinConfig.from_dict(settings))
    return _Wrapped(net, lambda net, images: net(images).feature_maps)


def _ours(size: Size, model: Model, **options: Any) -> nn.Module:
    return SwinDense(
        variant=model.variant, window_size=model.window, drop_path_rate=DROP_PATH, **options
    )


def _flex(size: Size, model: Model) -> nn.Module:
    from benchmarks.flex_attention import flex_swin

    return flex_swin(_ours(size, model, backend="reference"))


BUILDERS: dict[str, Callable[[Size, Model], nn.Module]] = {
    OURS: _ours,
    f"{OURS} with_cp": partial(_ours, with_cp=True),
    f"{OURS} torch": partial(_ours, backend="torch"),
    f"{OURS} triton": partial(_ours, backend="triton"),
    "mmdet": _mmdet,
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
    "FlexAttention": _flex,
}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--variant", choices=["v1", "v2"], default="v1")
    parser.add_argument("--window", type=int, help="default: 7 for v1, 8 for v2")


def model_from(args: argparse.Namespace) -> Model:
    model = Model(args.variant, args.window or (8 if args.variant == "v2" else 7))
    if model.variant == "v2" and V1_ONLY & {*(args.only or ()), *args.compile}:
        raise SystemExit(f"{' and '.join(sorted(V1_ONLY))} have no V2.")
    return model


def available(device: torch.device, model: Model = V1) -> list[str]:
    """Ours, then the peers that can run here."""
    names = [OURS, *(peer for peer in PEERS if find_spec(peer))]
    if device.type == "cuda" and find_spec("triton"):
        names[:1] = f"{OURS} torch", f"{OURS} triton"
        names.append("FlexAttention")
    return [name for name in names if model.variant == "v1" or name not in V1_ONLY]


def build(name: str, size: Size, device: torch.device, model: Model = V1) -> nn.Module:
    torch.manual_seed(0)
    return BUILDERS[name](size, model).to(device)


def step(net: Callable, images: Tensor, dtype: torch.dtype, train: bool) -> None:
    """Inference, or a forward and a backward pass; under autocast unless `dtype` is float32."""
    with torch.set_grad_enabled(train):
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            maps = net(images)
        if train:
            # Dense gradients, as a neck sends them.
            torch.autograd.backward(maps, [level.detach() for level in maps])


def work(net: nn.Module, images: Tensor, dtype: torch.dtype, train: bool) -> Callable[[], None]:
    def run() -> None:
        if net.training != train:
            net.train(train)
        step(net, images, dtype, train)
        if train:
            net.zero_grad()

    net.train(train)
    return run


def flops(shape: tuple[int, int, int], train: bool) -> int:
    """Of Swin-T's linear layers on a (B, H, W) batch. Attention and padding count for nothing."""
    batch, height, width = shape
    size, total = TINY, 0
    for stage, depth in enumerate(size.depths):
        tokens = batch * ceil(height / (4 * 2**stage)) * ceil(width / (4 * 2**stage))
        channels = size.embed_dims * 2**stage
        # qkv, proj, fc1 and fc2 are 3 + 1 + 4 + 4 squares; the merging before a stage is two.
        total += 2 * tokens * channels**2 * (12 * depth + (2 if stage else 0))
    return 3 * total if train else total
