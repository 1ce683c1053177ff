"""`swin-dense serve MODEL`"""

import argparse

from ..serving.server import ServeOptions, serve
from .flags import add_flags, keywords_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServeOptions)


def run(args: argparse.Namespace) -> None:
    serve(ServeOptions(**keywords_of(args, ServeOptions)))
