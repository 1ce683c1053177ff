"""An exported file in ONNX Runtime beside the same checkpoint in PyTorch, on the CPU.

python -m benchmarks.onnx_speed CHECKPOINT PHOTO --size 800 1216 [--backbone]
"""

import tempfile
from pathlib import Path

import onnxruntime
import torch

from benchmarks import measure
from swin_dense.deploy.check import compare, in_pytorch, in_runtime
from swin_dense.deploy.writing import export
from swin_dense.images import read_image
from swin_dense.inference.loading import load_model


def main() -> None:
    parser = measure.argument_parser(__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("photo", type=Path, help="a detector's time depends on what it finds")
    parser.add_argument("--size", type=int, nargs=2, required=True, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--backbone", action="store_true")
    args = parser.parse_args()
    cpu = torch.device("cpu")
    measure.print_header(cpu, ["onnxruntime"])
    with tempfile.TemporaryDirectory() as folder:
        export(args.checkpoint, Path(folder, "m.onnx"), backbone_only=args.backbone, report=print)
        session = onnxruntime.InferenceSession(Path(folder, "m.onnx"))
    loaded = load_model(args.checkpoint, device=cpu)
    task = "backbone" if args.backbone else loaded.task
    pixels = torch.tensor(read_image(args.photo, loaded.channels)).float().permute(2, 0, 1)[None]
    images = torch.nn.functional.interpolate(pixels, args.size, mode="bilinear").numpy()
    work = {
        "ONNX Runtime": lambda: in_runtime(session, images),
        "PyTorch": lambda: in_pytorch(loaded.model, task, images),
    }
    print(compare(*(run() for run in work.values())).summary)
    measure.print_table(
        ["", "median (range)"], measure.time_in_turn(work, cpu, args.rounds).items()
    )


if __name__ == "__main__":
    main()
