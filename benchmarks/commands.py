"""Whole `swin-dense predict` commands on the CPU, from the shell, with pictures.

python -m benchmarks.commands CHECKPOINT MODEL.onnx PHOTOS/

It times one photo with each model, and then a folder and a video of --count photos at 640x480 with
the ONNX file. Their rate leaves out start-up, and is compared with ONNX Runtime's own, with its
default settings, on the same frames, already resized, with the same threshold and outputs.
"""

import statistics
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from benchmarks import measure
from swin_dense.images import IMAGE_SUFFIXES, read_image
from swin_dense.inference.exported_model import open_exported
from swin_dense.inference.onnx_files import (
    open_session,
    read_export,
    run_session,
    set_constant,
    set_outputs,
)
from swin_dense.inference.options import PredictorOptions
from swin_dense.inference.video import video_writer
from swin_dense.results import DRAWN_SCORE
from swin_dense.tasks import TASKS


def write_inputs(photos: Path, folder: Path, count: int) -> list[np.ndarray]:
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    frames = [
        Image.fromarray(read_image(path, 3)).resize((640, 480))
        for path in islice(cycle(paths), count)
    ]
    (folder / "photos").mkdir()
    with (folder / "clip.mp4").open("wb") as file, video_writer(file, Fraction(25)) as write:
        for number, frame in enumerate(frames):
            frame.save(folder / f"photos/{number}.jpg", quality=90)
            write(frame, number / 25)
    return [np.array(frame) for frame in frames]


def main() -> None:
    parser = measure.argument_parser(__doc__, rounds=3)
    parser.add_argument("checkpoint")
    parser.add_argument("file", type=Path, help="exported from the checkpoint")
    parser.add_argument("photos", type=Path, help="a detector's time depends on what it finds")
    parser.add_argument("--count", type=int, default=50)
    args, cpu = parser.parse_args(), torch.device("cpu")
    measure.print_header(cpu, ["onnxruntime", "transformers"])
    model, graph = open_exported(args.file, PredictorOptions(device="cpu")), read_export(args.file)
    inner = TASKS[model.task].onnx_substitutes
    set_outputs(graph, [inner.get(output.name, output.name) for output in graph.graph.output])
    if TASKS[model.task].finds_objects:
        set_constant(graph, "score_thr", model.validation.get("score_thr", DRAWN_SCORE))
    session = open_session(graph)

    with TemporaryDirectory() as name:
        folder = Path(name)
        frames = write_inputs(args.photos, folder, args.count)
        batches = [model.prepare(frame, native_size=False).data[None] for frame in frames]
        run_session(session, batches[0])

        def predict(weights: object, source: str) -> None:
            arguments = [weights, folder / source, "--out", folder / "out", "--device", "cpu"]
            command = [sys.executable, "-m", "swin_dense", "predict", *map(str, arguments)]
            measure.command_cost(command)

        work: dict[str, Callable[[], object]] = {
            "one photo, checkpoint": partial(predict, args.checkpoint, "photos/0.jpg"),
            "one photo, ONNX": partial(predict, args.file, "photos/0.jpg"),
            "folder, ONNX": partial(predict, args.file, "photos"),
            "video, ONNX": partial(predict, args.file, "clip.mp4"),
            "ONNX Runtime alone": lambda: [run_session(session, x) for x in batches[1:]],
        }
        rounds = [[measure.seconds(run, cpu) for run in work.values()] for _ in range(args.rounds)]

    rows = []
    for label, times in zip(work, zip(*rounds, strict=True), strict=True):
        shares = [
            each[-1] / (time - each[1] or 1) for each, time in zip(rounds, times, strict=True)
        ]
        share = f"{statistics.median(shares):.2f}" if label.startswith(("folder", "video")) else ""
        rows.append([label, measure.Timing(times, times[0]), share])
    measure.print_table(["", "median (range)", "share of the model's rate"], rows)


if __name__ == "__main__":
    main()
