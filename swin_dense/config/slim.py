"""Shrinks a shipped config's model to one that trains in seconds, for the demo and for tests."""

from mmengine.config import Config

from .families import family_of
from .walk import as_list, nodes

_STAGE_WIDTHS = (32, 64, 128, 256)
_HEAD_WIDTH = 32
_QUERIES = 30

# The most that each setting of a neck, a head or a sampler may be.
_LIMITS = {
    "in_channels": _HEAD_WIDTH,
    "channels": _HEAD_WIDTH,
    "feat_channels": _HEAD_WIDTH,
    "out_channels": _HEAD_WIDTH,
    "conv_out_channels": _HEAD_WIDTH,
    "proposal_feature_channel": _HEAD_WIDTH,
    "fc_out_channels": 128,
    "feedforward_channels": 128,
    "num_convs": 2,
    "num_shared_convs": 1,
    "stacked_convs": 1,
    "num_groups": 8,
    "num": 64,  # anchors or proposals sampled per image
    "nms_pre": 200,
    "embed_dims": _HEAD_WIDTH,
    "num_feats": _HEAD_WIDTH // 2,  # of a position's encoding, for each axis
    "num_layers": 2,
    "num_cp": 2,  # layers that are recomputed
    "num_points": 256,  # at which Mask2Former compares masks
    "num_queries": _QUERIES,
    "num_dn_queries": 10,
    "max_per_image": _QUERIES,
}
_PROPOSALS = 100


def slim(cfg: Config) -> None:
    """Makes `cfg.model` tiny and randomly initialised, in place. Every kind of part stays."""
    model = cfg.model
    limits = {**_LIMITS, **family_of(model).slim_limits}
    parts = [part for name, part in model.items() if name not in ("backbone", "data_preprocessor")]
    for settings in (model, *nodes(parts)):
        for key, limit in limits.items():
            if isinstance(settings.get(key), int):
                settings[key] = min(settings[key], limit)
    _slim_backbone(model.backbone)
    _connect_to_backbone(model)
    for phase, stage in (("train_cfg", "rpn_proposal"), ("test_cfg", "rpn")):
        if proposals := (model.get(phase) or {}).get(stage):
            proposals["max_per_img"] = _PROPOSALS


def _slim_backbone(backbone: dict) -> None:
    for key in ("arch", "init_cfg", "pretrained"):
        backbone.pop(key, None)
    backbone.update(
        embed_dims=_STAGE_WIDTHS[0],
        depths=[1, 1, 2, 1],
        num_heads=[width // 32 for width in _STAGE_WIDTHS],
        drop_path_rate=0.0,
    )


def _connect_to_backbone(model: dict) -> None:
    widths = [_STAGE_WIDTHS[stage] for stage in model["backbone"].get("out_indices", range(4))]
    for name in ("neck", "decode_head", "auxiliary_head", "panoptic_head", "track_head", "head"):
        parts = as_list(model.get(name))
        parts = parts[:1] if name == "neck" else parts  # a second neck reads the first
        for part in nodes(parts):
            if isinstance(part.get("in_channels"), list | tuple):
                part["in_channels"] = list(widths)
            elif "in_channels" in part and ("in_index" in part or part in parts):
                part["in_channels"] = widths[part.get("in_index", -1)]
