"""Swin-T's time beside each installed peer's. Needs no OpenMMLab.

python -m benchmarks.backbone_speed [--dtype bf16] [--train] [--shape 32 224 224] [--compile timm]
                                    [--variant v2] [--window 16]
"""

import torch
from torch import nn

from benchmarks import backbones, measure


def main() -> None:
    parser = measure.argument_parser(__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[1, 800, 1216], metavar=("B", "H", "W")
    )
    parser.add_argument("--dtype", choices=measure.DTYPES, default="fp32")
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--only", nargs="+", choices=backbones.BUILDERS, metavar="NAME")
    parser.add_argument(
        "--compile", nargs="+", default=[], choices=backbones.BUILDERS, metavar="NAME"
    )
    backbones.add_model_flags(parser)
    args = parser.parse_args()
    model = backbones.model_from(args)
    (batch, height, width), dtype = args.shape, measure.DTYPES[args.dtype]
    measure.print_header(args.device, backbones.PEERS)

    nets: dict[str, nn.Module] = {}
    for name in args.only or backbones.available(args.device, model):
        nets[name] = backbones.build(name, (height, width), args.device, model)
    for name in [*args.compile, *(["FlexAttention"] if nets.pop("FlexAttention", None) else [])]:
        nets[f"{name}, compiled"] = net = backbones.build(name, (height, width), args.device, model)
        net.compile()
    images = torch.randn(batch, 3, height, width, device=args.device)
    work = {name: backbones.work(net, images, dtype, args.train) for name, net in nets.items()}
    timings = measure.time_in_turn(work, args.device, args.rounds)
    floor = backbones.flops(args.shape, args.train) / measure.matmul_speed(args.device, dtype)

    job = "forward and backward" if args.train else "inference"
    print(f"{batch}x3x{height}x{width}, {args.dtype}, {job}. Matmul floor: {floor:.3f} s")
    ours = next(iter(timings.values())).median
    measure.print_table(
        ["", "median (range)", "over the first row", "over the floor", "first call"],
        [
            (name, t, f"{t.median / ours:.2f}", f"{t.median / floor:.2f}", f"{t.first:.1f} s")
            for name, t in timings.items()
        ],
    )


if __name__ == "__main__":
    main()
