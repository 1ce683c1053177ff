"""`swin-dense convert SOURCE OUT --to LAYOUT`."""

import argparse
from pathlib import Path

_BACKBONE_LAYOUTS = ("official", "openmmlab", "timm", "torchvision", "transformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="weights in any layout: a file, work folder, hub id, URL or config's name",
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
    v2 = parser.add_argument_group("for Swin V2 weights that do not record their windows")
    for flag, when in (
        ("--window-sizes", "the latest training"),
        ("--pretrained-window-sizes", "pretraining"),
    ):
        v2.add_argument(flag, nargs="+", type=_window, metavar="N", help=f"each stage's, in {when}")


def _window(text: str) -> int:
    if not text.isdecimal() or not 2 <= int(text) <= 128:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 2 to 128")
    return int(text)


def run(args: argparse.Namespace) -> None:
    from ..backbone.weights.conversion import convert

    written = convert(
        args.source,
        args.out.expanduser(),
        args.to,
        window_sizes=args.window_sizes,
        pretrained_window_sizes=args.pretrained_window_sizes,
    )
    print(f"Wrote {written} for {args.to}")
