"""The rules by which the `finetune` recipe fits a model to a dataset and a device.

Each returns a value with its reason, or None where the config's own value suits the data.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from mmengine.config import Config

from ..config.families import family_of
from ..config.model import Anchors, anchor_generator
from ..config.pipelines import test_scale
from ..config.schedule import Length
from ..config.walk import value_at
from ..data import Statistics
from ..data.problems import listing
from ..tasks.recipes import Recipe
from .choices import Ruling

_SMALL_SHARE = 0.25  # "the small objects" are the smallest quarter
_LEAST_OBJECT = 12  # pixels across: three cells of the finest level
_AMPLE_OBJECT = 56  # pixels across: one of its cells for each of a mask head's 14
_MOST_ENLARGEMENT = 1.5
_LEAST_SIZE, _MOST_SIZE = 128, 800
_LEAST_CPU_SIZE = 256
_TILE = 512

_SCALES = np.array([1.5, 2, 2.5, 3, 4, 5, 6, 8])
_RATIOS = 2 ** (np.arange(-14, 15) / 2)
_WORTH_REFITTING = 1.15  # times the overlap that the config's own anchors reach
_WORTH_AN_ANCHOR = 0.03  # of mean IoU
_BOXES_FITTED = 1000
_PROPOSALS_PER_OBJECT = 6
_MOST_PROPOSALS = 2000  # the time of NMS grows with the square of their number

_TUNED_STEPS = 120  # the length at which the recipes' rates were chosen
# Adam moves each weight by about the rate, so a narrow layer's output moves that much less.
_WIDTH_EXPONENT, _MOST_NARROWING = 1.25, 5.3
_TRAINED_HEADS_RATE = 0.5
_MOST_BATCH = 16
_LEAST_STEPS_PER_EPOCH = 16


def _small_objects(statistics: Statistics) -> float | None:
    """The side of the small objects, as a share of their image's short side."""
    if not statistics.boxes:
        return None
    width, height, *image = np.array(statistics.boxes, float).T
    return float(np.quantile(np.sqrt(width * height) / np.minimum(*image), _SMALL_SHARE)) or None


def _short_side(statistics: Statistics) -> int:
    return round(float(np.median(np.min(statistics.image_sizes, axis=1))))


def image_size(
    statistics: Statistics, stated: int, *, finds_objects: bool, on_cpu: bool
) -> Ruling | None:
    """No larger than the images are, unless that leaves the small objects too small to find.

    On a CPU, where pixels cost minutes, also no larger than the objects need.
    """
    native, small = _short_side(statistics), _small_objects(statistics)
    size = max(min(native, stated), min(_LEAST_SIZE, stated))
    reason = f"the images' short side is {native}"
    if finds_objects and small and small * size < _LEAST_OBJECT:
        most = min(_MOST_ENLARGEMENT * native, max(stated, _MOST_SIZE))
        size = max(size, 32 * round(min(_LEAST_OBJECT / small, most) / 32))
        reason = f"the small objects are then {small * size:.0f} pixels across"
    elif finds_objects and small and on_cpu:
        enough = max(_LEAST_CPU_SIZE, 32 * math.ceil(_AMPLE_OBJECT / small / 32))
        if enough < size:
            size, reason = (
                enough,
                f"enough on a CPU: the small objects are {small * enough:.0f} pixels across",
            )
    return None if size == stated else Ruling(size, reason)


def tile(statistics: Statistics, stated: int, *, finds_objects: bool) -> Ruling | None:
    """Tiles, where the images would be shrunk until their small objects are lost."""
    native, small = _short_side(statistics), _small_objects(statistics)
    largest = max(stated, _MOST_SIZE) if finds_objects else stated
    least = _LEAST_OBJECT * 2 / 3 if finds_objects else _LEAST_OBJECT / 3
    if not small or native < 1.5 * max(stated, _MOST_SIZE) or small * largest >= least:
        return None
    return Ruling(
        _TILE, f"resizing would leave the small objects {small * largest:.0f} pixels across"
    )


def anchors(
    statistics: Statistics, cfg: Config, size: int | None, stated: Anchors, turned: bool = False
) -> Ruling | None:
    """The fewest anchors that overlap the boxes well, at `size`, or at their own size in tiles."""
    generator, scale = anchor_generator(cfg.model), test_scale(cfg)
    if not (statistics.boxes and generator and scale):
        return None
    rows = np.array(statistics.boxes, float)[:: 1 + len(statistics.boxes) // _BOXES_FITTED]
    boxes, images = rows[:, :2].clip(min=1), rows[:, 2:]
    if turned:  # quarter turns swap the sides of every other box
        boxes[::2] = boxes[::2, ::-1].copy()
    if size:
        long_side = size * max(scale) / min(scale)
        boxes *= np.minimum(size / images.min(1), long_side / images.max(1))[:, None]
    strides = np.array(generator["strides"], float).reshape(len(generator["strides"]), -1)[:, 0]
    before = _overlaps(boxes, strides, stated.scales, stated.ratios).max((1, 2)).mean()
    overlaps = _overlaps(boxes, strides, _SCALES.tolist(), _RATIOS.tolist())

    def fit(scales: list[int], ratios: list[int]) -> float:
        return float(overlaps[:, scales][:, :, ratios].max((1, 2)).mean())

    def grow(scale: int) -> tuple[list[int], list[int]]:
        """Three ratios, as the published heads have, and more for as long as they pay."""
        ratios: list[int] = []
        while len(ratios) < 7:
            others = (ratio for ratio in range(len(_RATIOS)) if ratio not in ratios)
            # Among ratios that add nothing, the best by itself is the nearest to the boxes.
            best = max(others, key=lambda r: (fit([scale], [*ratios, r]), fit([scale], [r])))
            if (
                len(ratios) >= 3
                and fit([scale], [*ratios, best]) < fit([scale], ratios) + _WORTH_AN_ANCHOR
            ):
                break
            ratios.append(best)
        return [scale], ratios

    scales, ratios = max(map(grow, range(len(_SCALES))), key=lambda chosen: fit(*chosen))
    second = max(([*scales, scale] for scale in range(len(_SCALES))), key=lambda s: fit(s, ratios))
    if fit(second, ratios) > fit(scales, ratios) + 3 * _WORTH_AN_ANCHOR:
        scales = second
    if (after := fit(scales, ratios)) < _WORTH_REFITTING * before:
        return None
    chosen = Anchors(
        tuple(_SCALES[sorted(scales)].tolist()),
        tuple(float(f"{ratio:.2g}") for ratio in _RATIOS[sorted(ratios)]),
    )
    return Ruling(
        chosen, f"they overlap the boxes by {after:.2f}, and the config's by {before:.2f}"
    )


def _overlaps(
    boxes: np.ndarray, strides: np.ndarray, scales: Sequence[float], ratios: Sequence[float]
) -> np.ndarray:
    """Each box's best IoU over the levels, as boxes x scales x ratios.

    The nearest anchor's centre lies a quarter of a stride from a box's, on average.
    """
    root = np.sqrt(ratios)
    shapes = np.stack([1 / root, root], -1) * np.reshape(scales, (-1, 1, 1))
    anchor = strides[:, None, None, None] * shapes  # levels x scales x ratios x (width, height)
    box, offset = boxes[:, None, None, None], strides[:, None, None, None] / 4
    shared = np.minimum(np.minimum(anchor, box), (anchor + box) / 2 - offset).clip(min=0).prod(-1)
    return (shared / (anchor.prod(-1) + box.prod(-1) - shared)).max(1)


def _most_objects(statistics: Statistics, tile: int | None) -> tuple[int, str]:
    """How many objects the model must find at once, as a number and as a reason."""
    most = statistics.most_objects
    if tile:  # limits then hold for each tile, and objects cluster
        area = float(np.median(np.prod(statistics.image_sizes, axis=1)))
        most = min(most, math.ceil(2 * most * tile**2 / area))
    return most, f"{'a tile' if tile else 'an image'} holds up to {most} objects"


def proposals(statistics: Statistics, stated: int, tile: int | None) -> Ruling | None:
    """Several for each object, or those of the clear objects crowd out those of the faint ones."""
    most, reason = _most_objects(statistics, tile)
    count = min(_MOST_PROPOSALS, 50 * math.ceil(_PROPOSALS_PER_OBJECT * most / 50))
    return Ruling(count, reason) if count > stated else None


def max_dets(statistics: Statistics, stated: int, tile: int | None) -> Ruling | None:
    """Room for the most crowded image, and half as many detections again."""
    most, reason = _most_objects(statistics, tile)
    return None if 1.25 * most <= stated else Ruling(50 * math.ceil(1.5 * most / 50), reason)


def flip(statistics: Statistics) -> Ruling | None:
    sided = [*(name for pair in statistics.mirror_pairs for name in pair), *statistics.sided]
    return Ruling(False, f"left and right matter to {listing(sided)}") if sided else None


def batch_size(
    cfg: Config, recipe: Recipe, images: int, size: int, device: torch.device, precision: str
) -> Ruling:
    """On a GPU, the largest power of two that fits in half the memory, for enough images."""
    least = min(cfg.train_dataloader.get("batch_size", 1), recipe.batch_size)
    if device.type != "cuda":
        return Ruling(least, origin="recipe")
    memory = torch.cuda.get_device_properties(device).total_memory
    fitting = memory / 2 / _bytes_per_image(cfg, size, precision)
    most = min(fitting, max(least, min(_MOST_BATCH, images / _LEAST_STEPS_PER_EPOCH)))
    reason = f"for {memory / 2**30:.0f} GiB and {images:,} images in each process"
    return Ruling(2 ** int(math.log2(max(1, most))), reason, "device")


def _bytes_per_image(cfg: Config, size: int, precision: str) -> float:
    """An estimate: Swin-T keeps 700 bytes a pixel in half precision, and heads up to 2,000."""
    sizes = dict(tiny=1, small=1.7, base=2.3, large=3.5)
    backbone = sizes.get(str(cfg.model.backbone.get("arch", "tiny")), 3.5)
    heads = 3 if family_of(cfg.model).matches_queries else 1
    pixels = 1.2 * size**2 * (1333 / 800)
    return (700 * backbone + 2000 * heads) * pixels * (2 if precision == "fp32" else 1)


def length(images: int, steps_per_epoch: int, *, by_epoch: bool) -> Ruling:
    """24 epochs of 100 images, more of fewer, and 12 from 400 images on."""
    steps = max(300, steps_per_epoch * max(12, round(240 / math.sqrt(images))))
    if by_epoch:
        steps = steps_per_epoch * math.ceil(steps / steps_per_epoch)
    return Ruling(Length(steps, steps_per_epoch, by_epoch), f"for {images:,} images")


def _narrowing(cfg: Config) -> float:
    """How many times narrower the heads are than the paper's, within the range that was tried."""
    key, usual = family_of(cfg.model).width or ("", 1)
    width = value_at(cfg.model, key)
    return min(max(usual / width, 0.5), _MOST_NARROWING) if isinstance(width, int) else 1


def rate(
    cfg: Config, recipe: Recipe, steps: int, batch_factor: float, *, trained: bool
) -> Ruling | None:
    """The heads' learning rate. `batch_factor` is how far the device has enlarged the batch."""
    if family_of(cfg.model).matches_queries:
        return None
    factors = {
        "for the heads' width": _narrowing(cfg) ** _WIDTH_EXPONENT,
        "for trained heads": _TRAINED_HEADS_RATE if trained else 1,
        "for the batch": math.sqrt(batch_factor),
    }
    lr = recipe.lr * min(1.0, _TUNED_STEPS / steps) ** 0.2 * math.prod(factors.values())
    reason = ", ".join(f"x{factor:.2g} {why}" for why, factor in factors.items() if factor != 1)
    return Ruling(float(f"{lr:.2g}"), reason, "recipe")


def backbone_share(cfg: Config, recipe: Recipe) -> Ruling | None:
    """A trained backbone's share of the heads' rate, which falls as narrow heads' rate rises."""
    if family_of(cfg.model).matches_queries:
        return None
    return Ruling(round(min(1, recipe.backbone_share / _narrowing(cfg)), 3), origin="recipe")


def muon(cfg: Config) -> Ruling | None:
    is_adamw = value_at(cfg, "optim_wrapper.optimizer.type") == "AdamW"
    if not (is_adamw and family_of(cfg.model).muon_layers):
        return None
    return Ruling(True, "they learn in fewer steps", "recipe")


def validations(images_seen: int, val_images: int) -> Ruling:
    """Two or three, so that there is a best, and more while they cost a few percent of the run."""
    passes = images_seen // max(1, val_images)
    return Ruling(min(10, max(2 if passes < 12 else 3, passes // 12)), origin="recipe")


def class_weights(counts: Sequence[int]) -> tuple[float, ...]:
    """The inverse square root of each class's share, at most tenfold, keeping the loss's scale."""
    shares = np.array(counts) / max(1, sum(counts))
    weights = np.sqrt(shares.max() / np.where(shares > 0, shares, shares.max())).clip(max=10)
    return tuple((weights / (shares @ weights)).round(3).tolist())
