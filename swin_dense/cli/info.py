"""`swin-dense info`: the shipped configs, one config's size and weights, or the installation."""

import argparse
import re
import warnings
from pathlib import Path

from ..shipped import find_config, shipped_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "config",
        nargs="?",
        help="a config's name or path: show its size by part, and its published weights",
    )
    subject.add_argument("--env", action="store_true", help="examine the installation")
    parser.add_argument(
        "--shape",
        type=_width_and_height,
        metavar="WxH",
        help="the input to count FLOPs for (default: the paper's)",
    )


def run(args: argparse.Namespace) -> int | None:
    if args.env:
        from ..diagnostics.environment import describe

        return describe()
    if args.config:
        path = find_config(args.config)
        _print_costs(path, args.shape)
        if path.resolve() in map(Path.resolve, shipped_configs().values()):
            _print_published(path.stem)
    else:
        _print_configs()
    return None


def _width_and_height(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d{0,4})[xX]([1-9]\d{0,4})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a width and a height such as 1280x800")
    return int(sides[1]), int(sides[2])


def _print_configs() -> None:
    from ..checkpoints import PUBLISHED

    configs = shipped_configs()
    width = max(map(len, configs))
    print("Shipped configs. Those with a * have published weights.")
    for name, path in configs.items():
        summary = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        print(f"  {name:<{width}}  {'*' if name in PUBLISHED else ' '} {summary}")
    print("\n`swin-dense info CONFIG` gives one's parameters, FLOPs and published weights.")


def _print_published(name: str) -> None:
    from ..checkpoints import PUBLISHED

    if (model := PUBLISHED.get(name)) is None:
        print("\nNo published weights are known for it.")
        return
    checked = f"SHA-256 begins {model.sha256}" if model.sha256 else "no hash is known"
    print(f"\nPublished weights, by {model.publisher}")
    print(f"  source   {model.source} ({checked})")
    print(f"  licence  {model.licence}; the terms of {model.dataset} may also apply")
    print(f"  score    {model.score} on {model.dataset}, as published")
    print(f"  use      swin-dense predict {name} IMAGES, or train with --load-from published")


def _print_costs(path: Path, shape: tuple[int, int] | None) -> None:
    from ..config.files import load_config
    from ..diagnostics.costs import MASKS, PROPOSALS, PartCost, count_costs, published_size

    cfg = load_config(path)
    width, height = shape or published_size(cfg)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # upstream's constructors advise on training
        parts = count_costs(cfg, (width, height))
    counts = [part.multiply_adds for part in parts if part.multiply_adds is not None]
    total = PartCost(
        "total",
        sum(part.parameters for part in parts),
        sum(counts) if len(counts) == len(parts) else None,
    )
    print(f"{path.stem} at {width}x{height}\n")
    print(f"{'part':<24}{'parameters':>14}{'FLOPs':>14}")
    for part in (*parts, total):
        flops = "not counted" if part.multiply_adds is None else f"{part.multiply_adds / 1e9:.1f} G"
        print(f"{part.name:<24}{part.parameters:>14,}{flops:>14}")
    print("\nFLOPs are the multiply-adds of one test pass, attention included.")
    if "roi_head" in cfg.model and "num_proposals" not in cfg.model.get("rpn_head", ()):
        print(f"A box head takes {PROPOSALS} proposals, and a mask head {MASKS} boxes.")
