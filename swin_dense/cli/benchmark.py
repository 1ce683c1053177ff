"""`swin-dense benchmark [CONFIG]`"""

import argparse
from typing import Any

from ..errors import ConfigError
from .flags import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "config", nargs="?", metavar="CONFIG", help="take this config's backbone (default: Swin-T)"
    )
    flag("--device", help="cpu, cuda:1, mps or xpu (default: a CUDA GPU, or else the CPU)")
    flag(
        "--dtype", nargs="+", choices=["fp32", "fp16", "bf16"], help="default: all; on a CPU, fp32"
    )
    flag("--batch-size", type=positive_int, metavar="N", help="images to time (default: 2)")
    flag(
        "--image-size",
        type=positive_int,
        metavar="S",
        help="their short side (default: 768, and 256 on the CPU)",
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from ..backbone import SwinDense
    from ..diagnostics.backends import benchmark

    settings = _backbone_of(args.config) if args.config else {}
    with torch.device("meta"):
        net = SwinDense(**settings)
    result = benchmark(net, args.device, args.dtype, args.batch_size, args.image_size)
    print(result.text)
    return 0 if result.sound else 1


def _backbone_of(config: str) -> dict[str, Any]:
    from ..config.files import load_config
    from ..config.walk import type_name

    backbone = (load_config(config).get("model") or {}).get("backbone") or {}
    if type_name(backbone) != "SwinDense":
        raise ConfigError(f"The backbone of {config} is not SwinDense, which `benchmark` times.")
    dropped = ("type", "_scope_", "pretrained", "init_cfg", "backend")
    return {key: value for key, value in backbone.items() if key not in dropped}
