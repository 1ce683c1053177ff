"""`swin-dense export CHECKPOINT --out M.onnx`."""

import argparse
from pathlib import Path

from ..deploy.export import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a file, a work folder, or a shipped config's name for its published weights; "
        "with --backbone, also any Swin's weights, hub id or URL",
    )
    parser.add_argument(
        "--out", required=True, metavar="M.onnx", type=Path, help="the file to write"
    )
    parser.add_argument(
        "--config", help="a path or a shipped config's name, for another program's checkpoint"
    )
    parser.add_argument(
        "--backbone", action="store_true", help="the backbone alone, with one output per level"
    )


def run(args: argparse.Namespace) -> None:
    done = export(args.checkpoint, args.out, config=args.config, backbone=args.backbone)
    print("ONNX Runtime against PyTorch:", *done.checks, sep="\n  ")
    print(f"Wrote {done.path} ({done.path.stat().st_size / 1e6:.1f} MB)")
    for name, shape in done.shapes.items():
        role = "input" if name == "images" else "output"
        print(f"  {role:7}{name:12}{' x '.join(map(str, shape))}")
