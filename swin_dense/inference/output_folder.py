"""What `swin-dense predict` writes: `predictions.json`, pictures, label maps and labels."""

import logging
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from .. import __version__
from ..errors import ConfigError, DataError, OutputError
from ..images import MAX_PIXELS, read_image
from ..images.probing import probe_image
from ..images.rasters import open_raster
from ..images.reading import is_tiff
from ..installation import require_packages
from ..messages import option
from ..outputs import OUTPUT_MARKER, OwnFiles, atomic_file, lock_folder
from ..results import Result, to_json
from ..tasks import TASKS
from .input_files import JSON_NAME, InputFile, OnError, holds_predictions
from .options import DATASET_FORMATS, PredictOptions
from .predictor import Predictor
from .video import is_video, rate_and_length, video_writer

_log = logging.getLogger("swin_dense")

_LOCK = ".swin-dense-lock"
_UNFINISHED = b'\n], "complete": false}\n'


class OutputFolder:
    """Writes each result in a thread, while the model works on the next, and keeps none.

    The folder's earlier predictions go when the first new one is there. However the run ends,
    short of a kill, each file is closed and holds the results so far.
    """

    def __init__(
        self, options: PredictOptions, files: Sequence[InputFile], errors: list[dict[str, Any]]
    ) -> None:
        self._folder, self._files, self._errors = options.out, files, errors
        self._pictures, self._format = not options.no_pictures, options.save_labels
        self._dataset: Any = None
        self._videos: list[dict[str, Any]] = []
        self._open_video = ExitStack()
        self._pending: deque[Future] = deque()
        self._features = 0
        self.has_results = False
        if self._format == "geojson":
            require_packages(option("save_labels", self._format), "rasterio")
            from .maps import require_longitudes

            for file in files:
                require_longitudes(open_raster(Path(file.path)), file.path)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Refuse a folder in which another run is at work, or results would mix with a user's."""
        folder, remedy = self._folder, f"Give another folder with {option('out')}."
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. {remedy}")
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with lock_folder(folder / _LOCK, remedy):
            try:
                self._own = OwnFiles(folder, "predict")
                self._require_room(remedy)
                yield
            finally:
                if is_new and not self.has_results:
                    with suppress(OSError):
                        (folder / _LOCK).unlink()
                        folder.rmdir()

    @contextmanager
    def write(self, predictor: Predictor, on_error: OnError) -> Iterator[None]:
        """The context in which `add` is called."""
        self._task, self._predictor, self._on_error = TASKS[predictor.task], predictor, on_error
        if self._format and not self._task.can_save_labels:
            raise ConfigError(
                f"{option('save_labels')} is not for {predictor.task}. {JSON_NAME} has the labels."
            )
        if self._format in DATASET_FORMATS:
            self._dataset = self._task.dataset_writer(
                self._format, self._own, predictor.class_names
            )
        self._own.require_free(self._planned_files())
        self._thread, complete = ThreadPoolExecutor(1, thread_name_prefix="swin-dense"), False
        try:
            yield
            self._wait(0)
            complete = True
        finally:
            closing = self._thread.submit(self._close, complete)
            self._thread.shutdown()
        closing.result()

    def add(self, file: InputFile, result: Result) -> None:
        """Take an image's result or a frame's."""
        self._wait(1)
        self._pending.append(self._thread.submit(self._write_result, file, result))
        if result.height * result.width > MAX_PIXELS // 10:  # two of these may not fit in memory
            self._wait(0)

    def summary(self) -> list[str]:
        """Return a line on each thing that was written."""
        frames = sum(video["frames"] for video in self._videos)
        videos = f" and {frames:,} frame(s) of {len(self._videos):,} video(s)" if frames else ""
        lines = [f"Predicted {self._json.entries:,} image(s){videos}: {self._folder / JSON_NAME}"]
        if self._format == "geojson":
            lines.append(f"Saved {self._features:,} polygon(s): {self._folder / 'labels'}")
        elif self._dataset:
            objects = f"{self._dataset.objects:,} object(s)"
            what = objects if self._task.finds_objects else "the labels"
            lines.append(f"Saved {what} as a dataset: {self._folder}")
            for change, count in self._dataset.changes.items():
                _log.warning(f"{count:,} object(s) {change}.")
        return lines

    def _wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            self._pending.popleft().result()

    def _begin(self) -> None:
        self._own.remove_all()
        self.has_results = True
        marker = self._folder / OUTPUT_MARKER
        if self._dataset:  # dataset readers must look here, but not among the pictures
            marker.unlink(missing_ok=True)
            if self._pictures:
                (self._folder / "pictures").mkdir(exist_ok=True)
                (self._folder / "pictures" / OUTPUT_MARKER).touch()
        elif not any(self._files_below(".")):  # a folder with a user's files must stay readable
            marker.touch()
        head: dict[str, Any] = dict(swin_dense=__version__, task=self._task.name)
        head["classes"] = self._predictor.class_names
        if self._predictor.score_thr is not None:
            head["score_thr"] = self._predictor.score_thr
        self._json = _GrowingJson(self._folder / JSON_NAME, head, "images")

    def _close(self, complete: bool) -> None:
        if not self.has_results:
            return
        try:
            self._open_video.close()
            if self._dataset:
                self._dataset.finish()
            videos = {"videos": self._videos} if self._videos else {}
            self._json.finish({**videos, "errors": self._errors, "complete": complete})
        finally:
            with suppress(OSError):  # then the next run adopts it
                self._own.record(JSON_NAME)

    def _write_result(self, file: InputFile, result: Result) -> None:
        try:
            picture = result.draw() if self._pictures else None
            if not self.has_results:
                self._begin()
            if result.frame is not None:
                self._write_frame(file, result, picture)
                return
            entry = {"file": file.path}
            if picture:  # without chroma subsampling, which smears thin coloured lines
                name = f"pictures/{file.name}.jpg"
                entry["picture"] = self._save(picture, name, "JPEG", quality=90, subsampling=0)
            self._json.add(entry | self._write_labels(file.name, result) | result.to_dict())
        except DataError as error:  # the file is read again for its picture
            self._on_error(file.path, error)

    def _write_frame(self, file: InputFile, result: Result, picture: Image.Image | None) -> None:
        if not self._videos or self._videos[-1]["file"] != file.path:
            self._start_video(file)
        name = f"{file.name}{Path(file.path).suffix}-{result.frame:06d}"
        line = dict(frame=result.frame, time=round(result.time or 0, 6))
        self._lines.write(
            to_json(line | self._write_labels(name, result) | result.to_dict()) + b"\n"
        )
        if picture:
            self._show(picture, result.time or 0)
        self._videos[-1]["frames"] += 1

    def _start_video(self, file: InputFile) -> None:
        self._open_video.close()
        enter = self._open_video.enter_context

        def create(name: str) -> Any:
            return enter(enter(self._own.writing(name)).open("wb"))

        entry: dict[str, Any] = dict(file=file.path, frames=0, lines=f"frames/{file.name}.jsonl")
        self._lines = create(entry["lines"])
        if self._pictures:
            entry["picture"] = f"pictures/{file.name}.mp4"
            rate, _ = rate_and_length(Path(file.path))
            self._show = enter(video_writer(create(entry["picture"]), rate))
        self._videos.append(entry)

    def _write_labels(self, name: str, result: Result) -> dict[str, Any]:
        """Write the files that hold the result's labels, and return their names."""
        raster = None
        if isinstance(result.image, Path) and self._dataset is None:
            raster = open_raster(result.image)
        entry = self._task.save_labels(result, name, self._own, raster)
        if self._dataset:
            entry["image"] = self._copy_image(f"{self._dataset.image_folder}/{name}", result.image)
            self._dataset.add(PurePosixPath(entry["image"]), result)
        elif self._format and raster:
            from .maps import write_geojson

            entry["geojson"], found = f"labels/{name}.geojson", self._task.map_features(result)
            with self._own.writing(entry["geojson"]) as partial, partial.open("wb") as file:
                self._features += write_geojson(file, found, result.class_names, raster)
        return entry

    def _copy_image(self, name: str, image: Any) -> str:
        """Copy the file. Encode a frame, and a turned photo too: some tools ignore EXIF."""
        kind = "JPEG"
        if isinstance(image, Path):
            facts = probe_image(image, MAX_PIXELS, thorough=False) if not is_tiff(image) else None
            if facts is None or facts.orientation == 1 or facts.pixel_type != "uint8":
                with self._own.writing(name + image.suffix) as partial:
                    shutil.copyfile(image, partial)
                return name + image.suffix
            kind, image = (
                "JPEG" if image.suffix.lower().startswith(".j") else "PNG",
                read_image(image),
            )
        upright = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        name += ".jpg" if kind == "JPEG" else ".png"
        return self._save(upright, name, kind, quality=95, subsampling=0)

    def _save(self, image: Image.Image, name: str, kind: str, **options: Any) -> str:
        with self._own.writing(name) as partial:
            image.save(partial, kind, **options)
        return name

    def _planned_files(self) -> Iterator[str]:
        """The files to come, as far as they are known, so that a clash is found before any work."""
        yield from (JSON_NAME, *(self._dataset.files if self._dataset else ()))
        for file in self._files:
            video = is_video(file.path)
            patterns = ["frames/{}.jsonl"] * video
            patterns += ["pictures/{}.mp4" if video else "pictures/{}.jpg"] * self._pictures
            patterns += self._task.label_files
            patterns += ["labels/{}.geojson"] * (self._format == "geojson")
            yield from (pattern.format(file.name) for pattern in patterns)

    def _require_room(self, remedy: str) -> None:
        folder = self._folder
        if holds_predictions(folder) and _GrowingJson.is_unfinished(folder / JSON_NAME):
            self._own.record(JSON_NAME)  # a killed run has left it without a checksum
        # A dataset is replaced whole or not at all: its labels may have been corrected since.
        guarded = []
        if self._format in DATASET_FORMATS:
            guarded = ["."]
        elif self._own.is_new:
            guarded = [JSON_NAME, "pictures", "labels"]
        elif any(map(self._own.owns, self._files_below("images"))):
            guarded = ["images", "labels", "annotations"]
        written = {(folder / name).resolve() for name in (*guarded, "pictures", "labels")}
        for file in self._files:
            if not written.isdisjoint(Path(file.path).resolve().parents):
                raise OutputError(
                    f"{file.path} is an input, but lies where results are written. {remedy}"
                )
        for name in (name for top in guarded for name in self._files_below(top)):
            if not self._own.owns(name):
                raise OutputError(
                    f"{folder / name} is not from `swin-dense predict`, or has been edited since. "
                    + remedy
                )

    def _files_below(self, top: str) -> Iterator[str]:
        """The file of this name, or the visible files in the folder of this name."""
        place = self._folder / top
        for path in place.rglob("[!.]*") if place.is_dir() else [place]:
            if path.is_file():
                yield path.relative_to(self._folder).as_posix()


class _GrowingJson:
    """`{**head, key: [entries], **tail}`, which grows by an entry at a time.

    The file is closed anew after every entry, so it is whole however the run ends.
    """

    def __init__(self, path: Path, head: dict[str, Any], key: str) -> None:
        opening = to_json({**head, key: []})[: -len(b"]}")]
        with atomic_file(path) as file:
            file.write(opening + _UNFINISHED)
        self._path, self._end, self.entries = path, len(opening), 0

    @staticmethod
    def is_unfinished(path: Path) -> bool:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - len(_UNFINISHED)))
            return file.read() == _UNFINISHED

    def add(self, entry: dict[str, Any]) -> None:
        self._append((b",\n" if self.entries else b"\n") + to_json(entry), _UNFINISHED)
        self.entries += 1

    def finish(self, tail: dict[str, Any]) -> None:
        self._append(b"\n], ", to_json(tail)[1:] + b"\n")

    def _append(self, text: bytes, ending: bytes) -> None:
        try:
            self._write(text + ending)
        except OSError as error:
            self._write(_UNFINISHED)  # into room that the file already had
            raise OutputError(
                f"Cannot write {self._path}: {error.strerror}. It holds the first "
                f"{self.entries:,} result(s). Free some space or choose another folder."
            ) from error
        self._end += len(text)

    def _write(self, content: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._end)
            file.write(content)
            file.truncate()
