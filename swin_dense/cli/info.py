"""`swin-dense info`: the shipped configs, one config's size and weights, or the installation."""

import argparse
import json
import re
import warnings
from pathlib import Path

from ..errors import ConfigError
from ..shipped import find_config, shipped_configs, shipped_name

# Counting takes a minute, so tools/count_sizes.py stores the counts. A test checks them.
SIZES_FILE = Path(__file__).with_name("sizes.json")
# The papers' scores, for the models whose weights were never published.
PAPER_SCORES = {
    "atss_swin_t_coco": "47.2 box AP",
    "cascade_mask_rcnn_swinv2_t_coco": "51.1 box AP",
    "htcpp_swin_b_coco": "56.4 box AP, 49.1 mask AP",
    "htcpp_swin_l_coco": "57.1 box AP, 49.5 mask AP",
    "sparse_rcnn_swin_t_coco": "47.9 box AP",
    "upernet_swin_l_22k_ade20k": "52.1 mIoU",
    "upernet_swinv2_t_ade20k": "47.0 mIoU",
}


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
        help="the input to count FLOPs for, and to time (default: the paper's)",
    )
    parser.add_argument("--time", action="store_true", help="measure the whole model's latency")
    parser.add_argument(
        "--device", metavar="D", help="to time it on (default: a CUDA GPU, if there is one)"
    )


def run(args: argparse.Namespace) -> int | None:
    if (args.time or args.shape) and not args.config:
        raise ConfigError("--time and --shape need a config. `swin-dense info` lists them.")
    if args.device and not args.time:
        raise ConfigError("--device is where --time measures. Add --time, or leave it out.")
    if args.env:
        from ..diagnostics.environment import describe

        return describe()
    if args.config:
        path = find_config(args.config)
        _print_costs(path, args)
        if shipped_name(path):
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

    sizes = json.loads(SIZES_FILE.read_bytes())
    rows = [("config", "parameters", "FLOPs", "at", "published score")]
    for name in shipped_configs():
        parameters, multiply_adds, shape = sizes.get(name, (None, None, None))
        flops = (f"{multiply_adds / 1e9:.1f} G", shape) if multiply_adds else ("-", "-")
        score = f"* {PUBLISHED[name].score}" if name in PUBLISHED else PAPER_SCORES.get(name, "")
        size = f"{parameters / 1e6:.1f} M" if parameters else "-"
        rows.append((name, size, flops[0], flops[1], score or "-"))
    width = max(len(row[0]) for row in rows)
    for row in rows:
        print("{:<{}}  {:>10}  {:>8}  {:<9}  {}".format(row[0], width, *row[1:]))
    print("\nScores are the publishers' own. Those with a * come with weights.")
    print("`swin-dense info CONFIG` describes one config, and `--time` adds its latency here.")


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


def _print_costs(path: Path, args: argparse.Namespace) -> None:
    from ..config.files import load_config, modules_beside
    from ..diagnostics import costs
    from ..ops.devices import choose_device

    device = choose_device(args.device) if args.time else None
    with modules_beside(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # upstream's constructors advise on training
        cfg = load_config(path)
        width, height = size = args.shape or costs.published_size(cfg)
        parts = costs.count_costs(cfg, size)
        print(f"{path.stem} at {width}x{height}")
        if shipped_name(path):
            print(path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# "))
        print(f"\n{'part':<24}{'parameters':>14}{'FLOPs':>14}")
        for part in (*parts, costs.total_of(parts)):
            count = part.multiply_adds
            flops = "not counted" if count is None else f"{count / 1e9:.1f} G"
            print(f"{part.name:<24}{part.parameters:>14,}{flops:>14}")
        print("\nFLOPs are the multiply-adds of one test pass, attention included.")
        if "roi_head" in cfg.model and "num_proposals" not in cfg.model.get("rpn_head", ()):
            proposals = costs.proposals_of(cfg.model.get("test_cfg"))
            print(f"A box head takes {proposals} proposals, and a mask head {costs.MASKS} boxes.")
        if device:
            print(f"\n{costs.describe_latency(cfg, size, device)}")
