"""What differs between kinds of model, as one table. A new kind of model is a config and a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .walk import value_at

Model = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    """Keys are dotted paths into the model's config."""

    name: str
    recognises: Callable[[Model], bool]
    # Patterns for the names of the layers that have one output for each class.
    class_layers: tuple[str, ...] = ()
    # The settings that hold the number of classes, at any depth.
    class_count_keys: tuple[str, ...] = ("num_classes",)
    # Heads whose classes are not the dataset's, such as HTC's head for COCO-Stuff.
    heads_with_own_classes: tuple[str, ...] = ()
    # Heads that only training runs.
    training_heads: tuple[str, ...] = ()
    # The anchor generator that is fitted to a dataset's boxes.
    anchors: str | None = None
    # The heads' width, and the width at which the fine-tuning rate was chosen.
    width: tuple[str, int] | None = None
    # The hidden layers' modules, at any depth, whose weight matrices Muon updates.
    muon_layers: tuple[str, ...] = ()
    # A model that matches queries to objects diverges at higher rates, so it keeps its own.
    matches_queries: bool = False
    needs_masks: bool = False
    # Its classes are a text prompt, so it can look for others than those of its training.
    prompted: bool = False
    # Upstream's zero-shot configs leave this setting out, and cannot be trained.
    needed_to_train: str | None = None
    # Where `slim` has to stop short of its usual limits.
    slim_limits: Mapping[str, int] = field(default_factory=dict)


def _has(*keys: str) -> Callable[[Model], bool]:
    return lambda model: all(value_at(model, key) is not None for key in keys)


_ROI_LAYERS = (r"\w+_cls", "fc_mask_iou")
# mmdet builds DINO's decoder only at the full width.
_SLIM_DETR = dict(out_channels=256, embed_dims=256, num_feats=128, max_per_img=30)
_SLIM_TEXT = dict(vocab_size=1100, hidden_size=32, num_attention_heads=2, embed_dim=64)

# The first row that recognises a model is its family.
FAMILIES = (
    Family(
        "MaskFormer",
        _has("panoptic_head"),
        class_layers=("cls_embed",),
        class_count_keys=("num_things_classes",),
        matches_queries=True,
        needs_masks=True,
    ),
    Family(
        "Sparse R-CNN",
        _has("roi_head", "rpn_head.num_proposals"),
        class_layers=_ROI_LAYERS,
        matches_queries=True,
    ),
    Family(
        "R-CNN",
        _has("roi_head"),
        class_layers=_ROI_LAYERS,
        heads_with_own_classes=("rpn_head", "roi_head.semantic_head"),
        anchors="rpn_head.anchor_generator",
        width=("neck.out_channels", 256),
        muon_layers=("neck", "rpn_conv", "shared_convs", "shared_fcs", "convs", "upsample"),
    ),
    Family(
        "Grounding DINO",
        _has("language_model", "num_queries"),
        matches_queries=True,
        prompted=True,
        needed_to_train="train_cfg.assigner",
        slim_limits=_SLIM_DETR | _SLIM_TEXT,
    ),
    Family(
        "DETR",
        _has("num_queries"),
        class_layers=(r"cls_branches\.\d+", "label_embedding"),
        matches_queries=True,
        slim_limits=_SLIM_DETR,
    ),
    Family(
        "GLIP",
        _has("language_model", "bbox_head"),
        prompted=True,
        needed_to_train="bbox_head.loss_bbox",
        slim_limits=dict(in_channels=256, feat_channels=256, out_channels=256),  # of its fusion
    ),
    Family("dense detector", _has("bbox_head"), class_layers=(r"\w+_cls(\.\d+)?",)),
    Family(
        "semantic MaskFormer",
        _has("decode_head.num_queries"),
        class_layers=("cls_embed",),
        matches_queries=True,
    ),
    Family(
        "segmentor",
        _has("decode_head"),
        class_layers=("conv_seg", "fc_seg"),
        training_heads=("auxiliary_head",),
        width=("decode_head.channels", 512),
        muon_layers=(
            *("psp_modules", "bottleneck", "lateral_convs"),
            *("fpn_convs", "fpn_bottleneck", "convs"),
        ),
    ),
    Family("classifier", _has("head"), class_layers=(r"head\.fc",)),
    Family("other", _has()),
)


def family_of(model: Model) -> Family:
    return next(family for family in FAMILIES if family.recognises(model))
