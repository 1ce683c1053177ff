"""Labels drawn on their images, as training will see them."""

from collections import Counter
from pathlib import Path

from PIL import Image

from ..errors import DataError
from ..images import read_image, rle
from ..images.drawing import draw_caption, draw_instances, draw_label_map
from ..outputs import OUTPUT_MARKER, OwnFiles, claim_output
from ..progress import tracked
from .description import DETECTION, PANOPTIC, SEGMENTATION, Dataset, Sample, spread
from .label_maps import label_map_record, read_label_map
from .segments import class_and_object_maps, paint_segments, segment_record

_MAX_SIDE = 2048


def require_own_folder(out: Path, root: Path) -> None:
    """Pictures must not replace, or hide, any of the dataset's files."""
    out, root = out.resolve(), root.resolve()
    in_use = out.is_dir() and any(out.iterdir()) and not (out / OUTPUT_MARKER).exists()
    if in_use and (out.is_relative_to(root) or root.is_relative_to(out)):
        raise DataError(f"{out} holds files of the dataset. Choose a new folder for the pictures.")


def draw_labels(dataset: Dataset, out: Path, limit: int) -> int:
    """Write `out/SPLIT/NAME.jpg` for up to `limit` images a split, and return how many."""
    claim_output(out)
    own = OwnFiles(out, "check")
    own.remove_all()
    index = {name: position for position, name in enumerate(dataset.classes)}
    drawn = 0
    for split, samples in dataset.splits().items():
        names: Counter[str] = Counter()
        chosen = spread(samples, limit)
        for sample in tracked(chosen, f"Drawing {split}", len(chosen)):
            try:
                picture = _picture(sample, dataset, index)
            except DataError:
                continue  # among the problems already
            stem = sample.image.stem
            names[stem.casefold()] += 1
            repeat = f"~{names[stem.casefold()]}" if names[stem.casefold()] > 1 else ""
            name = f"{split}/{stem}{repeat}.jpg"
            with own.writing(name) as partial:
                picture.save(partial, "JPEG", quality=90)
            drawn += 1
    return drawn


def _picture(sample: Sample, dataset: Dataset, index: dict[str, int]) -> Image.Image:
    image = read_image(sample.image)
    if dataset.task == SEGMENTATION:
        labels = read_label_map(label_map_record(sample, index))
        return draw_label_map(image, labels, dataset.classes, max_side=_MAX_SIDE)
    if dataset.task == PANOPTIC:
        segments = segment_record(sample, index)["segments"]
        labels, things = class_and_object_maps(
            paint_segments(segments, *sample.size[::-1]),
            [each["label"] for each in segments],
            len(dataset.classes) - len(dataset.stuff_classes),
        )
        return draw_label_map(image, labels, dataset.classes, objects=things, max_side=_MAX_SIDE)
    if dataset.task != DETECTION:
        return draw_caption(image, [sample.label or "no label"], max_side=_MAX_SIDE)
    objects = sample.instances
    boxes = [[x, y, x + w, y + h] for x, y, w, h in (each.box or [] for each in objects)]
    masks = [rle.to_rle(o.outline, *sample.size[::-1]) if o.outline else None for o in objects]
    crowds = (
        [f"{name} (crowd)" for name in dataset.classes] if any(o.crowd for o in objects) else []
    )
    classes = [index[each.name] + len(index) * each.crowd for each in objects]
    names = dataset.classes + crowds
    return draw_instances(image, boxes, classes, names, masks=masks, max_side=_MAX_SIDE)
