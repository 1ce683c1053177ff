"""`swin-dense info`: the shipped configs, one config's size, or the installation."""

import argparse
import re
import warnings

from ..shipped import find_config, shipped_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "config", nargs="?", help="a config's name or path: show its parameters and FLOPs by part"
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
        _print_costs(args.config, args.shape)
    else:
        _print_configs()
    return None


def _width_and_height(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d{0,4})[xX]([1-9]\d{0,4})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a width and a height such as 1280x800")
    return int(sides[1]), int(sides[2])


def _print_configs() -> None:
    configs = shipped_configs()
    width = max(map(len, configs))
    for dataset, task in (
        ("coco", "Detection and instance segmentation"),
        ("ade20k", "Semantic segmentation"),
        ("imagenet", "Classification"),
    ):
        print(task)
        for name, path in configs.items():
            if name.endswith(dataset):
                summary = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
                print(f"  {name:<{width}}  {summary}")
        print()
    print("`swin-dense info CONFIG` gives one's parameters and FLOPs.")


def _print_costs(name: str, shape: tuple[int, int] | None) -> None:
    path = find_config(name)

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
