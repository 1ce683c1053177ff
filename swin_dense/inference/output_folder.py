"""What `swin-dense predict` writes: `predictions.json`, `pictures/` and `labels/`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from .. import __version__
from ..errors import OutputError
from ..messages import option
from ..outputs import OwnFiles, atomic_file, claim_output
from ..results import Detections, Result, Segmentation

JSON_NAME = "predictions.json"
IMAGE_FOLDERS = ("pictures", "labels")

_SIGNATURE = b'{"swin_dense": '
_UNFINISHED = b'\n], "complete": false}\n'


def holds_predictions(folder: Path) -> bool:
    try:
        with (folder / JSON_NAME).open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


class OutputFolder:
    """Takes the place of the folder's earlier predictions. Writes each result, and keeps none."""

    def __init__(self, folder: Path, inputs: Sequence[str]) -> None:
        """Refuses a folder where results could mix with a user's files. Writes nothing yet."""
        self.images = 0
        self._folder, self._own = folder, OwnFiles(folder, "predict")
        remedy = f"Give another folder with {option('out')}."
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. {remedy}")
        written = {(folder / name).resolve() for name in IMAGE_FOLDERS}
        for name in inputs:
            if not written.isdisjoint(Path(name).resolve().parents):
                raise OutputError(
                    f"{name} is an input, but lies where results are written. {remedy}"
                )
        if not holds_predictions(folder) and self._own.is_new:
            for path in (folder / name for name in (JSON_NAME, *IMAGE_FOLDERS)):
                if path.is_file() or (path.is_dir() and any(path.iterdir())):
                    raise OutputError(f"{path} is not from `swin-dense predict`. {remedy}")

    @contextmanager
    def writing(self, names: Sequence[str], **head: Any) -> Iterator[None]:
        """`names` are the files to come. `head` opens the JSON file, before its list of images."""
        claim_output(self._folder)
        if holds_predictions(self._folder) and not self._own.owns(JSON_NAME):
            self._own.adopt([*_unchanged_files(self._folder), JSON_NAME])
        self._own.require_free([JSON_NAME, *names])
        self._own.remove_all()
        opening = encoded({"swin_dense": __version__, **head})[:-1] + b', "images": ['
        with atomic_file(self._folder / JSON_NAME) as file:
            file.write(opening + _UNFINISHED)
        self._end = len(opening)
        try:
            with (self._folder / JSON_NAME).open("r+b", buffering=0) as self._json:
                yield
        finally:
            with suppress(OSError):  # then the next run adopts it
                self._own.record(JSON_NAME)

    def add(
        self, path: str, name: str, result: Result, *, picture: bool, drawn_score: float | None
    ) -> None:
        entry: dict[str, Any] = {"file": path}
        if picture:
            chosen = isinstance(result, Detections) and drawn_score is not None
            options: dict[str, Any] = {"score_thr": drawn_score} if chosen else {}
            entry["picture"] = f"pictures/{name}.jpg"
            with self._own.writing(entry["picture"]) as partial:
                # Without chroma subsampling, which smears thin coloured lines.
                result.draw(**options).save(partial, "JPEG", quality=90, subsampling=0)
        if isinstance(result, Segmentation):
            entry["label_map"] = f"labels/{name}.png"
            with self._own.writing(entry["label_map"]) as partial:
                result.label_image().save(partial, "PNG")
        self._append((b",\n" if self.images else b"\n") + encoded(entry | result.to_dict()))
        self.images += 1

    def finish(self, errors: Sequence[dict[str, str]]) -> None:
        self._append(b'\n], "errors": ' + encoded(errors), b', "complete": true}\n')

    def _append(self, text: bytes, ending: bytes = _UNFINISHED) -> None:
        """The JSON file is closed anew each time, so it is whole however the run ends."""
        try:
            _write_at(self._json, self._end, text + ending)
        except OSError as error:
            _write_at(self._json, self._end, _UNFINISHED)  # into room that the file already had
            self._json.truncate()
            raise OutputError(
                f"Cannot write {self._folder / JSON_NAME}: {error.strerror}. It holds the first "
                f"{self.images:,} image(s). Free some space or choose another folder."
            ) from error
        self._end += len(text)


def _write_at(file: IO[bytes], offset: int, content: bytes) -> None:
    file.seek(offset)
    while content:  # a disk that fills up takes a part before it fails
        content = content[file.write(content) :]


def _unchanged_files(folder: Path) -> Iterator[str]:
    """Those that predictions.json lists, where no checksums were kept, as in release 0.1.

    A label map must still have the areas that were predicted.
    """
    with suppress(ValueError, LookupError, TypeError):  # the file was cut off
        for entry in json.loads((folder / JSON_NAME).read_bytes())["images"]:
            if entry.get("picture", "").startswith("pictures/"):
                yield entry["picture"]
            with suppress(KeyError, OSError), Image.open(folder / entry["label_map"]) as image:
                areas = zip(*np.unique(image, return_counts=True), strict=True)
                if list(areas) == [(each["label"], each["pixels"]) for each in entry["regions"]]:
                    yield entry["label_map"]


def encoded(value: Any) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON's escapes.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
