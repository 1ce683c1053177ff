"""What `swin-dense predict` writes: `predictions.json`, pictures, label maps and labels."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from .. import __version__
from ..errors import ConfigError, DataError, OutputError
from ..images import MAX_PIXELS, read_image
from ..images.probing import probe_image
from ..images.rasters import Raster, open_raster
from ..images.reading import decode, is_tiff
from ..messages import option, require_extra
from ..outputs import OUTPUT_MARKER, OwnFiles, claim_output
from ..results import Result, to_json
from ..tasks.classification.result import Classification
from ..tasks.detection.result import Detections
from ..tasks.label_formats import DATASET_WRITERS, LabelWriter
from ..tasks.segmentation.result import Segmentation
from .input_files import JSON_NAME, InputFile, holds_predictions
from .json_text import GrowingJson
from .video import is_video, rate_and_length, video_writer

_log = logging.getLogger("swin_dense")


class OutputFolder:
    """Takes the place of the folder's earlier predictions. Writes each result, and keeps none."""

    def __init__(
        self, folder: Path, files: Sequence[InputFile], *, pictures: bool, save_labels: str | None
    ) -> None:
        """Refuses a folder where results would mix with a user's files."""
        self._folder, self._files, self._own = folder, files, OwnFiles(folder, "predict")
        self._pictures, self._format = pictures, save_labels
        self._dataset: LabelWriter | None = None
        self._videos: list[dict[str, Any]] = []
        self._features = 0
        self._threshold: float | None = None
        self._require_room()
        if save_labels == "geojson":
            require_extra("geo", option("save_labels", save_labels), "rasterio")
            from .maps import require_longitudes

            for file in files:
                require_longitudes(open_raster(Path(file.path)), file.path)

    @contextmanager
    def writing(self, task: str, class_names: Sequence[str]) -> Iterator[None]:
        if self._format and task == "classification":
            raise ConfigError(
                f"{option('save_labels')} is for detectors and segmentors. "
                f"{JSON_NAME} has a classifier's labels."
            )
        if self._format in DATASET_WRITERS:
            writer = DATASET_WRITERS[self._format] if task == "detection" else LabelWriter
            self._dataset = writer(self._own, class_names)
        self._own.require_free(self._planned(task))
        self._own.remove_all()
        if self._dataset is None:
            claim_output(self._folder)
        else:  # dataset readers must look here, but not among the pictures
            (self._folder / OUTPUT_MARKER).unlink(missing_ok=True)
            if self._pictures:
                (self._folder / "pictures").mkdir(parents=True, exist_ok=True)
                (self._folder / "pictures" / OUTPUT_MARKER).touch()
        head = dict(swin_dense=__version__, task=task, classes=class_names)
        self._json = GrowingJson(self._folder / JSON_NAME, head, "images")
        try:
            yield
        finally:
            with suppress(OSError):  # then the next run adopts it
                self._own.record(JSON_NAME)

    def add(self, file: InputFile, results: Iterable[Result]) -> None:
        """An image's one result, or a video's frames."""
        if is_video(file.path):
            self._add_video(file, results)
            return
        for result in results:
            entry = {"file": file.path}
            if self._pictures:
                # Without chroma subsampling, which smears thin coloured lines.
                entry["picture"] = self._save(
                    result.draw(), f"pictures/{file.name}.jpg", "JPEG", quality=90, subsampling=0
                )
            self._json.add(entry | self._add_labels(file.name, result) | result.to_dict())

    def finish(self, errors: Sequence[dict[str, str]]) -> list[str]:
        """Gives a line on each thing that was written."""
        if self._dataset:
            self._dataset.finish()
        self._json.finish({**({"videos": self._videos} if self._videos else {}), "errors": errors})
        frames = sum(video["frames"] for video in self._videos)
        videos = f" and {frames:,} frame(s) of {len(self._videos):,} video(s)" if frames else ""
        lines = [f"Predicted {self._json.entries:,} image(s){videos}: {self._folder / JSON_NAME}"]
        sure = "" if self._threshold is None else f" that score {self._threshold:.3g} or more"
        if self._format == "geojson":
            lines.append(f"Saved {self._features:,} polygon(s){sure}: {self._folder / 'labels'}")
        elif self._dataset:
            objects = f"{self._dataset.objects:,} object(s){sure}" if sure else "the label maps"
            lines.append(f"Saved {objects} as a dataset: {self._folder}")
            for change, count in self._dataset.changes.items():
                _log.warning(f"{count:,} object(s) {change}.")
        return lines

    def _add_video(self, file: InputFile, frames: Iterable[Result]) -> None:
        entry: dict[str, Any] = dict(file=file.path, frames=0, lines=f"frames/{file.name}.jsonl")
        with ExitStack() as files:

            def create(name: str) -> Any:
                return files.enter_context(files.enter_context(self._own.writing(name)).open("wb"))

            lines = create(entry["lines"])
            if self._pictures:
                entry["picture"] = f"pictures/{file.name}.mp4"
                rate, _ = rate_and_length(Path(file.path))
                show = files.enter_context(video_writer(create(entry["picture"]), rate))
            for result in frames:
                name = f"{file.name}{Path(file.path).suffix}-{result.frame:06d}"
                line = dict(frame=result.frame, time=round(result.time or 0, 6))
                lines.write(to_json(line | self._add_labels(name, result) | result.to_dict()))
                lines.write(b"\n")
                if self._pictures:
                    show(result.draw(), result.time or 0)
                entry["frames"] += 1
        self._videos.append(entry)

    def _add_labels(self, name: str, result: Result) -> dict[str, Any]:
        """Writes what holds the result's labels, and gives the files' names."""
        if isinstance(result, Classification):
            return {}
        entry = {}
        raster = None
        if isinstance(result.image, Path) and self._dataset is None:
            raster = open_raster(result.image)
        if isinstance(result, Segmentation):
            if result.label_map.size <= MAX_PIXELS:
                entry["label_map"] = self._save(result.label_image(), f"labels/{name}.png", "PNG")
            if raster or result.label_map.size > MAX_PIXELS:
                entry["label_map"] = self._add_geotiff(f"labels/{name}.tif", result, raster)
        elif self._format:
            self._threshold, result = result.threshold, result[result.scores >= result.threshold]
        if self._dataset:
            entry["image"] = self._add_image(f"{self._dataset.image_folder}/{name}", result.image)
            if isinstance(result, Detections):
                self._dataset.add(PurePosixPath(entry["image"]), result)
        elif self._format and raster:
            from .maps import write_geojson

            entry["geojson"] = f"labels/{name}.geojson"
            with self._own.writing(entry["geojson"]) as partial, partial.open("wb") as file:
                self._features += write_geojson(file, result, raster)
        return entry

    def _add_geotiff(self, name: str, regions: Segmentation, raster: Raster | None) -> str:
        from .maps import write_geotiff

        with self._own.writing(name) as partial:
            write_geotiff(partial, regions, raster.georeference if raster else {})
        return name

    def _add_image(self, name: str, image: Any) -> str:
        """Copies the file. Encodes a frame, and a turned photo too: some tools ignore EXIF."""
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

    def _planned(self, task: str) -> Iterator[str]:
        """The files to come, as far as they are known, so that a clash is found before any work."""
        yield from (JSON_NAME, *(self._dataset.files if self._dataset else ()))
        for file in self._files:
            video = is_video(file.path)
            patterns = ["frames/{}.jsonl"] * video
            patterns += ["pictures/{}.mp4" if video else "pictures/{}.jpg"] * self._pictures
            patterns += ["labels/{}.png", "labels/{}.tif"] * (task == "segmentation")
            patterns += ["labels/{}.geojson"] * (self._format == "geojson")
            yield from (pattern.format(file.name) for pattern in patterns)

    def _require_room(self) -> None:
        folder, remedy = self._folder, f"Give another folder with {option('out')}."
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. {remedy}")
        if holds_predictions(folder) and not self._own.owns(JSON_NAME):
            self._own.adopt([*_unchanged_files(folder), JSON_NAME])
        # A dataset is replaced whole or not at all: its labels may have been corrected since.
        guarded = []
        if self._format in DATASET_WRITERS:
            guarded = ["."]
        elif self._own.is_new:
            guarded = [JSON_NAME, "pictures", "labels"]
        elif any(map(self._own.owns, self._below("images"))):
            guarded = ["images", "labels", "annotations"]
        written = {(folder / name).resolve() for name in (*guarded, "pictures", "labels")}
        for file in self._files:
            if not written.isdisjoint(Path(file.path).resolve().parents):
                raise OutputError(
                    f"{file.path} is an input, but lies where results are written. {remedy}"
                )
        for name in (name for top in guarded for name in self._below(top)):
            if not self._own.owns(name):
                raise OutputError(
                    f"{folder / name} is not from `swin-dense predict`, or has been edited since. "
                    + remedy
                )

    def _below(self, top: str) -> Iterator[str]:
        """The file of this name, or the visible files in the folder of this name."""
        place = self._folder / top
        for path in place.rglob("[!.]*") if place.is_dir() else [place]:
            if path.is_file():
                yield path.relative_to(self._folder).as_posix()


def _unchanged_files(folder: Path) -> Iterator[str]:
    """Those that predictions.json lists, where no checksums were kept, as in release 0.1.

    A label map must still have the areas that were predicted.
    """
    with suppress(ValueError, LookupError, TypeError):  # the file was cut off
        for entry in json.loads((folder / JSON_NAME).read_bytes())["images"]:
            if entry.get("picture", "").startswith("pictures/"):
                yield entry["picture"]
            with suppress(KeyError, DataError):
                labels = decode(folder / entry["label_map"]).pixels
                areas = zip(*np.unique(labels, return_counts=True), strict=True)
                if list(areas) == [(each["label"], each["pixels"]) for each in entry["regions"]]:
                    yield entry["label_map"]
