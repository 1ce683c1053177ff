"""The `swin-dense` command. The only place that prints errors and exits.

Each command is a module here with `add_arguments(parser)` and `run(args)`. Only the chosen one is
imported, and it imports what is heavy inside `run`, so that `--help` answers at once.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..console import rank, user_facing
from ..errors import Stopped, UserError
from ..messages import options_as_flags

_COMMANDS = {
    "demo": "train, evaluate and draw both tasks on a small built-in dataset",
    "train": "train a model, then evaluate it",
    "test": "score a checkpoint: mAP, mIoU or top-1 and top-5",
    "compare": "put runs' scores side by side, with where their plans differ",
    "predict": "run a checkpoint on images and folders",
    "serve": "answer HTTP requests with a model, and show it on a page",
    "check": "describe a dataset and its problems; with a model, find its wrong labels",
    "export": "write an ONNX file for any batch size, height and width",
    "convert": "rewrite weights for another library",
    "info": "list the shipped configs, size one up, or examine the installation",
    "benchmark": "prove and time the fast paths on this machine, and record the best",
    "stuff-maps": "draw the semantic maps that HTC trains on from COCO's JSON files",
}
_BY_SIGNAL = 128


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names, where the locale lacks their script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with options_as_flags(), user_facing():
            args = _parser(chosen=argv[0] if argv else None).parse_args(argv)
            return args.run(args) or 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _BY_SIGNAL + signal.SIGINT
    except Stopped as stop:
        if str(stop):
            print(stop, file=sys.stderr)
        return _BY_SIGNAL + stop.signal
    except UserError as error:
        if os.environ.get("SWIN_DENSE_TRACEBACK"):
            raise
        if str(error):  # empty where another rank says it
            where = f" in rank {rank()}" if rank() != "0" else ""
            print(f"error{where}: {error}", file=sys.stderr)
        return 1


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="swin-dense", description="The Swin Transformer for detection and segmentation."
    )
    parser.add_argument("--version", action="version", version=f"swin-dense {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = import_module(f".{name.replace('-', '_')}", __name__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
