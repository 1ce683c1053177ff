"""`swin-dense export CHECKPOINT --out M.onnx`."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from ..errors import ConfigError, InstallationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a file or a work folder; with --backbone, also any Swin's weights, hub id or URL",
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
    out = args.out.expanduser()
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise ConfigError(f"--out must name a file that ends in .onnx, not {out}.")
    if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise InstallationError(
            f"Export needs {' and '.join(missing)}: pip install 'swin-dense[export]'"
        )
    from ..deploy.writing import export

    shapes = export(
        args.checkpoint, out, config=args.config, backbone_only=args.backbone, report=print
    )
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
    for name, shape in shapes.items():
        print(
            f"  {'input' if name == 'images' else 'output':7}{name:12}{' x '.join(map(str, shape))}"
        )
