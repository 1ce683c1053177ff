"""Each image exists, decodes, and has the channels and depth of the others."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from ...errors import DataError
from ...images import rle
from ...images.probing import ImageFacts, probe_image
from ..description import MAX_DECODED_IMAGES, MAX_IMAGE_PIXELS, Dataset, Sample
from ..parallel import in_threads
from ..problems import ERROR, NOTE, WARNING, Kind, Problems
from ..text import read_bytes

_MISSING = Kind(
    ERROR,
    "Labels whose image is missing",
    "Put the images inside the dataset's folder, or remove their labels.",
)
_UNREADABLE = Kind(ERROR, "Images that cannot be read")
_TRANSPARENT = Kind(
    WARNING,
    "Images with transparent pixels, which are read with the colour stored under them",
    "If the fourth channel holds data, save the images as TIFF.",
)
_NODATA = Kind(
    NOTE,
    "Images with no-data pixels (NaN, or by the file's tag), which are neither learned nor scored",
)
_ALL_NODATA = Kind(WARNING, "Images that are no-data everywhere", "Check the tag, or remove them.")
_UNTAGGED = Kind(
    WARNING,
    "Images with a value that often stands for no-data, which is learned, as no tag says so",
    "If it does, tag them: `gdal_edit -a_nodata VALUE FILE`.",
)
_CUT_OUT = Kind(
    WARNING,
    "TIFFs whose last channel looks like transparency, and is learned as a channel",
    "If it marks no-data, save the images without it, and with a no-data value.",
)
_PAGES = Kind(
    NOTE,
    "Multi-page TIFFs, whose pages are read as the channels of one image",
    "If the pages are slices or frames, save each as an image.",
)
_MORE_PAGES = Kind(
    WARNING, "Images with further pages or frames that are not read", "Save each as an image."
)
_IN_TWO_SPLITS = Kind(
    WARNING,
    "Images that are in two splits, which flatters the scores",
    "Keep each in one split only.",
)


def read_images(dataset: Dataset, problems: Problems) -> None:
    """Set each sample's facts and the dataset's channels, and drop samples without an image."""
    thorough = len(dataset.samples) <= MAX_DECODED_IMAGES

    def probe(sample: Sample) -> ImageFacts | str:
        try:
            return probe_image(sample.image, MAX_IMAGE_PIXELS, thorough=thorough)
        except DataError as error:
            return str(error)

    found: dict[Sample, ImageFacts] = {}
    probed = in_threads(probe, dataset.samples, "Reading images")
    for sample, facts in zip(dataset.samples, probed, strict=True):
        if isinstance(facts, ImageFacts):
            sample.facts = found[sample] = facts
            if facts.transparent:
                problems.add(_TRANSPARENT, sample)
            if facts.nodata:
                share = rle.area(facts.nodata) / (facts.width * facts.height)
                problems.add(_NODATA if share < 1 else _ALL_NODATA, sample, f"{share:.1%}")
            if facts.untagged_marker:
                problems.add(_UNTAGGED, sample, str(facts.untagged_marker))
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
    dataset.samples = list(found)
    if found:
        dataset.pixel_type = str(_require_alike(found, lambda f: f.pixel_type, "pixels", problems))
        dataset.channels = _common_channels(found, problems)


def _common_channels(found: dict[Sample, ImageFacts], problems: Problems) -> int:
    """A last channel that is opaque in every image is no data. Grey images may join colour ones."""
    with_data = {facts.channels for facts in found.values() if not facts.opaque_last_channel}

    def channels(facts: ImageFacts) -> int:
        return facts.channels - (facts.opaque_last_channel and facts.channels not in with_data)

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


def find_duplicates(dataset: Dataset, problems: Problems) -> None:
    alike = defaultdict(list)
    for sample in dataset.samples:
        alike[sample.size, sample.image.stat().st_size].append(sample)
    suspects = [s for group in alike.values() if len({s.split for s in group}) > 1 for s in group]
    first: dict[bytes, Sample] = {}
    digests = in_threads(_digest, suspects, "Comparing images")
    for sample, digest in zip(suspects, digests, strict=True):
        other = first.setdefault(digest, sample)
        if other.split != sample.split:
            detail = f"in {sample.split}, and as {other.image} in {other.split}"
            problems.add(_IN_TWO_SPLITS, sample, detail)


def _digest(sample: Sample) -> bytes:
    return hashlib.sha256(read_bytes(sample.image)).digest()
