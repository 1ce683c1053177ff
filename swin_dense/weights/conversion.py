"""Rewriting weights for another library."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import CheckpointError, ConfigError
from ..outputs import atomic_file
from . import layouts
from .checkpoint import Checkpoint, read_checkpoint
from .files import StateDict
from .fitting import check_whole
from .folders import HUB_FILES, SUFFIXES
from .heads import heads_of
from .parsing import ParsedWeights, parse
from .plain import to_plain
from .writing import WRITABLE, backbone_in, has_pyramid, transformers_config

logger = logging.getLogger("swin_dense")

_LIBRARY_OF_TASK = {"detection": "mmdet", "segmentation": "mmseg"}


def convert(source: str, out: Path, target: str) -> Path:
    """Write `source` for `target`: one of the five layouts, or mmdet or mmseg for a whole model.

    For transformers, an `out` that is not a weights file's name is a folder for `from_pretrained`.
    Returns the weights file that was written.
    """
    is_folder = out.is_dir() or out.suffix not in SUFFIXES
    if is_folder and target != "transformers":
        raise ConfigError(f"{out} must name a file that ends in .pth or .safetensors.")
    path = out / HUB_FILES[0] if is_folder else out
    checkpoint = read_checkpoint(source)
    if path.exists() and path.samefile(checkpoint.path):
        raise ConfigError(f"{path} is the source itself. Write the result to another file.")
    if (out / "config.json").exists() and out.samefile(checkpoint.path.parent):
        raise ConfigError(f"{out} holds the source's config.json. Write to another folder.")
    parsed = parse(checkpoint.state_dict, source)
    check_whole(parsed, source)

    layout = WRITABLE.get(target, layouts.OPENMMLAB)
    _check_expressible(parsed, layout, source)
    state = backbone_in(layout, parsed)
    meta: dict[str, Any] = {}
    if target in WRITABLE:
        _warn_of_losses(checkpoint, parsed, layout)
    else:
        state |= _heads_for(target, checkpoint, parsed)
        meta = _meta_of(checkpoint)
    _save(path, state, layout, meta)
    if is_folder:
        config = transformers_config(parsed, checkpoint.classes)
        with atomic_file(out / "config.json") as file:
            file.write(json.dumps(config, indent=2).encode())
    return path


def _check_expressible(parsed: ParsedWeights, layout: layouts.Layout, source: str) -> None:
    if "absolute_pos_embed" in parsed.backbone and layout in (layouts.TIMM, layouts.TORCHVISION):
        raise CheckpointError(
            f"{source} has an absolute position embedding, and {layout.name}'s Swin has none. "
            "Convert it to official, openmmlab or transformers."
        )
    merges_bare = "stages.0.downsample.norm.weight" not in parsed.backbone and parsed.stages > 1
    if merges_bare and layout is not layouts.OPENMMLAB:
        raise CheckpointError(
            f"{source} was trained with patch_norm=False, and only OpenMMLab's Swin can merge "
            "patches without a norm. Convert it to openmmlab."
        )


def _warn_of_losses(checkpoint: Checkpoint, parsed: ParsedWeights, layout: layouts.Layout) -> None:
    if library := _LIBRARY_OF_TASK.get(checkpoint.task or ""):
        logger.warning("Only the backbone is written. --to %s keeps the heads too.", library)
    if has_pyramid(parsed) and layout in (layouts.TIMM, layouts.TORCHVISION):
        logger.warning(
            "%s's Swin has no output norms but the last, so they are left out.", layout.name
        )


def _heads_for(library: str, checkpoint: Checkpoint, parsed: ParsedWeights) -> StateDict:
    suited = _LIBRARY_OF_TASK.get(checkpoint.task or "")
    if suited is None:
        logger.warning("%s has no dense heads, so only the backbone is written.", checkpoint.path)
        return {}
    if suited != library:
        raise CheckpointError(
            f"{checkpoint.path} is a {checkpoint.task} model, which {library} cannot run. "
            f"Use --to {suited}, or --to openmmlab for the backbone alone."
        )
    return heads_of(parsed)


def _meta_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `init_detector` and `init_model` read: the class names and their colours."""
    if checkpoint.classes is None:
        return {}
    recorded = checkpoint.meta.get("dataset_meta") or {}
    palette = to_plain(recorded.get("palette", checkpoint.meta.get("PALETTE")))
    if not palette:  # mmseg cannot draw without one
        palette = np.random.default_rng(0).integers(256, size=(len(checkpoint.classes), 3)).tolist()
    return {"dataset_meta": {"classes": tuple(checkpoint.classes), "palette": palette}}


def _save(path: Path, state: StateDict, layout: layouts.Layout, meta: dict[str, Any]) -> None:
    # Slices of one tensor would drag all of it into the file, and safetensors refuses them.
    state = {key: v.clone(memory_format=torch.contiguous_format) for key, v in state.items()}
    with atomic_file(path) as file:
        if path.suffix == ".safetensors":
            import safetensors.torch

            file.write(safetensors.torch.save(state, metadata={"format": "pt"}))
        elif layout is layouts.OPENMMLAB:
            torch.save({"state_dict": state, "meta": meta}, file)
        elif layout is layouts.OFFICIAL:
            torch.save({"model": state}, file)
        else:
            torch.save(state, file)
