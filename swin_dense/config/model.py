"""Edits that fit a config's model to its data: classes, kinds of label, pixels, anchors, limits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mmengine.config import Config

from ..errors import ConfigError, DataError
from ..messages import option
from ..results import proposals_for
from .families import family_of
from .pipelines import drop_steps, replace_step
from .walk import as_list, metrics_of, nodes, steps_of, type_name, value_at

Masks = Literal["all", "some", "none"]  # the objects that have an outline

_NEEDS_8_BIT_COLOUR = re.compile("PhotoMetricDistortion|YOLOXHSVRandomAug|ColorJitter|InstaBoost")
_SETS_WEIGHT_SHAPES = re.compile(
    r"\w*channels|num_\w*(convs|fcs)|embed_dims|depths|num_heads|mlp_ratio"
)


@dataclass(frozen=True)
class Pixels:
    """The images that a model takes, and how it normalises them."""

    type: Literal["uint8", "uint16", "float32"] = "uint8"
    channels: int = 3
    mean: tuple[float, ...] | None = None  # None for ordinary photos: the config's own values
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Anchors:
    scales: tuple[float, ...]  # in strides of the pyramid's level
    ratios: tuple[float, ...]  # height over width


def _class_counts(model: Mapping[str, Any]) -> Iterator[tuple[dict, str]]:
    """Each head that counts the dataset's classes, and the key under which it does."""
    family = family_of(model)
    others = [*nodes([value_at(model, key) for key in family.heads_with_own_classes])]
    for head in nodes(model):
        if not any(head is other for other in others):
            yield from ((head, key) for key in family.class_count_keys if key in head)


def class_count(model: Mapping[str, Any]) -> int | None:
    """How many classes the model tells apart."""
    counts = (head[key] + head.get("num_stuff_classes", 0) for head, key in _class_counts(model))
    return next(counts, None)


def set_num_classes(model: dict, count: int, stuff: int | None = None) -> None:
    """Of a panoptic model's classes, the last `stuff` are stuff. None keeps its own number."""
    for head, key in _class_counts(model):
        own_stuff = head.get("num_stuff_classes", 0)
        if stuff is None and own_stuff and count != head[key] + own_stuff:
            raise ConfigError(
                f"The checkpoint has {count} classes, and the config {head[key]} of things and "
                f"{own_stuff} of stuff. Give the config that it was trained with."
            )
        for loss in nodes(head):
            # Mask2Former's loss lists one weight for all classes, and another for "no object".
            weights = loss.get("class_weight")
            lists_all = isinstance(weights, list) and len(weights) == head[key] + own_stuff + 1
            if lists_all and len(set(loss["class_weight"][:-1])) == 1:
                loss["class_weight"] = loss["class_weight"][:1] * count + loss["class_weight"][-1:]
        if stuff is not None and "num_stuff_classes" in head:
            head["num_stuff_classes"] = stuff
        head[key] = count - head.get("num_stuff_classes", 0)


def set_class_weights(cfg: Config, weights: Sequence[float]) -> None:
    """Weigh the classes in every softmax cross-entropy. The background keeps its own weight."""

    def is_softmax(loss: dict) -> bool:
        return type_name(loss) == "CrossEntropyLoss" and not loss.get("use_sigmoid")

    losses: list[tuple[dict, list[float]]] = [(cfg.model.head, [])] if "head" in cfg.model else []
    for head in (node for node in nodes(cfg.model) if node is not cfg.model.get("rpn_head")):
        losses += [(loss, []) for loss in as_list(head.get("loss_decode")) if is_softmax(loss)]
        if is_softmax(loss := head.get("loss_cls") or {}):
            losses.append((loss, (loss.get("class_weight") or [1.0])[-1:]))
    if not losses:
        raise ConfigError(
            f"{option('class_weights')} needs a softmax cross-entropy, and "
            f"{type_name(cfg.model)} has none. A focal loss favours hard classes by itself."
        )
    for loss, background in losses:
        loss["class_weight"] = [*weights, *background]


def predicts_masks(cfg: Config) -> bool:
    return any(node.get(key) for node in nodes(cfg.model) for key in ("mask_head", "panoptic_head"))


def fit_to_labels(cfg: Config, masks: Masks, stuff_maps: bool) -> None:
    """Remove the branches that have no labels to learn from."""
    if masks != "all" and family_of(cfg.model).needs_masks:
        raise DataError(
            f"{type_name(cfg.model)} learns from masks, and "
            f"{'the' if masks == 'none' else 'some of the'} training labels are boxes alone. "
            "Use dino_swin_t_coco, faster_rcnn_swin_t_coco or mask_rcnn_swin_t_coco."
        )
    mask_heads = as_list(value_at(cfg.model, "roi_head.mask_head"))
    if mask_heads and masks == "none":
        _remove_branch(cfg, "mask", loading="with_mask", padding="pad_mask")
    if masks != "all":
        drop_steps(cfg, lambda step: "InstaBoost" in type_name(step))  # it moves outlines
    for head in mask_heads if masks == "some" else ():
        head["ignore_empty_masks"] = True
    if value_at(cfg.model, "roi_head.semantic_head") and not stuff_maps:
        _remove_branch(cfg, "semantic", loading="with_seg", padding="pad_seg")


def _remove_branch(cfg: Config, branch: str, *, loading: str, padding: str) -> None:
    cfg.model.roi_head.pop(f"{branch}_head")
    cfg.model.roi_head.pop(f"{branch}_roi_extractor", None)
    cfg.model.data_preprocessor[padding] = False
    for step in steps_of(cfg):
        if step.get(loading):
            step[loading] = False


def pixels_of(cfg: Mapping[str, Any]) -> Pixels:
    kind = cfg.get("pixel_type", "uint8")
    channels = value_at(cfg, "model.backbone.in_channels") or 3
    if (kind, channels) == ("uint8", 3):
        return Pixels()
    mean, std = (value_at(cfg, f"model.data_preprocessor.{key}") for key in ("mean", "std"))
    return Pixels(kind, channels, mean and tuple(mean), std and tuple(std))


def set_pixels(cfg: Config, pixels: Pixels) -> None:
    """Fit the stem, the normalisation and the augmentation to images that are not 8-bit colour."""
    cfg.pixel_type = pixels.type
    if pixels.mean is None:
        return
    preprocessor = cfg.model.get("data_preprocessor") or {}
    preprocessor.update(mean=list(pixels.mean), std=list(pixels.std or []))
    if pixels.channels != 3:
        preprocessor["bgr_to_rgb"] = False
        cfg.model.backbone["in_channels"] = pixels.channels
    for step in steps_of(cfg):
        if type_name(step) in ("LoadImage", "LoadImageFromFile"):
            replace_step(step, type="LoadImage", bands=pixels.channels)
    drop_steps(cfg, lambda step: bool(_NEEDS_8_BIT_COLOUR.search(type_name(step))))


def anchor_generator(model: Mapping[str, Any]) -> dict | None:
    """The settings of the model's anchors, if they are given as scales and ratios."""
    key = family_of(model).anchors
    generator = value_at(model, key) if key else None
    return generator if generator and generator.get("scales") else None


def layers_of(settings: Any, where: str = "model") -> dict[str, Any]:
    """The widths, depths and norms that a model's config states, by their dotted keys."""
    if not isinstance(settings, Mapping | list | tuple):
        return {}
    sizes = {}
    for key, value in settings.items() if isinstance(settings, Mapping) else enumerate(settings):
        numbers = as_list(value)
        is_size = _SETS_WEIGHT_SHAPES.fullmatch(str(key)) and {*map(type, numbers)} == {int}
        if is_size or (key == "norm_cfg" and value):
            sizes[f"{where}.{key}"] = value
        else:
            sizes |= layers_of(value, f"{where}.{key}")
    return sizes


def layers_to_adopt(model: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that give `model` a `trained` model's layers, if it has the same parts."""
    own = layers_of(model)
    sizes = (key for key in own if not key.endswith("norm_cfg") and ".backbone." not in key)
    if not all(key in trained for key in sizes):
        return {}
    return {
        key: dict(value, _delete_=True) if isinstance(value, Mapping) and key in own else value
        for key, value in trained.items()
        if value != own.get(key)
        and key != "model.backbone.in_channels"  # which goes with the pixels
        and value_at(dict(model=model), key.rpartition(".")[0])
    }


def _detection_limit(model: Mapping[str, Any]) -> tuple[dict, str] | None:
    test_cfg = model.get("test_cfg") or {}
    last_stage = test_cfg.get("rcnn", test_cfg)
    keys = [key for key in ("max_per_img", "max_per_image") if key in last_stage]
    return (last_stage, keys[0]) if keys else None


def max_dets_of(model: Mapping[str, Any]) -> int | None:
    limit = _detection_limit(model)
    return limit[0][limit[1]] if limit else None


def query_count(model: Mapping[str, Any]) -> int | None:
    """The number of queries or learned proposals. Such a model finds at most as many objects."""
    counts = (node.get("num_proposals", node.get("num_queries")) for node in nodes(model))
    return next(filter(None, counts), None)


def proposals_of(model: Mapping[str, Any]) -> int | None:
    return value_at(model, "test_cfg.rpn.max_per_img")


def raise_proposals(model: dict, count: int) -> None:
    """Several anchors fire on each object, so NMS needs more boxes than it is to leave."""
    stage = value_at(model, "test_cfg.rpn") or {}
    _raise_limits(stage, nms_pre=round(2.5 * count), max_per_img=count)


def _raise_limits(stage: dict, **least: int) -> None:
    """A limit that is absent or negative lets every box through, and stays so."""
    for key, count in least.items():
        if stage.get(key, -1) > 0:
            stage[key] = max(stage[key], count)


def set_max_dets(cfg: Config, limit: int) -> None:
    """Let the model return, and the metric count, up to `limit` detections per image."""
    if not (found := _detection_limit(cfg.model)):
        raise ConfigError(
            f"{option('max_dets')} is for detectors, and {type_name(cfg.model)} has no such limit."
        )
    last_stage, key = found
    proposals = proposals_for(limit, last_stage[key])
    for stage in nodes(cfg.model.test_cfg):
        _raise_limits(stage, nms_pre=proposals, max_per_img=proposals)
    last_stage[key] = min(limit, query_count(cfg.model) or limit)
    for metric in metrics_of(cfg):
        if type_name(metric) == "FastCocoMetric":
            metric["max_dets"] = limit
    if merging := value_at(cfg, "tta_model.tta_cfg"):
        merging["max_per_img"] = limit


def backbone_weights(model: Mapping[str, Any]) -> str | None:
    """Where the config takes the backbone's weights from: a source, "imagenet", or None."""
    keys = ("backbone.pretrained", "backbone.init_cfg.checkpoint", "pretrained")
    source = next(filter(None, (value_at(model, key) for key in keys)), None)
    return "imagenet" if source is True else source


def set_backbone_weights(model: dict, source: str | None) -> None:
    """Start the backbone from `source` alone, as `backbone_weights` spells it."""
    for part in nodes(model) if source is None else (model, model["backbone"]):
        part.pop("pretrained", None)
        if any(type_name(step) == "Pretrained" for step in as_list(part.get("init_cfg"))):
            part["init_cfg"] = None
    if source == "imagenet":
        model["backbone"]["pretrained"] = True
    elif source:
        model["backbone"]["init_cfg"] = dict(type="Pretrained", checkpoint=source)
