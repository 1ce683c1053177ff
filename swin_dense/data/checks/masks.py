"""Each mask fits its image, and each of its values is a class or is ignored."""

from pathlib import Path

from ...errors import DataError
from ...images import rle
from ...images.orientation import UPRIGHT, swaps_axes
from ...images.reading import decode, naming_faults, open_header
from ..description import (
    MAX_CLASSES,
    MAX_IMAGE_PIXELS,
    SEGMENTATION,
    TRAIN,
    VAL,
    ClassEntry,
    Dataset,
    Sample,
    spread,
)
from ..label_maps import IGNORE
from ..mask_content import (
    MaskContent,
    TwoTone,
    count_shades,
    find_two_tones,
    is_jpeg,
    mask_values,
    may_be_ids,
    read_mask_content,
    region_areas,
)
from ..names import is_total
from ..parallel import in_threads
from ..problems import ERROR, NOTE, WARNING, Kind, Problems, listing
from .mask_classes import Key, Reading, is_binary, name_values, readings_of
from .placement import ASSUMED_UPRIGHT, TURNED

_SAMPLED_MASKS = 12
_MODES = {"P": "indexed colour", "I;16": "16-bit"}
_MOST_SHADES = 3  # more values that fill no area than values that do
_MOST_UNNAMED_VALUES = 48  # in one mask; ADE20K's busiest images have about 30 classes
_SPECK_SHARE, _LARGEST_SPECK = 0.02, 4  # of a mask's pixels; pixels that touch

_IF_CLASSES = "If they are classes, name each in classes.txt, with a line such as `1 road`."
_SPECKS = Kind(
    ERROR,
    "Values in the masks that are only stray pixels",
    f"Clean the masks, or list each such value in classes.txt as `7 __ignore__`. {_IF_CLASSES}",
)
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
_TWO_FOREGROUNDS = Kind(
    ERROR,
    "Masks of 0 and 255 among masks of 0 and 1",
    "Say what they mean in classes.txt, with the lines `0 background`, `1 object` and either "
    "`255 object` or `255 __ignore__`.",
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


def read_masks(dataset: Dataset, every_sample: list[Sample], problems: Problems) -> None:
    """Name each mask's values. Where no list settles the classes, all splits' masks count."""
    entries = dataset.class_list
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
    numbered = _refuse_object_ids(readings, dataset, problems)
    smoothed = set() if numbered else _smoothed(readings, len(entries))
    if not entries:
        _require_one_foreground_value(readings, problems)
    specks = set() if entries or smoothed or numbered else _refuse_specks(readings, problems)
    keys = {key for s, each in readings.items() if s not in smoothed for key in each.keys.values()}
    ends_in_total = entries and is_total(entries[-1].name or "")
    if ends_in_total and not _is_used(entries[-1], keys):
        entries = entries[:-1]
    void = _declared_void([*whole.values()], keys, entries, problems)
    dataset.classes, names = name_values(keys - void - specks, entries, problems)
    names |= dict.fromkeys(void | specks)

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


def _refuse_object_ids(
    readings: dict[Sample, Reading], dataset: Dataset, problems: Problems
) -> bool:
    """Whether the values, more than any list names, may number objects. The count then varies."""
    found = [set(reading.keys.values()) - {0, "#000000"} for reading in readings.values()]
    found = [keys if IGNORE - 1 in keys else keys - {IGNORE} for keys in found]
    shown = [keys for keys in found if keys]
    count = len(set().union(*shown))
    varies = any(keys != shown[0] for keys in shown) and any(len(keys) > 1 for keys in shown)
    if count <= len(dataset.class_list) or not (varies and may_be_ids(shown)):
        return False
    if _are_shaded([sample.source for sample in readings]):
        return False
    summary = "The values in the masks may be the ids of objects, and not classes"
    remedy = f"If so, train a detector on them: {dataset.location.command(task='detection')}"
    if count >= MAX_CLASSES[SEGMENTATION]:
        raise DataError(f"{summary}: {dataset.root} has {count:,} of them.\n{remedy}")
    problems.say(ERROR, summary, f"{remedy}\n{_IF_CLASSES}")
    return True


def _refuse_specks(readings: dict[Sample, Reading], problems: Problems) -> set[Key]:
    """The values that form nothing but specks, even in the mask that has the most of them."""
    most: dict[Key, tuple[int, int, Sample]] = {}
    for sample, reading in readings.items():
        for value, key in reading.keys.items():
            if reading.pixels[value] > most.get(key, (0,))[0]:
                most[key] = reading.pixels[value], value, sample
    specks = set()
    for key, (count, value, sample) in most.items() if len(most) > 2 else ():
        reading = readings[sample]
        if count < _SPECK_SHARE * sum(reading.pixels.values()) and sample.mask:
            values = mask_values(decode(sample.mask.path, MAX_IMAGE_PIXELS), reading.by_colour)
            if region_areas(values == value).max(initial=0) <= _LARGEST_SPECK:
                problems.add(_SPECKS, sample.mask.path, f"{key} in {count:,} pixel(s)")
                specks.add(key)
    return specks


def _require_one_foreground_value(readings: dict[Sample, Reading], problems: Problems) -> None:
    """Two tools have saved the masks, and 255 would pass for void."""
    kinds = {sample: frozenset(each.keys.values()) - {0} for sample, each in readings.items()}
    if set(filter(None, kinds.values())) == {frozenset([1]), frozenset([IGNORE])}:
        for sample in (sample for sample, keys in kinds.items() if IGNORE in keys):
            problems.add(_TWO_FOREGROUNDS, sample, file=True)


def _are_shaded(masks: list[Path]) -> bool:
    some = spread(masks, _SAMPLED_MASKS)
    return any(map(is_jpeg, some)) or count_shades(some) > _MOST_SHADES


def _smoothed(readings: dict[Sample, Reading], listed: int) -> set[Sample]:
    busy = [sample for sample, reading in readings.items() if len(reading.keys) > 5]
    if not listed and _are_shaded([sample.source for sample in busy]):
        return set(busy)
    return {
        sample
        for sample, reading in readings.items()
        if len(reading.keys) > max(_MOST_UNNAMED_VALUES, listed + 1)
        or (is_jpeg(sample.source) and len(reading.keys) > listed + 2)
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


def check_stuff_maps(dataset: Dataset, classes: int, problems: Problems) -> None:
    mapped = [sample for sample in dataset.samples if sample.stuff_map]
    for sample in dataset.samples if mapped else ():
        if sample.stuff_map is None and sample.split == TRAIN:
            problems.add(_INCOMPLETE, sample)
    faults = in_threads(lambda each: _stuff_fault(each, classes), mapped, "Reading stuff maps")
    for sample, fault in zip(mapped, faults, strict=True):
        if fault:
            problems.add(_BAD_STUFF_MAP, sample, fault)


def _stuff_fault(sample: Sample, classes: int) -> str | None:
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
            counts = image.histogram()
    except DataError as error:
        return str(error)
    unknown = [value for value in range(classes, len(counts) - 1) if counts[value]]
    return (
        f"{path} holds {listing(unknown)}, past the last class {classes - 1}" if unknown else None
    )
