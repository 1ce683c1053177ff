"""The files that a reading does not use. A few strays get a warning, and many stop the run."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError
from ..messages import option
from .description import CLASSIFICATION, SEGMENTATION, TEST, VAL, Sample, spread
from .formats import Reading
from .formats.class_folders import class_folders_command
from .formats.masks import file_size, is_named_as_mask, may_be_masks_of, pair_masks
from .layout import Layout, grouped, is_many, path_for
from .names import (
    fold,
    holds_images,
    holds_labels,
    says_unlabelled,
    split_named,
    without_split,
)
from .problems import NOTE, WARNING, Kind
from .text import read_start

_MOST_LINES = 6
_TOO = "(training and testing take the same options)"
_FORMATS = (
    "COCO JSON, LabelMe, YOLO, Pascal VOC XML, CVAT XML, Label Studio JSON, VIA, a CSV of boxes, "
    "Cityscapes, images with masks, or a folder per class"
)
# Folder names that hardly any class has. `mask`, `label` and `photo` can be classes.
_ROLES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations", "gt", "groundtruth"}
_ROLES |= {"input", "inputs"}

_NOT_LABELLED = Kind(WARNING, "Images that no label file mentions, which are left out")
_NO_CLASS = Kind(
    WARNING,
    "Images outside any class's folder, which are left out",
    "Move each into its class's folder.",
)
_PICTURES = Kind(
    NOTE, "Masks and pictures of labels that are not read", "A segmentor would read the masks."
)

# Formats that are not read: a file's suffix or a pattern in its beginning, and the way out.
_TO_COCO = "Convert it to COCO JSON, as Datumaro and FiftyOne can."
_TO_PIXELS = "Burn the shapes into a mask for each image, with gdal_rasterize for example."
_TO_PNG = "Save each mask as a PNG or TIFF file with its image's name."
_OTHER_IMAGES = "images of a type that is not read. Convert them to JPEG, PNG or TIFF."
_BY_SUFFIX = {
    ".geojson": f"GeoJSON. {_TO_PIXELS}",
    ".shp .gpkg .kml": f"a shapefile, a GeoPackage or KML. {_TO_PIXELS}",
    ".tfrecord .record": f"a TFRecord. {_TO_COCO}",
    ".heic .heif .avif .jp2 .jxl .dng .cr2 .nef .arw": _OTHER_IMAGES,
}
_BY_SUFFIX_AND_NAME = {  # these hold labels only if their name or place says so
    ".npy .npz .h5 .hdf5 .mat": f"NumPy arrays, HDF5 or MATLAB's. {_TO_PNG}",
    ".nii .nrrd .mha .mhd .dcm": f"NIfTI, DICOM or another volume format. {_TO_PNG}",
    ".parquet .pkl .pickle .db .sqlite": f"a database or a pickle. {_TO_COCO}",
    ".xlsx .xls .ods": "a spreadsheet. Save it as CSV.",
    ".zip .tar .7z .rar": "an archive. Unpack it.",
}
_BY_CONTENT = {
    r'"FeatureCollection"|"type":\s*"Feature"': f"GeoJSON. {_TO_PIXELS}",
    r'"imgHeight"|"imgWidth"': "Cityscapes polygons. Add the *Ids.png masks.",
    r'(?s)"image_id".*"score"|"score".*"image_id"': "COCO results. They are predictions.",
    r'""(rectangle|polygon)labels""': "Label Studio's CSV. Export the project as JSON.",
    r'(?s)"data".*"predictions"': "Label Studio's tasks. Annotate them, and export them again.",
    r'(?s)"image(filename)?".*"coordinates"': f"Create ML JSON. {_TO_COCO}",
    r'"classTitle"': "Supervisely JSON. Export the project as COCO.",
    r'"box2d"|"poly2d"': "Scalabel (BDD100K) JSON. Scalabel's to_coco converts it.",
    r'(?s)"project".*"vid_list"': "a VIA 3 project. Export it as COCO, or use VIA 2.",
    r'"data_row"|"Labeled Data"': f"a Labelbox export. {_TO_COCO}",
    r'(?s)"categories".*"items"': f"Datumaro JSON. {_TO_COCO}",
    r"(?i)encodedpixels|\brle(\b|_)": f"a table of run-length masks. {_TO_PNG}",
    r"\A[A-Za-z_]+( -?[\d.]+){14}": f"KITTI labels. {_TO_COCO}",
    r"(?m)^(-?[\d.]+ ){8}[A-Za-z]": "DOTA labels. Ultralytics converts them to YOLO's.",
    r"\A(-?[\d.]+,){7,9}-?[\d.]+,?\s": f"MOT or VisDrone labels. {_TO_COCO}",
    r"\A\d+( 0?\.\d+){4}": "more YOLO labels. To use them, name their folder as the labels.",
}
_TEXTS = (".json", ".jsonl", ".ndjson", ".xml", ".txt", ".csv", ".tsv")
# What cameras, photo editors, GIS tools and authors leave beside images.
_NO_LABELS = re.compile(
    r"^(readme|licen[sc]e|credits|attributions?)(\b|_)|\.aux\."
    r"|\.(xmp|aae|mov|mp4|md5|prj|ovr|wld|tfw|jgw|pgw)$"
)


@dataclass(frozen=True)
class Unread:
    """Files of one kind that look like labels, and that no reader has used."""

    files: list[Path]
    line: str  # names them, with their format and a way out
    stems: set[str]  # of the images that they are named after
    are_images: bool


def account_for_files(reading: Reading) -> list[Path]:
    """Sort the images that have no sample, and return the strays among them.

    A split's folder without labels is added, to be predicted. Images beside the labelled ones
    become the dataset's `unmentioned`.
    """
    layout, dataset = reading.layout, reading.dataset
    labelled = [sample for sample in dataset.samples if sample.label_file]
    images = {sample.image for sample in dataset.samples}
    dataset.unmentioned = [sample for sample in dataset.unmentioned if sample.image not in images]
    used = reading.used | images | {sample.image for sample in dataset.unmentioned}
    unused = [image for image in layout.images if image not in used and not layout.given_file]
    beside = {sample.image.parent: sample.split for sample in labelled} if unused else {}
    twins = {sample.image.with_suffix("") for sample in labelled} if unused else set()
    splits, strays = set(dataset.splits()), []
    for image in unused:
        split = layout.split_of(image)
        is_picture = layout.is_among_labels(image) and image.parent not in beside
        is_picture |= layout.is_picture(image) or image.with_suffix("") in twins
        if is_picture or (image.suffix != ".jpg" and is_named_as_mask(Path(image.name), layout)):
            reading.problems.add(_PICTURES, image)
        elif split and split not in splits:
            dataset.samples.append(Sample(image, image, split, labelled=False))
        elif image.parent in beside and dataset.task != SEGMENTATION:
            dataset.unmentioned.append(Sample(image, image, split or beside[image.parent]))
        else:
            strays.append(image)

    # Unread files matter where they may be the labels of images that have none.
    unread = find_unread(layout, used)
    bare = [s for s in dataset.samples + dataset.unmentioned if not s.label_file]
    stems = {fold(image.stem) for image in [*strays, *(s.image for s in bare if s.split != TEST)]}
    stems -= {fold(sample.image.stem) for sample in labelled} if stems else set()
    has_bare_val = VAL not in splits and any(sample.split == VAL for sample in bare)
    missed = [
        each
        for each in unread
        if is_many(len(each.stems & stems), len(labelled))
        or (
            has_bare_val
            and any(VAL in (layout.split_of(f), split_named(f.stem)) for f in each.files)
        )
    ]
    unsaid = sum(not any(map(says_unlabelled, layout.folders(image))) for image in strays)
    if (missed or is_many(unsaid, unsaid + len(dataset.samples))) and not layout.labels_are_named:
        raise _unexplained(reading, strays, unread)
    for image in strays:
        reading.problems.add(_NOT_LABELLED, image)
    for each in unread:
        matters = each.are_images or each.stems & stems or each in missed
        reading.problems.say(WARNING if matters else NOTE, f"Not read: {each.line.rstrip('.')}")
    return strays


def _unexplained(reading: Reading, strays: list[Path], unread: list[Unread]) -> DataError:
    layout, labels = reading.layout, reading.label_files
    images, command = [sample.image for sample in reading.dataset.samples], layout.location.command
    lines = [f"{layout.root} reads as {reading.dataset.format}, which leaves unexplained:"]
    lines += _describe_images(strays, layout, "unlabelled images") + [f"  {e.line}" for e in unread]
    lost = [image for image in images if not image.exists()]
    if is_many(len(lost), len(images)):
        lines += [f"The labels name {len(lost):,} images that are missing, such as {lost[0].name}."]
        return DataError("\n".join([*lines, "If these are the images, give them those names."]))
    named = path_for(labels, images[:1] + strays[:1]) if labels else layout.root
    stems = {fold(image.stem) for image in images}
    lines += _mask_commands(layout, besides=set(labels))
    if twins := [image for image in strays if fold(image.stem) in stems]:
        lines += ["If the labels belong to the other images of the same names:"]
        lines += [f"  {command(images=path_for(twins, images), labels=named)}"]
    lines += [f"Add their labels, or move them away. To leave them out, name the labels {_TOO}:"]
    return DataError("\n".join([*lines, f"  {command(labels=named)}"]))


def account_for_class_folders(reading: Reading, *, stated: bool) -> None:
    """Any layout that is not understood has folders of images, and would pass for this one."""
    layout, samples, classes = reading.layout, reading.dataset.samples, reading.dataset.classes
    used = reading.used | {sample.image for sample in samples}
    images = layout.label_images if layout.labels_are_named else layout.images
    strays = [image for image in images if image not in used]
    for image in strays:
        reading.problems.add(_NO_CLASS, image)
    if stated:
        return
    lines = []
    for each in find_unread(layout, used):
        if (each.stems or each.are_images) and len(each.files) <= len(samples) / 5:
            reading.problems.say(WARNING, f"Not read: {each.line.rstrip('.')}")
        else:
            lines.append(f"  {each.line}")
    folders = {name for sample in samples for name in layout.folders(sample.image)}
    roles = {name for name in folders if "".join(without_split(name)) in _ROLES}
    roles = {name for name in roles if name in classes or not holds_images(name)}
    if len(classes) > 2 and not any(map(holds_images, classes)):  # `masks`, `hats` and `gloves`
        roles -= set(classes)
    by_number = layout.task not in (None, CLASSIFICATION)  # or else `cat_1` would fit `dog_1`
    masks = _mask_commands(layout, by_number=by_number) if len(classes) <= _MOST_LINES else []
    if roles or masks or any(map(says_unlabelled, classes)):
        lines += _describe_images((sample.image for sample in samples), layout)
    if is_many(len(strays), len(strays) + len(samples)):
        lines += _describe_images(strays, layout, "images outside any class's folder")
    if lines:
        lines = [f"{layout.root} could be a folder per class, but it holds more than that:", *lines]
        lines += [*masks, f"If the folders are the classes {_TOO}:"]
        raise DataError("\n".join([*lines, f"  {class_folders_command(layout)}"]))


def no_labels_error(layout: Layout) -> DataError:
    images, location = layout.images, layout.location
    found = f"{len(images):,} images but no labels" if images else "no images or labels"
    unread = [f"  {each.line}" for each in find_unread(layout, ())]
    lines = [f"{layout.given_file or layout.root} holds {found} in a format that can be read."]
    lines += unread or _describe_images(images, layout)
    if location.labels and layout.label_images:
        lines.append(f"No file in {location.labels} shares its name or its number with an image.")
    lines.append(f"The formats are {_FORMATS}.")
    if not layout.labels_are_named:
        both = f"{option('images')} and {option('labels')}"
        lines += _mask_commands(layout) or [f"To say which files are which, give {both}."]
        places = {image.parent for image in images}
        if len(places) > 1 and (top := Path(os.path.commonpath(places))) not in location.tops:
            command = location.command(labels=top, task=CLASSIFICATION)
            lines.append(f"If the folders in {layout.short(top)} are classes:\n  {command}")
    return DataError("\n".join(lines))


def _mask_commands(
    layout: Layout, besides: Collection[Path] = (), by_number: bool = True
) -> list[str]:
    """Commands for the sets of images that, by their names and file sizes, may be masks."""

    def kind(image: Path) -> tuple[object, ...]:
        ending = re.search(r"(?<=[-_. ])\d*[a-z]{2}[^-_. ]*$", fold(image.stem))
        return (*map(without_split, layout.folders(image)), image.suffix, ending and ending[0])

    sets = sorted(grouped(layout.images, kind).values(), key=len, reverse=True)[:_MOST_LINES]
    sets = [files for files in sets if len(files) >= len(sets[0]) / 10]
    sets.sort(key=lambda files: (holds_images(layout.role_folder(files[0])), file_size(files)))
    lines = []
    for masks in (files for files in sets[:-1] if files[0] not in besides):
        photos, some = sets[-1], list(spread(masks, 30))
        pairs = pair_masks(some, photos, layout)
        pairs = [pair for pair in pairs if pair.images and (by_number or not pair.by_part)]
        is_named = is_named_as_mask(masks[0], layout) and not is_named_as_mask(photos[0], layout)
        is_named = is_named and len(sets) == 2 and not any(pair.extra for pair in pairs)
        if len(pairs) > len(some) / 2 and (is_named or may_be_masks_of(masks, photos)):
            others = [file for files in sets if files is not masks for file in files]
            is_clear = len(sets) == 2 or holds_images(layout.role_folder(photos[0]))
            images = None if is_clear else path_for(photos, [files[0] for files in sets[:-1]])
            command = layout.location.command(images=images, labels=path_for(masks, others))
            lines += [f"If files such as {layout.short(masks[0])} are masks:", f"  {command}"]
    return lines


def _describe_images(images: Iterable[Path], layout: Layout, what: str = "images") -> list[str]:
    """A line for each folder, the largest first."""
    folders = sorted(grouped(images, lambda image: image.parent).values(), key=len, reverse=True)
    lines = [
        f"  {layout.short(files[0].parent)}: {len(files):,} {what}, such as {files[0].name}"
        for files in folders[:_MOST_LINES]
    ]
    return lines + ["  ..."] * (len(folders) > _MOST_LINES)


def find_unread(layout: Layout, used: Collection[Path]) -> list[Unread]:
    files = [
        f for f in layout.label_files() if f not in used and not _NO_LABELS.search(fold(f.name))
    ]
    stems = {
        file: _image_stem(file, layout) for file in files if "ImageSets" not in file.parts[-3:]
    }
    found: dict[str, list[Path]] = {}
    for alike in grouped(stems, lambda f: (f.parent, f.suffix, bool(stems[f]))).values():
        # Files that are named after images are alike. Of the others, the first 50 are looked at.
        for own in [alike] if stems[alike[0]] else ([file] for file in alike[:50]):
            if what := _describe_format(own, layout, stems[own[0]]):
                found.setdefault(what, []).extend(own)
    unread = []
    for what, own in found.items():
        more = f" and {len(own) - 1:,} more" if len(own) > 1 else ""
        line = f"{layout.short(own[0])}{more}: {what}"
        unread.append(Unread(own, line, {stems[f] for f in own} - {""}, what == _OTHER_IMAGES))
    return sorted(unread, key=lambda each: -len(each.files))[:_MOST_LINES]


def _image_stem(file: Path, layout: Layout) -> str:
    """The image that a file is named after, as `a.json`, `a.jpg.json` and `gt_a.mat` are."""
    stem = fold(file.stem)
    stems = (stem, *(stem.rpartition(mark)[0] for mark in "._"), stem.partition("_")[2])
    return next((each for each in stems if each in layout.image_stems), "")


def _describe_format(files: list[Path], layout: Layout, image_stem: str) -> str | None:
    file = files[0]
    suffix = Path(fold(file.name).removesuffix(".gz")).suffix
    is_named = any(map(holds_labels, [file.stem, *layout.folders(file)]))
    for suffixes, what in _BY_SUFFIX.items():
        if suffix in suffixes.split():
            return None if what == _OTHER_IMAGES and image_stem else what
    for suffixes, what in _BY_SUFFIX_AND_NAME.items():
        if suffix in suffixes.split():
            images = layout.index.named_as(file)  # Ultralytics caches each image beside it as .npy
            is_cache = suffix == ".npy" and any(image.parent == file.parent for image in images)
            return what if is_named or not layout.images or (image_stem and not is_cache) else None
    if suffix not in _TEXTS and not image_stem:
        return None
    text = next(filter(str.strip, (read_start(each, 8192) for each in files[:20])), "")
    for pattern, what in _BY_CONTENT.items():
        if re.search(pattern, text):
            return what
    # A table that gives each image the name of its folder says nothing new.
    cells = set(re.split(r'[\s,;"<>/\\]+', fold(text.replace("\0", ""))))
    images = [i for cell in cells if cell for i in layout.index.find(cell, file, None)]
    names_images = len(images) > 1 and not any(fold(i.parent.name) in cells for i in images)
    has_boxes = is_named and re.search(r"(-?[\d.]+[,;\s]+){3}-?[\d.]+", text)
    if text and (image_stem or names_images or has_boxes):
        return "about the images, in an unknown format. Write COCO JSON or a CSV of boxes."
    return None
