"""Which of our classes stands in for which of mmdet's and mmseg's."""

from typing import Any

from .conv import FAST_CONV

_ROI_HEADS = ("StandardRoIHead", "CascadeRoIHead", "HybridTaskCascadeRoIHead")
_ROI_PARTS = ("Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "FCNMaskHead", "HTCMaskHead")
FAST_TYPES = {
    "SingleRoIExtractor": "FastRoIExtractor",
    **{name: f"Fast{name}" for name in (*_ROI_HEADS, *_ROI_PARTS, "RPNHead", "UPerHead")},
}
_TAKE_FAST_CONV = ("FPN", "Shared4Conv1FCBBoxHead", "FusedSemanticHead")


def use_fast_types(model: dict[str, Any]) -> None:
    """Changes a model's config, in place, to name our subclasses of its necks and heads.

    The model takes the same weights and computes the same things. Other types stay as they are,
    and so do the parts of an RoI head that we do not know, which may rely on mmdet's own.
    """
    parts = [model[name] for name in ("neck", "rpn_head", "decode_head") if name in model]
    if _name(roi_head := model.get("roi_head", {})).removeprefix("Fast") in _ROI_HEADS:
        parts += [roi_head, *roi_head.values()]
    fusion = model.get("panoptic_fusion_head")
    if _name(fusion) == "MaskFormerFusionHead" and (model.get("test_cfg") or {}).get(
        "panoptic_on", True
    ):
        model["panoptic_fusion_head"]["type"] = "FastMaskFormerFusionHead"
    for part in parts:
        for settings in part if isinstance(part, list | tuple) else [part]:
            name = _name(settings)
            if name in _TAKE_FAST_CONV and not settings.get("conv_cfg"):
                settings["conv_cfg"] = dict(FAST_CONV)
            if name in FAST_TYPES:
                settings["type"] = FAST_TYPES[name]


def _name(settings: Any) -> str:
    kind = settings.get("type") if isinstance(settings, dict) else None
    return kind.removeprefix("mmdet.").removeprefix("mmseg.") if isinstance(kind, str) else ""
