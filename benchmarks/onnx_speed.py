"""An exported file in ONNX Runtime beside the same checkpoint in PyTorch, on the CPU.

python -m benchmarks.onnx_speed CHECKPOINT PHOTO --size 800 1216 [--backbone]
"""

from pathlib import Path

import torch

from benchmarks import measure
from swin_dense.deploy.check import compare
from swin_dense.deploy.tracing import traced_checkpoint
from swin_dense.images import read_image
from swin_dense.inference.onnx_files import outputs_of, session_of


def main() -> None:
    parser = measure.argument_parser(__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("photo", type=Path, help="a detector's time depends on what it finds")
    parser.add_argument("--size", type=int, nargs=2, required=True, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--backbone", action="store_true")
    args = parser.parse_args()
    cpu = torch.device("cpu")
    measure.print_header(cpu, ["onnxruntime"])
    net, graph = traced_checkpoint(args.checkpoint, None, args.backbone)
    session, photo = session_of(graph), read_image(args.photo, net.model.backbone.in_channels)
    pixels = torch.tensor(photo).float().permute(2, 0, 1)[None]
    images = torch.nn.functional.interpolate(pixels, args.size, mode="bilinear").numpy()
    work = {
        "ONNX Runtime": lambda: outputs_of(session, images),
        "PyTorch": torch.no_grad()(lambda: net.tested(images)),
    }
    print(compare(*(run() for run in work.values())).summary)
    measure.print_table(
        ["", "median (range)"], measure.time_in_turn(work, cpu, args.rounds).items()
    )


if __name__ == "__main__":
    main()
