"""Rewriting weights for another library, complete enough to load there strictly."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ...checkpoints.checkpoint import Checkpoint, read_checkpoint, to_plain
from ...checkpoints.downloads import HUB_FILES
from ...checkpoints.files import StateDict
from ...checkpoints.sources import SUFFIXES
from ...errors import CheckpointError, ConfigError
from ...messages import option
from ...outputs import OwnFiles
from . import layouts
from .layouts import COORDINATES, Layout
from .loading import arguments_for, check_whole
from .parsing import ParsedWeights, parse
from .pretrained_windows import HINT, Windows, coordinates

logger = logging.getLogger("swin_dense")

WRITABLE = {
    layout.name: layout
    for layout in (
        layouts.OFFICIAL,
        layouts.OPENMMLAB,
        layouts.TIMM,
        layouts.TORCHVISION,
        layouts.TRANSFORMERS,
    )
}
_MODEL_TYPES = {"v1": "swin", "v2": "swinv2"}  # transformers'
_LIBRARY_OF_TASK = {"detection": "mmdet", "panoptic": "mmdet", "segmentation": "mmseg"}


def convert(
    source: str,
    out: Path,
    target: str,
    *,
    window_sizes: Sequence[int] | None = None,
    pretrained_window_sizes: Sequence[int] | None = None,
) -> Path:
    """Write `source` for `target`: one of the five layouts, or mmdet or mmseg for a whole model.

    For transformers, an `out` that is not a weights file's name is a folder for `from_pretrained`.
    The windows are for V2 weights that do not record theirs. Returns the weights file.
    """
    is_folder = out.is_dir() or out.suffix not in SUFFIXES
    if is_folder and target != "transformers":
        raise ConfigError(f"{out} must name a file that ends in .pth or .safetensors.")
    path = out / HUB_FILES[0] if is_folder else out
    checkpoint = read_checkpoint(source)
    if path.exists() and path.samefile(checkpoint.path):
        raise ConfigError(f"{path} is the source itself. Write the result to another file.")
    own_files = OwnFiles(path.parent, "convert")
    own_files.require_free([path.name, "config.json"] if is_folder else [path.name])
    parsed = parse(checkpoint.state_dict, source, checkpoint.path)
    check_whole(parsed, source)
    if parsed.variant == "v2" or window_sizes or pretrained_window_sizes:
        parsed = _with_windows(parsed, window_sizes, pretrained_window_sizes, source)

    layout = WRITABLE.get(target, layouts.OPENMMLAB)
    _check_expressible(parsed, layout, source)
    state = _backbone_in(layout, parsed)
    meta: dict[str, Any] = {}
    if target in WRITABLE:
        _warn_of_dropped_layers(parsed, layout)
    else:
        state |= _heads_for(target, checkpoint, parsed)
        meta = _meta_of(checkpoint)
    if parsed.windows and not is_folder and layout not in (layouts.OFFICIAL, layouts.TORCHVISION):
        logger.warning(
            "%s does not take V2's pretrained windows from a file. Build its model with "
            "pretrained_window_sizes=%s.",
            target,
            parsed.windows.pretrained,
        )
    with own_files.writing(path.name) as partial, partial.open("wb") as file:
        _save(file, path.suffix, state, layout, meta)
    if is_folder:
        with own_files.writing("config.json") as partial:
            partial.write_text(
                json.dumps(_transformers_config(parsed, checkpoint.classes), indent=2)
            )
    return path


def _with_windows(
    parsed: ParsedWeights, used: Sequence[int] | None, pretrained: Sequence[int] | None, source: str
) -> ParsedWeights:
    both = f"{option('window_sizes')} and {option('pretrained_window_sizes')}"
    if parsed.variant != "v2":
        raise ConfigError(f"{both} are for Swin V2, and {source} is not. Leave them out.")
    if known := parsed.windows:
        if pretrained and tuple(pretrained) != known.pretrained:
            raise ConfigError(
                f"{source} was pretrained with the windows {known.pretrained}. "
                f"Leave {option('pretrained_window_sizes')} out."
            )
        used, pretrained = used or known.used, known.pretrained
    if not used or not pretrained:
        raise ConfigError(
            f"{source} holds Swin V2 weights, and does not say which windows they are for. Give "
            f"{both}: each stage's window in the latest training, and in pretraining. {HINT}"
        )
    if min(len(used), len(pretrained)) < parsed.stages:
        raise ConfigError(f"{both} need a number for each of {source}'s {parsed.stages} stages.")
    windows = Windows(tuple(used[: parsed.stages]), tuple(pretrained[: parsed.stages]))
    return replace(parsed, windows=windows)


def _check_expressible(parsed: ParsedWeights, layout: Layout, source: str) -> None:
    if parsed.variant not in layout.variants:
        raise CheckpointError(
            f"{source} is a Swin-Mixer, which {layout.name} lacks. Convert it to official."
        )
    has_room = layout is layouts.OFFICIAL or _has_room_for_dense(layout, parsed)
    if "absolute_pos_embed" in parsed.backbone and not has_room:
        raise CheckpointError(
            f"{source} has an absolute position embedding, and {layout.name}'s Swin has no place "
            "for it. Convert it to official or openmmlab."
        )
    merges_bare = "stages.0.downsample.norm.weight" not in parsed.backbone and parsed.stages > 1
    if merges_bare and layout is not layouts.OPENMMLAB:
        raise CheckpointError(
            f"{source} was trained with patch_norm=False, and only OpenMMLab's Swin can merge "
            "patches without a norm. Convert it to openmmlab."
        )


def _has_room_for_dense(layout: Layout, parsed: ParsedWeights) -> bool:
    """Whether the library's backbone is made for dense tasks, with a norm for each output."""
    if layout in (layouts.OFFICIAL, layouts.TRANSFORMERS):
        return parsed.variant == "v1"  # the other variants exist there only as classifiers
    return layout is layouts.OPENMMLAB


def _warn_of_dropped_layers(parsed: ParsedWeights, layout: Layout) -> None:
    if parsed.others:
        logger.warning(
            "Only the backbone is written, without %s. %s or mmseg keeps a model's heads.",
            ", ".join(dict.fromkeys(key.partition(".")[0] for key in parsed.others)),
            option("to", "mmdet"),
        )
    if _has_pyramid(parsed) and not _has_room_for_dense(layout, parsed):
        logger.warning(
            "%s's Swin has no output norms but the last, so they are left out.", layout.name
        )


def _heads_for(library: str, checkpoint: Checkpoint, parsed: ParsedWeights) -> StateDict:
    if not parsed.others:
        logger.warning("%s has no dense heads, so only the backbone is written.", checkpoint.path)
        return {}
    # Another program's file does not say what it is for, so the user's choice stands.
    if (suited := _LIBRARY_OF_TASK.get(checkpoint.task or "", library)) != library:
        raise CheckpointError(
            f"{checkpoint.path} is a {checkpoint.task} model, which {library} cannot run. "
            f"Use {option('to', suited)}, or openmmlab for the backbone alone."
        )
    return parsed.heads


def _meta_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `init_detector` and `init_model` read: the class names and their colours."""
    if checkpoint.classes is None:
        return {}
    recorded = checkpoint.meta.get("dataset_meta") or {}
    palette = to_plain(recorded.get("palette", checkpoint.meta.get("PALETTE")))
    if not palette:  # mmseg cannot draw without one
        palette = np.random.default_rng(0).integers(256, size=(len(checkpoint.classes), 3)).tolist()
    return {"dataset_meta": {"classes": tuple(checkpoint.classes), "palette": palette}}


def _save(file: IO[bytes], suffix: str, state: StateDict, layout: Layout, meta: dict) -> None:
    # Slices of one tensor would drag all of it into the file, and safetensors refuses them.
    state = {key: v.clone(memory_format=torch.contiguous_format) for key, v in state.items()}
    if suffix == ".safetensors":
        import safetensors.torch

        file.write(safetensors.torch.save(state, metadata={"format": "pt"}))
    elif layout is layouts.OPENMMLAB:
        torch.save({"state_dict": state, "meta": meta}, file)
    else:
        torch.save({"model": state} if layout is layouts.OFFICIAL else state, file)


def _backbone_in(layout: Layout, parsed: ParsedWeights) -> StateDict:
    """The backbone, with its norms and its linear classifier where the layout has room for them."""
    state = _renamed(layout, parsed) | _buffers(layout, parsed)
    if layout is layouts.OPENMMLAB:
        # mmdet's init_weights reads only keys with this prefix.
        return {f"backbone.{key}": value for key, value in (state | _output_norms(parsed)).items()}
    classifier = _layer(layout.classifier, parsed.classifier)
    last_norm = _layer(layout.classifier_norm, _last_norm(parsed))
    dense = _has_pyramid(parsed) and _has_room_for_dense(layout, parsed)
    pyramid = _output_norms(parsed) if dense else {}
    if layout is layouts.TRANSFORMERS:
        state = {
            f"{_MODEL_TYPES[parsed.variant]}.{key}": value
            for key, value in (state | last_norm).items()
        }
        for key, value in pyramid.items():
            stage, kind = key.removeprefix("norm").split(".")
            state[f"hidden_states_norms.stage{int(stage) + 1}.{kind}"] = value
        return state | classifier
    if layout is layouts.OFFICIAL and pyramid:
        return state | pyramid
    return state | last_norm | classifier


def _has_pyramid(parsed: ParsedWeights) -> bool:
    """Whether the backbone has output norms of its own, as one trained for a dense task does."""
    return not parsed.classifier and any(key.startswith("norm") for key in parsed.backbone)


def _output_norms(parsed: ParsedWeights) -> StateDict:
    """The output norms. A classifier has none, so it gets fresh ones, as in every dense recipe."""
    norms = {key: value for key, value in parsed.backbone.items() if key.startswith("norm")}
    if _has_pyramid(parsed):
        return norms
    fresh = (_layer(f"norm{stage}", _fresh_norm(parsed, stage)) for stage in range(parsed.stages))
    return {key: value for norm in fresh for key, value in norm.items()} | norms


def _transformers_config(parsed: ParsedWeights, classes: list[str] | None) -> dict[str, Any]:
    """The config.json that `from_pretrained` needs beside the weights."""
    ours, norms = arguments_for(parsed), _output_norms(parsed)
    last_map = ours["window_size"]
    if parsed.windows:  # its V2 shifts only where `image_size` gives a map larger than the window
        last_map = last_map + 1 if _has_pyramid(parsed) else parsed.windows.used[-1]
    image_size = last_map * ours["patch_size"] * 2 ** (parsed.stages - 1)
    same = ("depths", "num_heads", "window_size", "patch_size", "mlp_ratio", "qkv_bias")
    config: dict[str, Any] = dict(
        {name: ours[name] for name in same},
        model_type=_MODEL_TYPES[parsed.variant],
        embed_dim=ours["embed_dims"],
        num_channels=ours["in_channels"],
        use_absolute_embeddings="use_abs_pos_embed" in ours,
        image_size=ours.get("pretrain_img_size", image_size),
        out_features=[f"stage{i + 1}" for i in range(parsed.stages) if f"norm{i}.weight" in norms],
    )
    if parsed.windows:
        config.update(pretrained_window_sizes=parsed.windows.pretrained)
    if parsed.classifier:
        count = len(parsed.classifier["weight"])
        names = (
            classes if classes and len(classes) == count else [f"LABEL_{i}" for i in range(count)]
        )
        config.update(id2label=dict(enumerate(names)), label2id={n: i for i, n in enumerate(names)})
    return config


def _renamed(layout: Layout, parsed: ParsedWeights) -> StateDict:
    state: StateDict = {}
    for ours, theirs in layout.keys(parsed.depths, parsed.variant).items():
        if (tensor := parsed.backbone.get(ours)) is None:
            continue
        if layout.reorders(ours, parsed.variant):
            tensor = layouts.to_unfold_order(tensor)
        official_detector = (
            layout is layouts.OFFICIAL and _has_pyramid(parsed) and parsed.variant == "v1"
        )
        if ours == "absolute_pos_embed" and tensor.ndim == 4 and not official_detector:
            tensor = tensor.flatten(2).transpose(1, 2)  # (1, C, H, W) -> (1, H*W, C)
        state.update(zip(theirs, tensor.chunk(len(theirs)), strict=True))
    for key in [key for key in state if key.endswith(".q_bias") and layout is layouts.TORCHVISION]:
        query, value = state.pop(key), state.pop(key.replace("q_bias", "v_bias"))
        state[key.replace("q_bias", "qkv.bias")] = torch.cat(
            [query, torch.zeros_like(value), value]
        )
    return state


def _buffers(layout: Layout, parsed: ParsedWeights) -> StateDict:
    """The buffers that the library computes from the window size, and also expects in a file."""
    if parsed.variant == "mixer" or layout in (layouts.TIMM, layouts.TRANSFORMERS):
        return {}
    buffers, v2, largest = {}, parsed.windows, arguments_for(parsed)["window_size"]
    torchvision = layout is layouts.TORCHVISION  # it has one window for all stages
    for stage, _, (attention,) in layout.block_keys(parsed.depths, "attn"):
        window = v2.used[stage] if v2 and not torchvision else largest
        index = _position_index(window)
        buffers[f"{attention}.relative_position_index"] = index.flatten() if torchvision else index
        if v2:
            buffers[f"{attention}.{COORDINATES}"] = coordinates(window, v2.pretrained[stage])
    return buffers


def _position_index(window: int) -> Tensor:
    """Each (query, key) pair's row in the bias table, a buffer that some libraries save."""
    side = 2 * window - 1
    cells = (torch.arange(window)[:, None] * side + torch.arange(window)).flatten()
    return cells[:, None] - cells[None, :] + side * side // 2


def _last_norm(parsed: ParsedWeights) -> StateDict:
    last = parsed.stages - 1
    if f"norm{last}.weight" in parsed.backbone:
        return {kind: parsed.backbone[f"norm{last}.{kind}"] for kind in ("weight", "bias")}
    return parsed.classifier_norm or _fresh_norm(parsed, last)


def _fresh_norm(parsed: ParsedWeights, stage: int) -> StateDict:
    like = parsed.backbone[f"stages.{stage}.blocks.0.norm1.weight"]
    return {"weight": torch.ones_like(like), "bias": torch.zeros_like(like)}


def _layer(name: str, tensors: StateDict) -> StateDict:
    return {f"{name}.{kind}": value for kind, value in tensors.items()}
