"""Mask R-CNN and UPerNet on Swin-T beside mmdet's and mmseg's own, with the same random weights.

python -m benchmarks.models [--train] [--profile]
"""

from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import measure, model_pairs
from swin_dense.config.files import load_config

CASES = {
    "Mask R-CNN": ("mask_rcnn_swin_t_coco", (800, 1216), (320, 480)),
    "UPerNet": ("upernet_swin_t_ade20k", (512, 683), (256, 256)),
}


def main() -> None:
    parser = measure.argument_parser(__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--train", action="store_true", help="losses and gradients of two images")
    parser.add_argument("--profile", action="store_true", help="also our time by operation")
    args = parser.parse_args()
    measure.print_header(args.device, ["mmdet", "mmsegmentation", "mmcv", "mmcv-lite"])
    speed = measure.matmul_speed(args.device)
    rows = []
    for name in [args.only] if args.only else CASES:
        config, test_size, train_size = CASES[name]
        height, width = train_size if args.train else test_size
        pair = model_pairs.pair_of(
            load_config(config), (height, width), args.device, 1 + args.train
        )
        run = pair.train_step if args.train else pair.predict
        work = {
            label: partial(run, model.train(args.train))
            for label, model in (("ours", pair.ours), ("upstream", pair.upstream))
        }
        with FlopCounterMode(display=False) as counter:
            result: Any = work["upstream"]()
        if not args.train and "pred_instances" in result:
            name += f", {len(result.pred_instances)} detections"
        ours, upstream = measure.time_in_turn(work, args.device, args.rounds).values()
        ratio, floor = upstream.median / ours.median, counter.get_total_flops() / speed
        rows.append(
            (f"{name}, {height}x{width}", ours, upstream, f"{ratio:.2f}x", f"{floor:.2f} s")
        )
        if args.profile:
            with torch.profiler.profile() as profile:
                work["ours"]()
            print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=16))
    measure.print_table(["", "ours", "upstream", "speed-up", "upstream's matmul floor"], rows)


if __name__ == "__main__":
    main()
