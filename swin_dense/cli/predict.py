"""`swin-dense predict CHECKPOINT INPUT... --out D`"""

import argparse
import sys
import warnings
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from ..errors import DataError

_DATASETS = ("coco", "yolo", "labelme")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a file, a work folder, an exported .onnx file, or a config with published weights",
    )
    flag("inputs", metavar="INPUT", nargs="+", type=_path, help="an image, a video or a folder")
    flag("--out", metavar="DIR", required=True, type=_path, help="where to write the results")
    flag("--config", help="for another program's checkpoint: its config, or a shipped one's name")
    flag(
        "--score-thr",
        metavar="T",
        type=float,
        help="the lowest score kept, drawn and saved as a label (default: the model's own is kept; "
        "the checkpoint's best-F1 threshold, or 0.3, is drawn and saved)",
    )
    flag("--max-dets", metavar="N", type=int, help="detections per image (default: the model's)")
    flag("--tta", action="store_true", help="merge predictions over several scales and flips")
    flag(
        "--tile",
        metavar="S",
        type=int,
        help="keep the resolution, in tiles of S pixels (default: as in training; 0 for none)",
    )
    flag("--tile-overlap", metavar="P", type=int, help="in pixels (default: a quarter of a tile)")
    flag(
        "--batch-size", metavar="N", type=int, default=1, help="images or tiles of one size a pass"
    )
    flag(
        "--save-labels",
        choices=(*_DATASETS, "geojson"),
        help="make --out a dataset for a labelling tool; or write polygons for a map",
    )
    flag("--no-pictures", action="store_true", help="draw no pictures or videos")
    flag("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..inference.input_files import JSON_NAME, find_inputs
    from ..inference.output_folder import OutputFolder
    from ..inference.predictor import Predictor
    from ..inference.video import rate_and_length
    from ..progress import Progress

    errors: list[dict[str, str]] = []
    done = 0

    def on_error(path: str, error: DataError) -> None:
        entry = {"file": path, "error": str(error)}
        if entry not in errors[-1:]:  # not for each frame of a video
            errors.append(entry)
            tqdm.write(f"error: {error}", file=sys.stderr)

    def on_tile(tile: int, tiles: int) -> None:
        progress.show(done + tile / tiles, f"tile {tile}/{tiles}")

    def counting_frames(results: Iterable[Any]) -> Iterator[Any]:
        for result in results:
            if result.frame == 0:
                _, length = rate_and_length(result.source)
            if result.frame is not None:
                total = max(length, result.frame + 1)
                progress.show(done + result.frame / total, f"frame {result.frame + 1}/{total}")
            yield result

    files = find_inputs(args.inputs, on_error, args.out if args.save_labels in _DATASETS else None)
    if not files:
        raise DataError("There is no image to predict on.")
    out = OutputFolder(args.out, files, pictures=not args.no_pictures, save_labels=args.save_labels)
    warnings.filterwarnings("ignore", module="mmdet|mmseg")  # about their own deprecated code
    options = ("config", "device", "score_thr", "max_dets", "tta", "tile", "tile_overlap")
    predictor = Predictor(args.checkpoint, **{name: getattr(args, name) for name in options})
    results = predictor.predict(
        [file.path for file in files],
        batch_size=args.batch_size,
        confidence=args.save_labels == "geojson",
        on_error=on_error,
        on_tile=on_tile,
    )
    file_at = {Path(file.path).absolute(): file for file in files}
    with (
        out.writing(predictor.task, predictor.class_names),
        Progress("predicting", len(files)) as progress,
    ):
        for source, group in groupby(results, lambda result: result.source):
            assert source is not None
            try:
                out.add(file_at[source], counting_frames(group))
            except DataError as error:  # the file is read again for its picture
                on_error(file_at[source].path, error)
            done += 1
            progress.show(done + len(errors))
        print(*out.finish(errors), sep="\n")
    if errors:
        raise DataError(f'{len(errors):,} input(s) failed. {JSON_NAME} lists them under "errors".')
