"""`swin-dense export CHECKPOINT --out M.onnx`."""

import argparse
from pathlib import Path

from ..exporting.export import Export, export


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
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantize for the CPU: calibrated on the training split, scored beside fp32 on val",
    )
    parser.add_argument("--data", metavar="DIR", help="for --int8 (default: as in training)")


def run(args: argparse.Namespace) -> None:
    keywords = {name: getattr(args, name) for name in ("config", "backbone", "int8", "data")}
    done = export(args.checkpoint, args.out, **keywords)
    print("ONNX Runtime against PyTorch:", *done.checks, sep="\n  ")
    if done.trials:
        _print_trials(done)
    print(f"Wrote {done.path} ({done.path.stat().st_size / 1e6:.1f} MB)")
    for name, shape in done.shapes.items():
        role = "input" if name == "images" else "output"
        print(f"  {role:7}{name:12}{' x '.join(map(str, shape))}")


def _print_trials(done: Export) -> None:
    from ..evaluation.scores import score_line

    print(f"Sensitive layers kept in fp32: {', '.join(done.sensitive) or 'none'}")
    print("On val, in ONNX Runtime on the CPU:")
    for name, trial in done.trials.items():
        costs = f"{trial.size / 1e6:6.1f} MB {trial.seconds * 1000:6.0f} ms an image"
        print(f"  {name} {costs}  {score_line(trial.scores)}")
