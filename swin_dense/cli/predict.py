"""`swin-dense predict CHECKPOINT INPUT... --out D`"""

import argparse
import sys
import warnings
from pathlib import Path

from ..errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("checkpoint", metavar="CHECKPOINT", help="a file, or a work folder for its latest")
    flag("inputs", metavar="INPUT", nargs="+", type=_path, help="an image, or a folder to search")
    flag("--out", metavar="DIR", required=True, type=_path, help="where to write the results")
    flag("--config", help="for another program's checkpoint: its config, or a shipped one's name")
    flag(
        "--score-thr",
        metavar="T",
        type=float,
        help="the lowest score kept and drawn (default: the model's own is kept, and 0.3 drawn)",
    )
    flag("--max-dets", metavar="N", type=int, help="detections per image (default: the model's)")
    flag("--tta", action="store_true", help="merge predictions over several scales and flips")
    flag("--tile", metavar="S", type=int, help="keep the resolution, in tiles of S pixels")
    flag("--tile-overlap", metavar="P", type=int, help="in pixels (default: a quarter of a tile)")
    flag("--no-pictures", action="store_true", help="write only the JSON file and label PNGs")
    flag("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..inference import Predictor
    from ..inference.image_files import find_images
    from ..inference.output_folder import JSON_NAME, OutputFolder
    from ..progress import Progress

    errors: list[dict[str, str]] = []

    def report(path: str, message: str) -> None:
        errors.append({"file": path, "error": message})
        tqdm.write(f"error: {message}", file=sys.stderr)

    def on_tile(tile: int, tiles: int) -> None:
        progress.show(out.images + tile / tiles, f"tile {tile}/{tiles}")

    files = find_images(args.inputs, report)
    if not files:
        raise DataError("There is no image to predict on.")
    out = OutputFolder(args.out, [file.path for file in files])
    warnings.filterwarnings("ignore", module="mmdet|mmseg")  # about their own deprecated code
    options = ("config", "device", "score_thr", "max_dets", "tta", "tile", "tile_overlap")
    predictor = Predictor(args.checkpoint, **{name: getattr(args, name) for name in options})
    names = [] if args.no_pictures else [f"pictures/{file.name}.jpg" for file in files]
    names += [f"labels/{file.name}.png" for file in files if predictor.task == "segmentation"]
    with (
        out.writing(names, task=predictor.task, classes=predictor.class_names),
        Progress("predicting", len(files)) as progress,
    ):
        for done, file in enumerate(files, 1):
            try:
                out.add(
                    file.path,
                    file.name,
                    predictor(file.path, on_tile=on_tile),
                    picture=not args.no_pictures,
                    drawn_score=args.score_thr,
                )
            except DataError as error:
                report(file.path, str(error))
            progress.show(done)
        out.finish(errors)
    print(f"Predicted {out.images:,} image(s): {args.out / JSON_NAME}")
    if errors:
        raise DataError(f'{len(errors):,} input(s) failed. {JSON_NAME} lists them under "errors".')
