"""Each image exists, decodes, and has the channels and depth of the others."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ...errors import DataError
from ...images import rle
from ...images.probing import ImageFacts, probe_image
from ..description import MAX_DECODED_IMAGES, MAX_IMAGE_PIXELS, Dataset, Sample, spread
from ..parallel import in_threads
from ..problems import ERROR, NOTE, WARNING, Kind, Problems

# More images than MAX_DECODED_IMAGES are decoded too, if they are small.
_MOST_SMALL_IMAGES, _MOST_BYTES = 50_000, 2 * 10**9

_MISSING = Kind(
    ERROR,
    "Labels whose image is missing",
    "Put the images inside the dataset's folder, or remove their labels.",
)
_UNREADABLE = Kind(ERROR, "Images that cannot be read")
_NODATA = Kind(
    NOTE,
    "Images with no-data pixels (transparent, NaN or a fill value), which are ignored",
)
_ALL_NODATA = Kind(WARNING, "Images that are no-data everywhere", "Remove them.")
_CUT_OUT = Kind(
    WARNING,
    "TIFFs whose last channel looks like transparency, but is learned, as it is not declared so",
    "If it marks no-data, declare it: `gdal_edit -colorinterp_4 alpha FILE`.",
)
_PAGES = Kind(
    NOTE,
    "Multi-page TIFFs, whose pages are read as the channels of one image",
    "If the pages are slices or frames, save each as an image.",
)
_MORE_PAGES = Kind(
    WARNING, "Images with further pages or frames that are not read", "Save each as an image."
)


def _can_decode_all(samples: Sequence[Sample]) -> bool:
    """Decoding finds damage, and copies that are not identical files, but takes time."""
    if not MAX_DECODED_IMAGES < len(samples) <= _MOST_SMALL_IMAGES:
        return len(samples) <= MAX_DECODED_IMAGES
    sizes = [s.image.stat().st_size for s in spread(samples, 200) if s.image.exists()]
    return sum(sizes) * len(samples) <= _MOST_BYTES * len(sizes)


def read_images(dataset: Dataset, problems: Problems, *, identify: bool) -> None:
    """Set each sample's facts, with its hashes if `identify`, and drop those without an image."""
    thorough = _can_decode_all(dataset.samples)
    if identify and not thorough:
        summary = "In a dataset this large, twins are found only by name or as identical files"
        problems.say(NOTE, summary)

    def probe(sample: Sample) -> ImageFacts | str:
        try:
            return probe_image(sample.image, MAX_IMAGE_PIXELS, thorough=thorough, hashed=identify)
        except DataError as error:
            return str(error)

    probed = in_threads(probe, dataset.samples, "Reading images")
    for sample, facts in zip(dataset.samples, probed, strict=True):
        if isinstance(facts, ImageFacts):
            sample.facts = facts
            if facts.nodata:
                share = rle.area(facts.nodata) / (facts.width * facts.height)
                problems.add(_NODATA if share < 1 else _ALL_NODATA, sample, f"{share:.1%}")
            if facts.cut_out:
                problems.add(_CUT_OUT, sample)
            if facts.pages > 1:
                problems.add(_PAGES, sample, f"{facts.pages} pages")
            if facts.unread_pages > 0:
                problems.add(_MORE_PAGES, sample, f"{facts.unread_pages} more")
        elif sample.image.exists():
            problems.add(_UNREADABLE, sample, facts)
        else:
            problems.add(_MISSING, sample, f"no image {sample.image.name}", file=True)
    dataset.samples = [sample for sample in dataset.samples if sample.facts]


def settle_pixels(dataset: Dataset, problems: Problems) -> None:
    """Set the dataset's channels and pixel type, which all its images must share."""
    if found := {sample: sample.facts for sample in dataset.samples if sample.facts}:
        dataset.pixel_type = str(_require_alike(found, lambda f: f.pixel_type, "pixels", problems))
        dataset.channels = _common_channels(found, problems)


def _common_channels(found: dict[Sample, ImageFacts], problems: Problems) -> int:
    """A last channel counts unless it is alpha in every image. Grey images may join colour."""
    with_data = {facts.channels for facts in found.values() if not facts.ends_in_alpha}

    def channels(facts: ImageFacts) -> int:
        return facts.channels - (facts.ends_in_alpha and facts.channels not in with_data)

    counts = {channels(facts) for facts in found.values()}
    if counts != {1, 3}:
        _require_alike(found, channels, "channel(s)", problems)
    return max(counts)


def _require_alike(
    found: dict[Sample, ImageFacts],
    trait: Callable[[ImageFacts], Hashable],
    unit: str,
    problems: Problems,
) -> Hashable:
    usual = Counter(map(trait, found.values())).most_common(1)[0][0]
    kind = Kind(
        ERROR,
        f"Images that do not have {usual} {unit}, as most do",
        "One model takes one kind of image. Convert or remove them.",
    )
    for sample, facts in found.items():
        if trait(facts) != usual:
            problems.add(kind, sample, f"{trait(facts)} {unit}")
    return usual
