"""`swin-dense demo`"""

import argparse
from pathlib import Path

from .flags import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir",
        type=Path,
        default=Path("work_dirs/demo"),
        metavar="DIR",
        help="for the dataset, checkpoints, reports and pictures (default: %(default)s)",
    )
    parser.add_argument("--iters", type=positive_int, metavar="N", help="steps for each model")


def run(args: argparse.Namespace) -> None:
    from ..demo.run import run_demo

    for outcome, pictures in run_demo(args.work_dir, args.iters):
        print(f"{outcome}\nPictures:   {pictures}\n")
    print("Next, on your own data: swin-dense check DIR")
