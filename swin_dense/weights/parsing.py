"""Finding the Swin in any state dict, and giving its tensors our names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import WeightsError
from . import layouts
from .files import StateDict
from .layouts import Layout

_LAYOUTS = (
    layouts.NATIVE,
    layouts.OPENMMLAB,
    layouts.OFFICIAL,
    layouts.TIMM_FEATURES_ONLY,
    layouts.TORCHVISION,
    layouts.TRANSFORMERS,
    layouts.TRANSFORMERS_IN_MEMORY,
)
_DERIVED_BUFFERS = ("relative_position_index", "attn_mask")
_V2_MARKS = re.compile(r"\.(attn|attention)\..*(cpb_mlp|meta_mlp|continuous_position_bias_mlp)\.")
# Wrappers of the whole model: DistributedDataParallel, torch.compile and Lightning's habit.
_WRAPPER_PREFIX = re.compile(r"(?:(?:module|_orig_mod|model)\.)*")

# transformers' UPerNet -> mmseg's. mmdet, mmseg and the official forks already agree with us.
_TRANSFORMERS_HEADS = ((".batch_norm.", ".bn."), ("_head.classifier.", "_head.conv_seg."))


@dataclass(frozen=True)
class ParsedWeights:
    """A state dict, sorted into its parts."""

    layout: Layout
    stages: int
    backbone: StateDict  # under our names, with any output norms
    classifier_norm: StateDict  # "weight" and "bias" of the norm before a classifier's pooling
    classifier: StateDict  # "weight" and "bias" of its linear layer
    strays: StateDict  # inside a block, yet no part of Swin
    others: StateDict  # necks and heads, under their own names

    @property
    def heads(self) -> StateDict:
        """Everything but the backbone, under the names that our models and OpenMMLab's use."""
        heads = {f"head.fc.{kind}": value for kind, value in self.classifier.items()}
        for key, value in self.others.items():
            for theirs, ours in _TRANSFORMERS_HEADS if self.layout.name == "transformers" else ():
                key = key.replace(theirs, ours)
            heads[key] = value
        return heads


def parse(state: Mapping[str, Tensor], name: str) -> ParsedWeights:
    parsed = parse_if_swin(state, name)
    if parsed is None:
        raise WeightsError(
            f"{name} holds no Swin Transformer in the official, OpenMMLab, timm, torchvision or "
            f"transformers layout. Its keys begin {', '.join(list(state)[:3])}."
        )
    return parsed


def parse_if_swin(state: Mapping[str, Tensor], name: str) -> ParsedWeights | None:
    if any(_V2_MARKS.search(key) for key in state):
        raise WeightsError(
            f"{name} holds Swin V2 weights. V2 computes attention and position bias differently, "
            "so they cannot load into this model, the original Swin. Use V1 weights."
        )
    found = _locate(state, name)
    if found is None:
        return None
    layout, prefix = found
    rest = {key: value for key, value in state.items() if not key.endswith(_DERIVED_BUFFERS)}
    depths = _depths(rest, layout, prefix)
    backbone = _take_backbone(rest, layout, prefix, depths, name)

    owner = prefix.removesuffix("swin.")  # transformers keeps its norms and head beside `swin`
    for stage in range(len(depths)):
        for theirs in (f"{prefix}norm{stage}", f"{owner}hidden_states_norms.stage{stage + 1}"):
            norm = _take_layer(rest, theirs)
            backbone.update({f"norm{stage}.{kind}": value for kind, value in norm.items()})
    classifier_norm = _take_layer(rest, prefix + layout.classifier_norm)
    classifier = _take_layer(rest, owner.removesuffix("backbone.") + layout.classifier)
    strays = {key: rest.pop(key) for key in list(rest) if _in_block(key, layout, prefix)}

    wrapper = _WRAPPER_PREFIX.match(prefix)
    others = {key.removeprefix(wrapper[0] if wrapper else ""): rest[key] for key in rest}
    return ParsedWeights(layout, len(depths), backbone, classifier_norm, classifier, strays, others)


def _locate(state: Mapping[str, Tensor], name: str) -> tuple[Layout, str] | None:
    """The layout, and the prefix of the backbone's keys."""
    found: dict[str, Layout] = {}
    for layout in _LAYOUTS:
        for key in state:
            match = layout.attention in key and layout.block_pattern.fullmatch(key)
            if not match or not match["layer"].startswith(layout.attention):
                continue
            if found.setdefault(match["prefix"], layout) is not layout:
                raise WeightsError(
                    f"{name} mixes the {found[match['prefix']].name} and {layout.name} layouts, "
                    "so the order of its patch merging cannot be told. Use the unedited file."
                )
    # MoBY's momentum encoder and moving averages are copies of the backbone that was trained.
    trained = [prefix for prefix in found if not re.search(r"encoder_k\.|(^|[._])ema[._]", prefix)]
    prefixes = trained or list(found)
    if not prefixes:
        return None
    if len(prefixes) > 1:
        raise WeightsError(
            f"{name} holds several Swin backbones, under {' and '.join(map(repr, prefixes))}. "
            "Pass a state dict with only one of them."
        )
    prefix = prefixes[0]
    layout = found[prefix]
    if layout is layouts.OFFICIAL and _is_timm(state, prefix):
        layout = layouts.TIMM
    return layout, prefix


def _is_timm(state: Mapping[str, Tensor], prefix: str) -> bool:
    merging = re.compile(re.escape(prefix) + r"layers\.(\d+)\.downsample\.")
    stages = {int(match[1]) for key in state if (match := merging.match(key))}
    last = len(_depths(state, layouts.OFFICIAL, prefix)) - 1
    return last in stages and 0 not in stages


def _in_block(key: str, layout: Layout, prefix: str) -> tuple[int, int] | None:
    match = layout.block_pattern.fullmatch(key)
    if not match or match["prefix"] != prefix:
        return None
    stage, remainder = divmod(int(match["stage"]) - layout.block_offset, layout.stage_scale)
    return None if remainder else (stage, int(match["block"]))


def _depths(state: Mapping[str, Tensor], layout: Layout, prefix: str) -> list[int]:
    depths: dict[int, int] = {}
    for stage, block in filter(None, (_in_block(key, layout, prefix) for key in state)):
        depths[stage] = max(depths.get(stage, 0), block + 1)
    return [depths.get(stage, 0) for stage in range(max(depths, default=-1) + 1)]


def _take_backbone(
    rest: StateDict, layout: Layout, prefix: str, depths: list[int], name: str
) -> StateDict:
    backbone = {}
    for ours, theirs in layout.keys(depths).items():
        parts = [rest.pop(prefix + key) for key in theirs if prefix + key in rest]
        if len(parts) < len(theirs):
            continue
        try:
            tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
            if layout.unfolds_patches and ".downsample." in ours:
                tensor = layouts.from_unfold_order(tensor)
        except (RuntimeError, IndexError) as error:
            shapes = ", ".join(str(tuple(part.shape)) for part in parts)
            raise WeightsError(
                f"{name}: {prefix}{theirs[0]} has a shape that no Swin has ({shapes})."
            ) from error
        backbone[ours] = tensor
    return backbone


def _take_layer(rest: StateDict, layer: str) -> StateDict:
    return {
        kind: rest.pop(key) for kind in ("weight", "bias") if (key := f"{layer}.{kind}") in rest
    }
