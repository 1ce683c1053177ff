"""`swin-dense convert SOURCE OUT --to LAYOUT`."""

import argparse
from pathlib import Path

_BACKBONE_LAYOUTS = ("official", "openmmlab", "timm", "torchvision", "transformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="weights in any layout: a file, work folder, hub id or URL"
    )
    parser.add_argument(
        "out",
        metavar="OUT",
        type=Path,
        help="a .pth or .safetensors file; for transformers, also a folder for from_pretrained",
    )
    parser.add_argument(
        "--to",
        required=True,
        metavar="LAYOUT",
        choices=(*_BACKBONE_LAYOUTS, "mmdet", "mmseg"),
        help=f"for the backbone: {', '.join(_BACKBONE_LAYOUTS)}; for a whole model: mmdet, mmseg",
    )


def run(args: argparse.Namespace) -> None:
    from ..weights.conversion import convert

    print(f"Wrote {convert(args.source, args.out.expanduser(), args.to)} for {args.to}")
