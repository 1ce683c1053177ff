"""Exported files in ONNX Runtime beside their checkpoint in PyTorch, on the CPU.

python -m benchmarks.onnx_speed CHECKPOINT PHOTO fp32.onnx int8.onnx --size 800 1216 [--backbone]

Each goes from raw pixels of that size to the file's outputs.
"""

from functools import partial
from pathlib import Path

import torch

from benchmarks import measure
from swin_dense.images import read_image
from swin_dense.inference.loading import load_model
from swin_dense.inference.onnx_files import open_session, read_export, run_session
from swin_dense.tasks import TASKS
from swin_dense.tasks.traceable import TraceableBackbone


def main() -> None:
    parser = measure.argument_parser(__doc__, rounds=7)
    parser.add_argument("checkpoint")
    parser.add_argument("photo", type=Path, help="a detector's time depends on what it finds")
    parser.add_argument("files", type=Path, nargs="+", help="exported from the checkpoint")
    parser.add_argument("--size", type=int, nargs=2, required=True, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--backbone", action="store_true")
    args = parser.parse_args()
    cpu = torch.device("cpu")
    measure.print_header(cpu, ["onnxruntime"])
    loaded = load_model(args.checkpoint, device=cpu)
    net = (TraceableBackbone if args.backbone else TASKS[loaded.task].openmmlab.traceable)(
        loaded.model
    )
    pixels = torch.tensor(read_image(args.photo, loaded.channels)).float().permute(2, 0, 1)[None]
    images = (
        torch.nn.functional.interpolate(pixels, args.size, mode="bilinear").contiguous().numpy()
    )

    work, sizes = {"PyTorch": torch.no_grad()(partial(net.expected_outputs, images))}, {}
    for file in args.files:
        work[file.name] = partial(run_session, open_session(read_export(file)), images)
        sizes[file.name] = f"{file.stat().st_size / 1e6:.1f} MB"
    timings = measure.time_in_turn(work, cpu, args.rounds)
    rows = [
        [name, timing, f"{timings['PyTorch'].median / timing.median:.2f}x", sizes.get(name, "")]
        for name, timing in timings.items()
    ]
    measure.print_table(["", "median (range)", "speed", "size"], rows)
    if "boxes" in net.outputs:
        print("Detections:", {name: len(run()["boxes"]) for name, run in work.items()})


if __name__ == "__main__":
    main()
