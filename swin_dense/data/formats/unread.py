"""Files that look like labels and that no reader explains: what each is, and a way out."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..folder import Folder
from ..names import fold, holds_labels
from ..text import read_start

_TO_COCO = "Convert it to COCO JSON."
_DATUMARO = "Datumaro and FiftyOne convert it to COCO JSON."
_TO_PIXELS = (
    "Burn the shapes into a mask for each image (gdal_rasterize, or rasterio.features.rasterize), "
    "or convert them to COCO JSON in pixels."
)
_TO_PNG = "Save each mask as a PNG or TIFF file with its image's name."
_TO_CSV = "Write the boxes as a CSV file with the columns filename, class, xmin, ymin, xmax, ymax."
_OTHER_IMAGES = "images of a type that is not read", "Convert them to JPEG, PNG or TIFF."
_OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".jp2", ".jxl", ".dng", ".cr2", ".nef", ".arw")
# What cameras, photo editors and GIS tools leave beside an image.
_SIDECARS = {".xmp", ".aae", ".mov", ".mp4", ".md5", ".prj", ".ovr", ".wld", ".tfw", ".jgw", ".pgw"}
_BY_SUFFIX = {
    ".geojson": ("GeoJSON", _TO_PIXELS),
    ".shp": ("a shapefile", _TO_PIXELS),
    ".gpkg": ("a GeoPackage", _TO_PIXELS),
    ".kml": ("KML", _TO_PIXELS),
    **dict.fromkeys((".tfrecord", ".record"), ("a TFRecord", _DATUMARO)),
}
# These hold labels only if their name or place says so.
_ARRAYS = {
    **dict.fromkeys((".npy", ".npz"), ("NumPy arrays", _TO_PNG)),
    **dict.fromkeys((".h5", ".hdf5"), ("HDF5", _TO_PNG)),
    ".mat": ("MATLAB arrays", _TO_PNG),
    ".parquet": ("Parquet", _TO_COCO),
    **dict.fromkeys((".pkl", ".pickle", ".db", ".sqlite"), ("a database or a pickle", _TO_COCO)),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), ("a spreadsheet", "Save it as CSV.")),
    **dict.fromkeys(
        (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".dcm"),
        ("NIfTI, DICOM or another volume format", "Save each slice and its mask as PNG or TIFF."),
    ),
    **dict.fromkeys((".zip", ".tar", ".tar.gz", ".7z", ".rar"), ("an archive", "Unpack it.")),
}
_TEXTS = (".json", ".jsonl", ".ndjson", ".xml", ".txt", ".csv", ".tsv")
_PROSE = re.compile(r"(?i)(readme|licen[sc]e|credits|attributions?)(\b|_)")
_NUMBER = r"-?[\d.]+"
# Tried in order on a text file's beginning.
_BY_CONTENT = [
    (r'"FeatureCollection"|"type":\s*"Feature"', "GeoJSON", _TO_PIXELS),
    (r'"segments_info"', "COCO panoptic JSON", "Use the instances_*.json of the same dataset."),
    (r'(?s)"imgHeight".*"polygon"|"imgWidth"', "Cityscapes polygons", "Add the *Ids.png masks."),
    (r'(?s)"image_id".*"score"|"score".*"image_id"', "COCO results", "They are predictions."),
    (r'(?s)"image(filename)?".*"coordinates"', "Create ML JSON", _TO_COCO),
    (r'""(rectangle|polygon)labels""', "Label Studio's CSV", "Export the project as JSON."),
    (r'"classTitle"', "Supervisely JSON", "Export the project as COCO."),
    (r'"box2d"|"poly2d"', "Scalabel (BDD100K) JSON", "Scalabel's to_coco converts it."),
    (r'(?s)"project".*"vid_list"', "a VIA 3 project", "Export it as COCO, or use VIA 2."),
    (r'"data_row"|"Labeled Data"', "a Labelbox export", _TO_COCO),
    (r'(?s)"categories".*"items"', "Datumaro JSON", _DATUMARO),
    (r"<ASAP_Annotations|<Annotations .*Microns", "whole-slide XML", _TO_PIXELS),
    (r"(?i)encodedpixels|\brle(\b|_)", "a table of run-length masks", _TO_PNG),
    (rf"\A[A-Za-z_]+( {_NUMBER}){{14}}", "KITTI labels", _DATUMARO),
    (
        rf"(?m)^({_NUMBER} ){{8}}[A-Za-z]",
        "DOTA labels",
        "Ultralytics' convert_dota_to_yolo_obb converts them.",
    ),
    (rf"\A({_NUMBER},){{7,9}}{_NUMBER},?\s", "MOT or VisDrone labels", _DATUMARO),
    (r"\A\d+( 0?\.\d+){4}", "more YOLO labels", "To use them, name their folder as the labels."),
]
_MOST_READ = 50  # of a folder's files that are not named after an image


@dataclass(frozen=True)
class Unread:
    files: list[Path]
    what: str
    remedy: str
    per_image: bool  # each is named after an image

    @property
    def are_images(self) -> bool:
        return (self.what, self.remedy) == _OTHER_IMAGES


def find_unread(folder: Folder, explained: Collection[Path]) -> list[Unread]:
    groups: dict[tuple[object, ...], list[Path]] = defaultdict(list)
    for file in folder.files():
        if file not in explained and ".aux." not in file.name:
            groups[file.parts[:-1], _suffix(file), bool(image_stem(file, folder))].append(file)
    found: dict[tuple[str, str, bool], list[Path]] = defaultdict(list)
    for (_, suffix, per_image), files in groups.items():
        together = per_image or suffix in _OTHER_IMAGE_SUFFIXES
        for alike in [files] if together else ([file] for file in files[:_MOST_READ]):
            if known := _describe(alike, folder, bool(per_image)):
                found[known[0], known[1], bool(per_image)] += alike
    return [Unread(files, *key) for key, files in found.items()]


def image_stem(file: Path, folder: Folder) -> str | None:
    """The image that a file is named after, as `a.json`, `a.jpg.json` and `gt_a.mat` are."""
    stem = fold(file.name).removesuffix(_suffix(file))
    stems = (stem, *(stem.rpartition(mark)[0] for mark in "._"), stem.partition("_")[2])
    return next((each for each in stems if each in folder.image_stems), None)


def _suffix(file: Path) -> str:
    return "".join(file.suffixes[-2:] if file.suffix == ".gz" else [file.suffix]).lower()


def _describe(files: list[Path], folder: Folder, per_image: bool) -> tuple[str, str] | None:
    file, suffix = files[0], _suffix(files[0])
    named = any(map(holds_labels, [file.stem, *folder.folders(file)]))
    if suffix in _ARRAYS:
        image = folder.images_by_name.get(fold(file.stem), Path())
        is_cache = suffix == ".npy" and image.parent == file.parent and not named
        return (
            _ARRAYS[suffix] if named or not folder.images or (per_image and not is_cache) else None
        )
    if suffix in _OTHER_IMAGE_SUFFIXES:
        return None if fold(file.stem) in folder.image_stems else _OTHER_IMAGES
    if suffix in _BY_SUFFIX or suffix in _SIDECARS or _PROSE.match(file.stem):
        return _BY_SUFFIX.get(suffix)
    if suffix not in _TEXTS and not per_image:
        return None
    text = next(filter(str.strip, map(read_start, files[:20])), "")
    for pattern, what, remedy in _BY_CONTENT if text else ():
        if re.search(pattern, text[:8192]):
            return what, remedy
    kind = suffix[1:].upper().replace("TXT", "text") or "text"
    if text and per_image:
        return f"{kind} in an unknown format, named after the images", _TO_COCO
    if not _names_images(text.replace("\0", ""), folder):
        has_boxes = named and re.search(rf"({_NUMBER}[,;\s]+){{3}}{_NUMBER}", text[:8192])
        return (f"{kind} in an unknown format, named as labels", _TO_COCO) if has_boxes else None
    if suffix in (".csv", ".tsv", ".txt"):
        return "a table about the images", f"{_TO_CSV} For classes, make a folder for each."
    return f"{kind} in an unknown format that names the images", _TO_COCO


def _names_images(text: str, folder: Folder) -> bool:
    """Whether it says more about some images than their names and the folders that they are in."""
    images = folder.images_by_name
    told = 0
    for line in fold(text).splitlines():
        cells = [
            cell.strip()
            for cell in re.split(r'[,;\t"<>]' if re.search('[,;\t"<]', line) else " ", line)
        ]
        cells = list(filter(None, cells))
        has_words = any(cell[0].isalpha() for cell in cells)  # or else a number is no name
        for cell in cells if len(cells) > 1 else ():
            *above, name = re.split(r"[/\\]", cell)
            if name in images and (not name.isdigit() or (has_words and cell == cells[0])):
                only_numbered = all(other.isdigit() for other in cells if other != cell)
                told += fold(images[name].parent.name) not in (above if only_numbered else cells)
    return told > 1
