"""`swin-dense predict CHECKPOINT INPUT... --out D`"""

import argparse
import atexit
import gc
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import DataError, Stopped
from ..inference.options import DATASET_FORMATS, PredictOptions
from .flags import add_flags, keywords_of

_LARGE_LIBRARIES = ("transformers", "timm")
_WEIGHTS_OF_OTHER_LIBRARIES = re.compile("language_backbone|text_encoder|timm_model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, PredictOptions)


def run(args: argparse.Namespace) -> None:
    options = PredictOptions(**keywords_of(args, PredictOptions))
    atexit.register(gc.freeze)  # or Python spends a second on collecting what torch has made

    from tqdm import tqdm

    from ..inference.input_files import JSON_NAME, find_inputs
    from ..inference.output_folder import OutputFolder
    from ..inference.predictor import Predictor

    errors: list[dict[str, Any]] = []

    def on_error(path: str, error: DataError) -> None:
        entry: dict[str, Any] = {"file": path, "error": str(error)}
        if hasattr(error, "frame"):
            entry["frame"] = error.frame
        if entry not in errors[-1:]:  # a video of the wrong kind fails alike in each frame
            errors.append(entry)
            tqdm.write(f"error: {error}", file=sys.stderr)

    dataset = options.out if options.save_labels in DATASET_FORMATS else None
    files = find_inputs(options.inputs, on_error, dataset)
    if not files:
        raise DataError("There is no image to predict on.")
    warnings.filterwarnings("ignore", module="mmdet|mmseg")  # about their own deprecated code
    out = OutputFolder(options, files, errors)
    with _stopping_on_sigterm(), out.claim():
        _import_openmmlab_quickly(options)
        predictor = Predictor(options.checkpoint, **options.predictor_keywords())
        with out.write(predictor, on_error):
            print(_describe(predictor, options), flush=True)
            _predict(predictor, options, files, out.add, on_error)
    if not out.has_results:
        raise DataError(f"No input could be used, so {options.out} is as it was.")
    print(*out.summary(), sep="\n")
    if errors:
        raise DataError(f'{JSON_NAME} lists {len(errors):,} failure(s) under "errors".')


def _import_openmmlab_quickly(options: PredictOptions) -> None:
    """Import it without the large libraries that it takes wherever they are installed.

    They double the time to the first result, and only a few of its models use them.
    """
    if options.checkpoint.lower().endswith(".onnx") or "mmengine" in sys.modules:
        return
    gc.disable()  # imports make no garbage, but set off one collection after another
    hidden: list[str] = []
    try:
        from ..checkpoints import read_checkpoint

        if not options.config:  # which may import anything
            names = read_checkpoint(options.checkpoint).state_dict
            if not any(map(_WEIGHTS_OF_OTHER_LIBRARIES.search, names)):
                hidden = [name for name in _LARGE_LIBRARIES if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        from ..inference import loading  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


def _describe(predictor: Any, options: PredictOptions) -> str:
    line, threshold = f"Predicting on {predictor.description}", predictor.score_thr
    if isinstance(threshold, dict):
        shown = options.classes or threshold
        threshold = ", ".join(f"{name}={threshold[name]!r}" for name in shown)
    return line if threshold is None else f"{line}\nKeeping scores of at least {threshold}"


def _predict(predictor: Any, options: PredictOptions, files: list, add: Any, on_error: Any) -> None:
    from ..inference.video import rate_and_length
    from ..progress import Progress

    numbers = {Path(file.path).absolute(): number for number, file in enumerate(files)}
    done, frames = 0, 0
    with Progress("predicting", len(files)) as progress:
        for result in predictor.predict(
            [file.path for file in files],
            batch_size=options.batch_size,
            confidence=options.save_labels == "geojson",
            on_error=on_error,
            on_tile=lambda tile, tiles: progress.show(done + tile / tiles, f"tile {tile}/{tiles}"),  # noqa: B023
        ):
            number = numbers[result.source]
            add(files[number], result)
            if result.frame is None:
                done, frames = number + 1, 0
                progress.show(done)
                continue
            if done != number or not frames:
                done, (_, frames) = number, rate_and_length(result.source)
            frames = max(frames, result.frame + 1)
            progress.show(done + result.frame / frames, f"frame {result.frame + 1}/{frames}")


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """A scheduler's or Docker's stop keeps the finished work, as Ctrl-C does."""

    def stop(number: int, _: Any) -> None:
        raise Stopped(number, "terminated")

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
