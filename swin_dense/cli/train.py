"""`swin-dense train CONFIG`"""

import argparse
import shlex

from ..api import train
from ..options import TrainOptions
from .flags import add_flags, keywords_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainOptions)


def run(args: argparse.Namespace) -> None:
    if outcome := train(**keywords_of(args, TrainOptions)):
        print(outcome)
        folder = shlex.quote(str(outcome.work_dir))
        print(f"Next:       swin-dense predict {folder} IMAGES --out predictions")
