"""Growth of peak memory over a training step of Swin-T, each contender in a process of its own.

python -m benchmarks.backbone_memory [--dtype bf16] [--shape 2 800 1344] [--compile timm]
                                     [--variant v2] [--window 16]
"""

import torch

from benchmarks import backbones, measure


def growth(
    name: str,
    shape: tuple[int, int, int],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    train: bool = True,
    compiled: bool = False,
    model: backbones.Model = backbones.V1,
) -> int:
    """Bytes, gradients included."""
    net = backbones.build(name, shape[1:], device, model)
    images = torch.randn(shape[0], 3, *shape[1:], device=device)
    work = backbones.work(net, images, dtype, train)
    if compiled or name == "FlexAttention":
        net.compile()
        work()
    return measure.peak_growth(work, device)


def main() -> None:
    parser = measure.argument_parser(__doc__, rounds=1)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[2, 800, 1216], metavar=("B", "H", "W")
    )
    parser.add_argument("--dtype", choices=measure.DTYPES, default="fp32")
    parser.add_argument("--only", nargs="+", choices=backbones.BUILDERS, metavar="NAME")
    parser.add_argument(
        "--compile", nargs="+", default=[], choices=backbones.BUILDERS, metavar="NAME"
    )
    backbones.add_model_flags(parser)
    args = parser.parse_args()
    model = backbones.model_from(args)
    measure.print_header(args.device, backbones.PEERS)
    names = args.only or [*backbones.available(args.device, model), f"{backbones.OURS} with_cp"]
    setting = tuple(args.shape), args.device, measure.DTYPES[args.dtype], True
    peaks = {
        name + ", compiled" * compiled: [
            measure.in_fresh_process(growth, name, *setting, compiled, model) / 1e6
            for _ in range(args.rounds)
        ]
        for name, compiled in [*((n, False) for n in names), *((n, True) for n in args.compile)]
    }
    peers = [name for name in peaks if name in backbones.PEERS]
    base = "mmdet" if "mmdet" in peaks else min(peers or names[:1], key=lambda n: max(peaks[n]))
    measure.print_table(
        ["", "MB, each round", f"over {base}"],
        [
            (name, " ".join(f"{mb:,.0f}" for mb in each), f"{max(each) / max(peaks[base]):.2f}")
            for name, each in peaks.items()
        ],
    )


if __name__ == "__main__":
    main()
