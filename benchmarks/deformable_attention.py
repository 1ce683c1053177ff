"""Our deformable attention beside mmcv's PyTorch form, in the shapes of one encoder layer.

python -m benchmarks.deformable_attention [--profile]
"""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import swin_dense.openmmlab  # noqa: F401  (mmcv.ops cannot be imported without its repairs)
from benchmarks import measure
from swin_dense.ops.deformable import deformable_attention

HEADS, HEAD_DIM, POINTS = 8, 32, 4
CASES = {  # the image, and the levels' strides
    "Mask2Former": ((512, 512), (8, 16, 32)),
    "DINO": ((800, 1216), (8, 16, 32, 64)),
}


def inputs_of(size: tuple[int, int], strides: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Every pixel is a query, and looks a few pixels around itself on each level."""
    shapes = torch.tensor([[-(-side // stride) for side in size] for stride in strides])
    axes = [[(torch.arange(side) + 0.5) / side for side in shape] for shape in shapes.tolist()]
    centres = torch.cat([torch.cartesian_prod(*pair).flip(1) for pair in axes])
    points = (1, len(centres), HEADS, len(strides), POINTS)
    offsets = 2 * torch.randn(*points, 2) / shapes.flip(1)[:, None]
    weights = torch.randn(points).flatten(3).softmax(-1).view(points)
    value = torch.randn(1, len(centres), HEADS, HEAD_DIM)
    return value, shapes, centres[:, None, None, None] + offsets, weights


def run(attend: Callable[..., Tensor], inputs: list[Tensor], train: bool) -> None:
    out = attend(*[x.detach().requires_grad_(train and x.is_floating_point()) for x in inputs])
    if train:
        out.backward(torch.ones_like(out))


def main() -> None:
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    parser = measure.argument_parser(__doc__)
    parser.add_argument("--profile", action="store_true", help="also our time by operation")
    args = parser.parse_args()
    measure.print_header(args.device, ["mmcv", "mmcv-lite"])
    upstream = inspect.unwrap(multi_scale_deformable_attn_pytorch)  # our repair wraps it
    forms = {"ours": deformable_attention, "mmcv": upstream}
    rows = []
    for name, (size, strides) in CASES.items():
        inputs = [x.to(args.device) for x in inputs_of(size, strides)]
        for job, train in (("forward", False), ("forward and backward", True)):
            work = {label: partial(run, form, inputs, train) for label, form in forms.items()}
            ours, mmcv = measure.time_in_turn(work, args.device, args.rounds).values()
            gain = f"{mmcv.median / ours.median:.2f}x"
            rows.append((f"{name}, {size[0]}x{size[1]}, {job}", ours, mmcv, gain))
            if args.profile:
                with torch.profiler.profile() as profile:
                    work["ours"]()
                print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=8))
    measure.print_table(["", *forms, "speed-up"], rows)


if __name__ == "__main__":
    main()
