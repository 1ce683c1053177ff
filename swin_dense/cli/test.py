"""`swin-dense test [CONFIG] CHECKPOINT`"""

import argparse

from ..api import evaluate
from ..options import EvaluateOptions
from .flags import add_flags, keywords_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The dataset, sizes, flips and model settings default to those of training."
    add_flags(parser, EvaluateOptions)


def run(args: argparse.Namespace) -> None:
    if outcome := evaluate(**keywords_of(args, EvaluateOptions)):
        print(outcome)
