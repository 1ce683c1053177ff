"""`swin-dense train CONFIG`"""

import argparse
import shlex
from pathlib import Path

from ..api import train
from ..errors import CheckpointError
from ..options import TrainOptions
from .flags import add_flags, keywords_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainOptions)


def run(args: argparse.Namespace) -> None:
    if outcome := train(**keywords_of(args, TrainOptions)):
        print(outcome)
        if outcome.checkpoint:
            command = ["predict", str(outcome.work_dir), "IMAGES", "--out", "predictions"]
            command += [] if _predicts_alone(outcome.checkpoint) else ["--config", args.config]
            print(f"Next:       swin-dense {shlex.join(command)}")


def _predicts_alone(checkpoint: Path) -> bool:
    """A checkpoint may not name components of the user's own."""
    from ..plan.opening import open_model

    try:
        open_model(checkpoint)
    except CheckpointError:
        return False
    return True
