"""Each mask fits its image, and each of its values is a class or is ignored."""

from ...errors import DataError
from ...images import rle
from ...images.orientation import UPRIGHT, swaps_axes
from ...images.reading import naming_faults, open_header
from ..description import (
    MAX_DECODED_IMAGES,
    MAX_IMAGE_PIXELS,
    TRAIN,
    VAL,
    ClassEntry,
    Dataset,
    Sample,
    spread,
)
from ..folder import Folder
from ..label_maps import IGNORE
from ..mask_content import MaskContent, TwoTone, count_shades, find_two_tones, read_mask_content
from ..names import fold, is_total
from ..parallel import in_threads
from ..problems import ERROR, NOTE, WARNING, Kind, Problems, listing
from .mask_classes import Key, Reading, is_binary, name_values, readings_of
from .placement import ASSUMED_UPRIGHT, TURNED

_SAMPLED_MASKS = 12
_MODES = {"P": "indexed colour", "I;16": "16-bit"}
_MOST_SHADES = 3  # more values that fill no area than values that do
_MOST_UNNAMED_VALUES = 48  # in one mask; ADE20K's busiest images have about 30 classes

_UNREADABLE = Kind(ERROR, "Masks that cannot be read")
_OTHER_SIZE = Kind(
    ERROR,
    "Masks whose size is not their image's",
    "Export them again, or resize them with nearest-neighbour sampling.",
)
_SMOOTHED = Kind(
    ERROR,
    "Masks with shades between their classes, as JPEG and smooth resizing leave",
    "Export them again as PNG, and resize only with nearest-neighbour sampling. If every value "
    "is a class, list them in classes.txt.",
)
_NO_CLASS = Kind(
    ERROR,
    "Masks with a value that is no class",
    "In a plain class list the first line is the value 0: begin it with `background`, or with "
    "`__ignore__`, if it lacks one. A line can also give its value or colour: `7 road`, "
    "`road,128,64,128`.",
)
_BAD_STUFF_MAP = Kind(
    ERROR,
    "Stuff maps that HTC cannot learn from",
    "Each must be an 8-bit grey PNG of its image's size, with category ids minus 1, or 255. "
    "Delete them, and `swin-dense stuff-maps` draws them again.",
)
_INCOMPLETE = Kind(
    WARNING,
    "Training images without a stuff map, so that HTC runs without its semantic branch",
    "`swin-dense stuff-maps` draws the missing ones.",
)


def read_masks(dataset: Dataset, every_sample: list[Sample], folder: Folder) -> None:
    """Name each mask's values. Where no list settles the classes, all splits' masks count."""
    problems, entries = folder.problems, dataset.class_list
    contents = _read(dataset.samples)
    if tone := _two_tones(contents, entries):
        contents = _read(dataset.samples, tone)
        problems.say(
            NOTE,
            "The masks have two classes with shades between them, as JPEG and smoothing leave. "
            f"They are cut at the middle: above {tone.cut:g} is read as 255, and the rest as 0",
        )
    for sample, content in contents.items():
        if isinstance(content, str):
            problems.add(_UNREADABLE, sample, content, file=True)
    whole = {s: content for s, content in contents.items() if isinstance(content, MaskContent)}
    values = {value for content in whole.values() for value in content.indices or [1]}
    if not entries or is_binary(values):
        others = _read([sample for sample in every_sample if sample not in contents], tone)
        whole.update({s: each for s, each in others.items() if isinstance(each, MaskContent)})

    readings = dict(zip(whole, readings_of([*whole.values()], entries), strict=True))
    numbered = not entries and _may_number_objects([*readings.values()])
    if numbered:
        problems.say(
            NOTE,
            "Each mask counts up from 1, so the values may be the ids of objects and not classes",
            f"If so, train a detector on them: {folder.command(task='detection')}",
        )
    smoothed = set() if numbered else _smoothed(readings, len(entries))
    keys = {key for s, each in readings.items() if s not in smoothed for key in each.keys.values()}
    if entries and is_total(entries[-1].name or "") and not _is_used(entries[-1], keys):
        entries = entries[:-1]
    void = _declared_void([*whole.values()], keys, entries, problems)
    dataset.classes, names = name_values(keys - void, entries, problems)
    names |= dict.fromkeys(void)

    for sample in dataset.samples:
        if sample.mask is None or sample not in readings:
            continue
        reading = readings[sample]
        if sample in smoothed:
            problems.add(_SMOOTHED, sample, f"{len(reading.keys)} values", file=True)
        elif unknown := [key for key in reading.keys.values() if key not in names]:
            problems.add(_NO_CLASS, sample, listing(unknown), file=True)
        sample.mask.by_colour, sample.mask.pixels = reading.by_colour, reading.pixels
        sample.mask.names = {value: names.get(key) for value, key in reading.keys.items()}
        sample.mask.orientation = _orientation(sample, whole[sample], problems)
        sample.mask.cut = tone.cut if tone else None
    for name, samples in dataset.splits().items():
        # Benchmarks ship a test split whose masks are all "ignore".
        if name not in (TRAIN, VAL) and not any(sample.class_names() for sample in samples):
            for sample in samples:
                sample.labelled = False


def _read(samples: list[Sample], tone: TwoTone | None = None) -> dict[Sample, MaskContent | str]:
    def read(sample: Sample) -> MaskContent | str:
        assert sample.mask is not None
        nodata = rle.decode(sample.facts.nodata) if sample.facts and sample.facts.nodata else None
        return read_mask_content(sample.mask.path, tone, nodata)

    masked = [sample for sample in samples if sample.mask]
    return dict(zip(masked, in_threads(read, masked, "Reading masks"), strict=True))


def _two_tones(
    contents: dict[Sample, MaskContent | str], entries: list[ClassEntry]
) -> TwoTone | None:
    shaded = [
        sample.source
        for sample, each in contents.items()
        if isinstance(each, str) or len(each.indices or each.colours or ()) > 2
    ]
    few = sum(bool(entry.name) and not is_total(entry.name or "") for entry in entries) <= 2
    return find_two_tones(spread(shaded, _SAMPLED_MASKS)) if shaded and few else None


def _may_number_objects(readings: list[Reading]) -> bool:
    """Whether each mask holds 0, 1... N, with an N that varies."""
    found = [set(reading.keys.values()) - {0, IGNORE} for reading in readings]
    counting = [len(keys) for keys in found if keys and keys == set(range(1, len(keys) + 1))]
    return len(set(counting)) > 1 and len(counting) >= 0.9 * sum(map(bool, found))


def _smoothed(readings: dict[Sample, Reading], listed: int) -> set[Sample]:
    busy = [sample for sample, reading in readings.items() if len(reading.keys) > 5]
    if not listed and count_shades([s.source for s in spread(busy, _SAMPLED_MASKS)]) > _MOST_SHADES:
        return set(busy)
    return {
        sample
        for sample, reading in readings.items()
        if len(reading.keys) > max(_MOST_UNNAMED_VALUES, listed + 1)
        or (sample.source.suffix.lower() in (".jpg", ".jpeg") and len(reading.keys) > listed + 2)
    }


def _is_used(entry: ClassEntry, keys: set[Key]) -> bool:
    return entry.value in keys or (entry.colour is not None and f"#{entry.colour:06x}" in keys)


def _declared_void(
    contents: list[MaskContent], keys: set[Key], entries: list[ClassEntry], problems: Problems
) -> set[Key]:
    """The value of the masks' own no-data tag. Tools copy the tag from the image unasked."""
    tags = {content.nodata for content in contents}
    tagged: set[Key] = {key for key in keys if key in tags}
    if not tagged:
        return tagged
    if len(keys - tagged) < 2 or any(_is_used(entry, tagged) and entry.name for entry in entries):
        reason = "the class list names it" if entries else "only one class would be left"
        problems.say(NOTE, f"The masks' no-data value {listing(tagged)} is kept, as {reason}")
        return set()
    problems.say(NOTE, f"The masks' no-data value {listing(tagged)} is ignored")
    return tagged


def _orientation(sample: Sample, content: MaskContent, problems: Problems) -> int:
    """The turn that makes the mask fit the upright image: its own, or else the image's."""
    assert sample.facts is not None
    of_image = sample.facts.orientation
    width, height = content.size[::-1] if swaps_axes(content.orientation) else content.size
    if (width, height) == sample.size:
        told_apart = swaps_axes(of_image) and width != height
        if of_image not in (UPRIGHT, content.orientation) and not told_apart:
            problems.add(ASSUMED_UPRIGHT, sample)
        return content.orientation
    if swaps_axes(of_image) and content.size[::-1] == sample.size:
        problems.add(TURNED, sample)
        return of_image
    detail = f"{width}x{height}, but its image is {sample.size[0]}x{sample.size[1]}"
    problems.add(_OTHER_SIZE, sample, detail, file=True)
    return content.orientation


def attach_stuff_maps(dataset: Dataset, folder: Folder, classes: int) -> None:
    maps = {(folder.split_of(file), fold(file.stem)): file for file in folder.stuff_maps}
    for sample in dataset.samples if maps else []:
        stem = fold(sample.image.stem)
        sample.stuff_map = maps.get((folder.split_of(sample.image), stem)) or maps.get((None, stem))
        if sample.stuff_map is None and sample.split == TRAIN:
            folder.problems.add(_INCOMPLETE, sample)
    mapped = [sample for sample in dataset.samples if sample.stuff_map]
    decoded = set(spread(mapped, MAX_DECODED_IMAGES))
    faults = in_threads(
        lambda sample: _stuff_fault(sample, classes, sample in decoded),
        mapped,
        "Reading stuff maps",
    )
    for sample, fault in zip(mapped, faults, strict=True):
        if fault:
            folder.problems.add(_BAD_STUFF_MAP, sample, fault)


def _stuff_fault(sample: Sample, classes: int, thorough: bool) -> str | None:
    path = sample.stuff_map
    assert path is not None
    try:
        with naming_faults(path), open_header(path, MAX_IMAGE_PIXELS) as image:
            if image.mode != "L":
                return f"{path} is not 8-bit grey, but {_MODES.get(image.mode, image.mode)}"
            if image.size != sample.size:
                return (
                    f"{path} is {image.width}x{image.height}, not {'x'.join(map(str, sample.size))}"
                )
            counts = image.histogram() if thorough else []
    except DataError as error:
        return str(error)
    unknown = [value for value in range(classes, len(counts) - 1) if counts[value]]
    return (
        f"{path} holds {listing(unknown)}, past the last class {classes - 1}" if unknown else None
    )
