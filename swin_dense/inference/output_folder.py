"""What `swin-dense predict` writes: `predictions.json`, `pictures/` and `labels/`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import Image

from .. import __version__
from ..errors import ConfigError
from ..outputs import claim_output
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


def check_free(folder: Path, inputs: Iterable[str]) -> None:
    """Refuses a folder where anything but earlier predictions could be overwritten."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out {folder} is a file. Give a folder.")
    if not holds_predictions(folder):
        for path in (folder / name for name in (JSON_NAME, *IMAGE_FOLDERS)):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise ConfigError(
                    f"{path} is not from `swin-dense predict`, which would write over it. "
                    "Give another folder with --out."
                )
    written = {(folder / name).resolve() for name in IMAGE_FOLDERS}
    for name in inputs:
        if not written.isdisjoint(Path(name).resolve().parents):
            raise ConfigError(
                f"{name} is an input, but lies where results are written. "
                "Give another folder with --out."
            )


class OutputFolder:
    """Writes each result as it comes, and keeps none.

    The JSON file is closed anew after every image, so it is whole however the run ends.
    """

    def __init__(self, folder: Path, file: IO[bytes], head: dict[str, Any]) -> None:
        self._folder, self._file = folder, file
        self.images = 0
        self._append(_encoded({"swin_dense": __version__, **head})[:-1] + b', "images": [')

    def add(
        self, path: str, name: str, result: Result, *, picture: bool, drawn_score: float | None
    ) -> None:
        entry: dict[str, Any] = {"file": path}
        if picture:
            chosen = isinstance(result, Detections) and drawn_score is not None
            options: dict[str, Any] = {"score_thr": drawn_score} if chosen else {}
            # Without chroma subsampling, which smears thin coloured lines.
            entry["picture"] = self._save(
                result.draw(**options), f"pictures/{name}.jpg", quality=90, subsampling=0
            )
        if isinstance(result, Segmentation):
            entry["label_map"] = self._save(result.label_image(), f"labels/{name}.png")
        self._append((b",\n" if self.images else b"\n") + _encoded(entry | result.to_dict()))
        self.images += 1

    def finish(self, errors: Sequence[dict[str, str]]) -> None:
        self._file.write(b'\n], "errors": ' + _encoded(errors) + b', "complete": true}\n')

    def _append(self, text: bytes) -> None:
        self._file.write(text + _UNFINISHED)
        self._file.seek(-len(_UNFINISHED), 1)  # which also flushes

    def _save(self, image: Image.Image, name: str, **options: Any) -> str:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, **options)
        return name


@contextmanager
def output_folder(folder: Path, **head: Any) -> Iterator[OutputFolder]:
    """`head` opens the JSON file, before its list of images."""
    claim_output(folder)
    with (folder / JSON_NAME).open("wb") as file:
        yield OutputFolder(folder, file, head)


def _encoded(value: Any) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON's escapes.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
