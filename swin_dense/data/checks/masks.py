"""Each mask fits its image, and each of its values is a class or is ignored."""

from ...images.orientation import UPRIGHT, swaps_axes
from ..description import TRAIN, Dataset, Sample
from ..folder import Folder
from ..names import fold
from ..parallel import in_threads
from ..problems import ERROR, WARNING, Kind, Problems, listing
from .mask_classes import MaskContent, is_binary, name_values, read_mask_content, readings_of
from .placement import ASSUMED_UPRIGHT, TURNED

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
    "Export them again as PNG, and resize only with nearest-neighbour sampling.",
)
_NO_CLASS = Kind(
    ERROR,
    "Masks with a value that is no class",
    "In a plain class list the first line is the value 0: begin it with `background`, or with "
    "`__ignore__`, if it lacks one. A line can also give its value or colour: `7 road`, "
    "`road,128,64,128`.",
)
_INCOMPLETE = Kind(
    WARNING,
    "Training images without a stuff map, so that HTC runs without its semantic branch",
    "`swin-dense stuff-maps` draws the missing ones.",
)


def read_masks(dataset: Dataset, every_sample: list[Sample], problems: Problems) -> None:
    """Name each mask's values. Where no list settles the classes, all splits' masks count."""
    contents = _read(dataset.samples)
    for sample, content in contents.items():
        if isinstance(content, str):
            problems.add(_UNREADABLE, sample, content, file=True)
    whole = {s: content for s, content in contents.items() if isinstance(content, MaskContent)}
    values = {value for content in whole.values() for value in content.indices or [1]}
    if not dataset.class_list or is_binary(values):
        others = _read([sample for sample in every_sample if sample not in contents])
        whole.update({s: each for s, each in others.items() if isinstance(each, MaskContent)})

    readings = dict(zip(whole, readings_of([*whole.values()], dataset.class_list), strict=True))
    listed = len(dataset.class_list)
    smoothed = {
        sample
        for sample, reading in readings.items()
        if len(reading.keys) > max(_MOST_UNNAMED_VALUES, listed + 1)
        or (sample.source.suffix.lower() in (".jpg", ".jpeg") and len(reading.keys) > listed + 2)
    }
    keys = {key for s, each in readings.items() if s not in smoothed for key in each.keys.values()}
    dataset.classes, names = name_values(keys, dataset.class_list, problems)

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


def _read(samples: list[Sample]) -> dict[Sample, MaskContent | str]:
    paths = {sample: sample.mask.path for sample in samples if sample.mask}
    contents = in_threads(read_mask_content, list(paths.values()), "Reading masks")
    return dict(zip(paths, contents, strict=True))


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


def attach_stuff_maps(dataset: Dataset, folder: Folder) -> None:
    maps = {(folder.split_of(file), fold(file.stem)): file for file in folder.stuff_maps}
    for sample in dataset.samples if maps else []:
        stem = fold(sample.image.stem)
        sample.stuff_map = maps.get((folder.split_of(sample.image), stem)) or maps.get((None, stem))
        if sample.stuff_map is None and sample.split == TRAIN:
            folder.problems.add(_INCOMPLETE, sample)
