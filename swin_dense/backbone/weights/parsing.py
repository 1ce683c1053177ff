"""Finding the Swin in any state dict, and giving its tensors our names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoints.files import StateDict
from ...errors import WeightsError
from . import layouts
from .layouts import COORDINATES, MIXING_KEYS, Layout
from .pretrained_windows import Windows, windows_beside, windows_in

_LAYOUTS = (
    layouts.NATIVE,
    layouts.OPENMMLAB,
    layouts.OFFICIAL,
    layouts.TIMM_FEATURES_ONLY,
    layouts.TORCHVISION,
    layouts.TRANSFORMERS,
    layouts.TRANSFORMERS_IN_MEMORY,
)
_DERIVED_BUFFERS = ("relative_position_index", "attn_mask", COORDINATES)
# The prefixes that DistributedDataParallel, torch.compile and Lightning modules add to every key.
_WRAPPER_PREFIX = re.compile(r"(?:(?:module|_orig_mod|model)\.)*")

# transformers' UPerNet -> mmseg's. mmdet, mmseg and the official forks already agree with us.
_TRANSFORMERS_HEADS = ((".batch_norm.", ".bn."), ("_head.classifier.", "_head.conv_seg."))


@dataclass(frozen=True)
class ParsedWeights:
    """A state dict, sorted into its parts."""

    layout: Layout
    variant: str
    depths: tuple[int, ...]
    windows: Windows | None  # the windows that V2 weights were trained with, if known
    backbone: StateDict  # under our names, with any output norms
    classifier_norm: StateDict  # "weight" and "bias" of the norm before a classifier's pooling
    classifier: StateDict  # "weight" and "bias" of its linear layer
    unknown_in_blocks: StateDict  # tensors inside a block that Swin does not have
    others: StateDict  # necks and heads, under their own names

    @property
    def stages(self) -> int:
        return len(self.depths)

    @property
    def heads(self) -> StateDict:
        """Everything but the backbone, under the names that our models and OpenMMLab's use."""
        heads = {f"head.fc.{kind}": value for kind, value in self.classifier.items()}
        for key, value in self.others.items():
            for theirs, ours in _TRANSFORMERS_HEADS if self.layout.name == "transformers" else ():
                key = key.replace(theirs, ours)
            heads[key] = value
        return heads


def parse(state: Mapping[str, Tensor], name: str, path: Path | None = None) -> ParsedWeights:
    """Sorts a state dict into its parts. `path` is the file that it came from, if any."""
    parsed = parse_if_swin(state, name, path)
    if parsed is None:
        raise WeightsError(
            f"{name} holds no Swin Transformer in the official, OpenMMLab, timm, torchvision or "
            f"transformers layout. Its keys begin {', '.join(list(state)[:3])}."
        )
    return parsed


def parse_if_swin(
    state: Mapping[str, Tensor], name: str, path: Path | None = None, variant: str = "v1"
) -> ParsedWeights | None:
    """As `parse`, but None if there is no Swin. `variant` is assumed if the keys show none."""
    if any(".attn.meta_mlp." in key for key in state):
        raise WeightsError(
            f"{name} holds timm's swinv2_cr, a rewrite of Swin V2 with another position bias. "
            "Use weights of the authors' V2, such as timm's swinv2_tiny_window8_256."
        )
    found = _locate(state, name)
    if found is None:
        return None
    layout, prefix = found
    rest = {key: value for key, value in state.items() if not key.endswith(_DERIVED_BUFFERS)}
    depths = _depths(rest, layout, prefix)

    def by_stage(key: str) -> dict[int, Tensor]:
        names = {prefix + theirs[0]: stage for stage, _, theirs in layout.block_keys(depths, key)}
        return {stage: state[name] for name, stage in names.items() if name in state}

    variant = next((v for v in layout.variants if by_stage(MIXING_KEYS[v][0])), variant)
    windows = None
    if variant == "v2":
        windows = windows_in(map(by_stage(f"attn.{COORDINATES}").get, range(len(depths))))
        windows = windows or (windows_beside(path) if path else None)
        if windows and len(windows.pretrained) < len(depths):
            windows = None
        _split_qkv_biases(rest, layout, prefix, depths)
    backbone = _take_backbone(rest, layout, prefix, depths, variant, name)

    owner = re.sub(r"swin(v2)?\.$", "", prefix)  # transformers keeps its norms and head beside it
    for stage in range(len(depths)):
        for theirs in (f"{prefix}norm{stage}", f"{owner}hidden_states_norms.stage{stage + 1}"):
            norm = _take_layer(rest, theirs)
            backbone.update({f"norm{stage}.{kind}": value for kind, value in norm.items()})
    classifier_norm = _take_layer(rest, prefix + layout.classifier_norm)
    classifier = _take_layer(rest, owner.removesuffix("backbone.") + layout.classifier)
    unknown_in_blocks = {key: rest.pop(key) for key in list(rest) if _in_block(key, layout, prefix)}

    wrapper = _WRAPPER_PREFIX.match(prefix)
    others = {key.removeprefix(wrapper[0] if wrapper else ""): rest[key] for key in rest}
    return ParsedWeights(
        layout,
        variant,
        tuple(depths),
        windows,
        backbone,
        classifier_norm,
        classifier,
        unknown_in_blocks,
        others,
    )


def _locate(state: Mapping[str, Tensor], name: str) -> tuple[Layout, str] | None:
    """Finds the layout and the prefix of the backbone's keys, or None if there is no Swin."""
    found: dict[str, Layout] = {}
    for layout in _LAYOUTS:
        marks = layout.marks
        for key in state:
            match = any(mark in key for mark in marks) and layout.block_pattern.fullmatch(key)
            if not match or not match["layer"].startswith(marks):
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


def _split_qkv_biases(rest: StateDict, layout: Layout, prefix: str, depths: list[int]) -> None:
    """torchvision's V2 has one bias for query, key and value, and zeroes the key's on each call."""
    if layout is not layouts.TORCHVISION:
        return
    for _, _, (attention,) in layout.block_keys(depths, "attn"):
        if (bias := rest.pop(f"{prefix}{attention}.qkv.bias", None)) is not None:
            query, _, value = bias.flatten().tensor_split(3)
            rest[f"{prefix}{attention}.q_bias"], rest[f"{prefix}{attention}.v_bias"] = query, value


def _take_backbone(
    rest: StateDict, layout: Layout, prefix: str, depths: list[int], variant: str, name: str
) -> StateDict:
    backbone = {}
    for ours, theirs in layout.keys(depths, variant).items():
        parts = [rest.pop(prefix + key) for key in theirs if prefix + key in rest]
        if len(parts) < len(theirs):
            continue
        try:
            tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
            if layout.reorders(ours, variant):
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
