"""`swin-dense compare RUN ...`"""

import argparse
import json
from dataclasses import asdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a folder of `train` or `test`")
    parser.add_argument("--json", action="store_true", help="print all scores and values as JSON")


def run(args: argparse.Namespace) -> None:
    from ..evaluation.comparison import compare

    comparison = compare(*args.runs)
    print(json.dumps(asdict(comparison), default=str) if args.json else comparison)
