"""Loading weights in any layout into a backbone. All of them are checked before any is loaded."""

import logging
import os
import re
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.files import StateDict, read_file, tensors_in
from ...checkpoints.sources import find_checkpoint
from ...errors import WeightsError
from ...messages import option
from .adaptation import adapt, embedding_as_grid
from .architecture import Architecture
from .layouts import COORDINATES, NATIVE, OPENMMLAB
from .load_report import LoadReport, summarise
from .parsing import ParsedWeights, parse, parse_if_swin
from .pretrained_windows import HINT, coordinates

logger = logging.getLogger("swin_dense")

_DENSE_HEADS = ("neck", "_head", "_heads")
_VARIANT_NAMES = {"v1": "Swin V1", "v2": "Swin V2", "mixer": "Swin-Mixer"}
_OUTPUT_NORM = re.compile(r"norm\d+\.")
# The argument that adds or removes a layer, by the end of its keys.
_SWITCHES = {
    "absolute_pos_embed": "use_abs_pos_embed",
    "attn.qkv.bias": "qkv_bias",
    "attn.q_bias": "qkv_bias",
    "patch_embed.norm.bias": "patch_norm",
}


class Loadable(nn.Module):
    """The base class of `SwinDense`: what loading needs to know of the backbone."""

    variant: str
    depths: tuple[int, ...]
    window_size: int  # the largest of `window_sizes`
    window_sizes: tuple[int, ...]
    shift_small_maps: bool
    given_pretrained_windows: tuple[int, ...]  # V2's, for each stage; 0 leaves it to the weights
    feeds_classifier: bool  # if so, a classifier's last norm becomes the last output norm
    absolute_pos_embed: nn.Parameter | None


@dataclass(frozen=True)
class Fit:
    """The weights as they will be loaded into one backbone."""

    tensors: StateDict  # in the model's shapes
    adapted: dict[str, str]
    unused: list[str]


def load_weights(net: nn.Module, source: str | os.PathLike[str] | Mapping[str, Any]) -> LoadReport:
    """Load a Swin's weights into `net`, a `SwinDense`, and report what happened.

    `source` is a file, a folder, a hub id, a URL or a state dict, in our own layout or that of the
    official repositories, OpenMMLab, timm, torchvision or transformers. Bias tables, the position
    embedding and the stem are adapted to `net`. Weights that do not fit raise `WeightsError` and
    leave `net` as it was.
    """
    if not isinstance(net, Loadable):
        raise WeightsError(
            f"load_weights takes a SwinDense, not a {type(net).__name__}. "
            "For a detector or a wrapped model, pass the backbone inside it."
        )
    if isinstance(source, Mapping):
        name, path, content = "the state dict", None, source
    elif isinstance(source, (str, os.PathLike)):
        name, path = os.fspath(source), find_checkpoint(source)
        content = read_file(path)
    else:
        raise WeightsError(
            f"Weights come from a path, a hub id, a URL or a state dict, not a "
            f"{type(source).__name__}. For a model, pass its state_dict()."
        )
    parsed = parse(tensors_in(content, name), name, path)
    fit = fit_backbone(parsed, net, name)
    net.load_state_dict(fit.tensors, strict=False)

    classifier = [f"{parsed.layout.classifier}.{kind}" for kind in parsed.classifier]
    report = LoadReport(
        source=name,
        layout=parsed.layout.name,
        loaded=tuple(key for key in fit.tensors if key not in fit.adapted),
        adapted=fit.adapted,
        fresh=tuple(key for key in net.state_dict() if key not in fit.tensors),
        unused=(*fit.unused, *classifier, *parsed.others),
    )
    logger.info("%s", report)
    parts = dict.fromkeys(key.partition(".")[0] for key in parsed.others)
    if heads := [part for part in parts if part.endswith(_DENSE_HEADS)]:
        logger.warning(
            "%s holds a whole model: only its backbone is loaded, and its heads (%s) are dropped. "
            "To start from all of it, use %s (load_from in a config).",
            name,
            ", ".join(heads),
            option("load_from"),
        )
    return report


def remap_in_place(state_dict: MutableMapping[str, Any], prefix: str, net: Loadable) -> None:
    """Give the keys under `prefix` our names and order, for `_load_from_state_dict`.

    Nothing is resized, and what has no place in the backbone `net` stays, so that torch reports
    misfits as it does for any module.
    """
    theirs = {
        key.removeprefix(prefix): value
        for key, value in state_dict.items()
        if key.startswith(prefix) and isinstance(value, Tensor)
    }
    parsed = parse_if_swin(theirs, "the state dict", variant=net.variant)
    if parsed is None:
        return
    _check_variant(parsed, net, "the state dict")
    _warn_of_other_features(parsed, net, "The state dict")
    ours = parsed.backbone | parsed.unknown_in_blocks | parsed.others
    # Our own keys without the tables are only a part of a state dict, as strict=False allows.
    if parsed.windows or (parsed.variant == "v2" and parsed.layout is not NATIVE):
        device = next(iter(theirs.values())).device  # assign=True takes tensors where they lie
        tables = _coordinates_for(net, parsed, "the state dict")
        ours |= {key: table.to(device) for key, table in tables.items()}
    if "absolute_pos_embed" in ours and net.absolute_pos_embed is not None:
        shape = net.absolute_pos_embed.shape
        ours["absolute_pos_embed"] = embedding_as_grid(ours["absolute_pos_embed"], shape)
    ours |= {f"{parsed.layout.classifier}.{k}": v for k, v in parsed.classifier.items()}
    if not any(key.startswith("norm") for key in parsed.backbone):
        # A classifier's last norm is kept only if there are no output norms. transformers'
        # SwinBackbone saves both, and never uses the first.
        norm = parsed.layout.classifier_norm
        if net.feeds_classifier and parsed.layout is OPENMMLAB:  # mmpretrain's older name for it
            norm = f"norm{parsed.stages - 1}"
        ours |= {f"{norm}.{kind}": value for kind, value in parsed.classifier_norm.items()}
    for key in theirs:
        del state_dict[prefix + key]
    state_dict.update({prefix + key: value for key, value in ours.items()})


def backbone_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """The arguments of SwinDense that weights without a config imply."""
    name = str(checkpoint.path)
    parsed = parse(checkpoint.state_dict, name, checkpoint.path)
    check_whole(parsed, name)
    if parsed.variant == "v2" and not parsed.windows:
        raise WeightsError(
            f"{name} holds Swin V2 weights, and does not say which windows they are for. Give a "
            f"config whose backbone has `window_size` and `pretrained_window_sizes`. {HINT}"
        )
    return arguments_for(parsed)


def arguments_for(parsed: ParsedWeights) -> dict[str, Any]:
    tensors, size = parsed.backbone, Architecture.of(parsed.backbone, parsed.variant)
    biases = ("attn.qkv.bias", "attn.q_bias", "spatial_mlp.bias")
    _, in_channels, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    normed = [i for i in range(parsed.stages) if f"norm{i}.weight" in tensors]
    arguments = dict(
        variant=parsed.variant,
        embed_dims=size.width,
        depths=size.depths,
        num_heads=size.heads,
        window_size=size.window,
        out_indices=normed if len(normed) > 1 else None,
        in_channels=in_channels,
        patch_size=patch_size,
        mlp_ratio=len(tensors["stages.0.blocks.0.mlp.fc1.weight"]) / size.width,
        qkv_bias=any(f"stages.0.blocks.0.{bias}" in tensors for bias in biases),
        patch_norm="patch_embed.norm.weight" in tensors,
    )
    if windows := parsed.windows:
        arguments.update(window_size=max(windows.used), pretrained_window_sizes=windows.pretrained)
    if (embedding := tensors.get("absolute_pos_embed")) is not None:
        side = round(embedding.shape[1] ** 0.5)
        grid = embedding.shape[2:] if embedding.ndim == 4 else (side, side)
        arguments.update(use_abs_pos_embed=True, pretrain_img_size=[n * patch_size for n in grid])
    return arguments


def fit_backbone(parsed: ParsedWeights, net: Loadable, name: str) -> Fit:
    """Only output norms and the position embedding may be absent; any other misfit is an error.

    A classifier's last norm goes into a `net` that feeds one. The dense recipes leave it out.
    """
    own, theirs, unused = net.state_dict(), dict(parsed.backbone), []
    last_norm = {f"norm{parsed.stages - 1}.{k}": v for k, v in parsed.classifier_norm.items()}
    if net.feeds_classifier:
        theirs = last_norm | theirs
    else:
        unused += [f"{parsed.layout.classifier_norm}.{kind}" for kind in parsed.classifier_norm]
    _check_variant(parsed, net, name)
    model = Architecture.of(own, net.variant)
    _check_size(Architecture.of(theirs, net.variant), model, name)
    unused += [key for key in theirs if key not in own and _is_dispensable(key, len(model.depths))]
    _check_nothing_missing(theirs, [key for key in own if not key.endswith(COORDINATES)], name)
    _check_nothing_extra([key for key in theirs if key not in own and key not in unused], name)
    _check_no_unknown_layers(parsed, name)

    tensors, adapted = {}, {}
    for key in filter(theirs.__contains__, own):
        tensor, shape = theirs[key], own[key].shape
        if not tensor.is_floating_point():
            raise WeightsError(
                f"{name} is quantised: {key} holds {tensor.dtype}. Use the model's float weights."
            )
        if key == "absolute_pos_embed":
            tensor = embedding_as_grid(tensor, shape)
        if tensor.shape != shape:
            adaptation = adapt(key, tensor, shape)
            if adaptation is None:
                raise WeightsError(
                    f"{name} does not fit the model: {key} is {tuple(tensor.shape)} there and "
                    f"{tuple(shape)} here. Build the model with the settings it was trained with."
                )
            tensor, adapted[key] = adaptation
        tensors[key] = tensor
    check_values(tensors, name)
    _warn_of_other_features(parsed, net, name)
    if net.variant == "v2":
        tables = _coordinates_for(net, parsed, name)
        tensors |= tables
        if parsed.windows and (window := max(parsed.windows.used)) != net.window_size:
            adapted |= dict.fromkeys(tables, f"redrawn from window {window} to {net.window_size}")
    return Fit(tensors, adapted, unused)


def check_whole(parsed: ParsedWeights, name: str) -> None:
    """Refuse a backbone with gaps, where there is no model to compare it with."""
    depths = [max(depth, 1) for depth in parsed.depths]
    optional: tuple[str, ...] = ("absolute_pos_embed", "qkv.bias", "_bias", "reduction.bias")
    if "patch_embed.norm.weight" not in parsed.backbone:  # patch_norm=False
        optional += (".norm.weight", ".norm.bias")
    needed = [
        key
        for key in NATIVE.keys(depths, parsed.variant)
        if not key.endswith(optional) and not key.startswith(f"stages.{len(depths) - 1}.down")
    ]
    outputs = {key.partition(".")[0] for key in parsed.backbone if _OUTPUT_NORM.match(key)}
    needed += [f"{norm}.{kind}" for norm in sorted(outputs) for kind in ("weight", "bias")]
    _check_nothing_missing(parsed.backbone, needed, name)
    _check_no_unknown_layers(parsed, name)


def check_values(tensors: Mapping[str, Tensor], name: str) -> None:
    for key, tensor in tensors.items():
        if tensor.is_meta:
            raise WeightsError(f"{name} holds no values for {key}: it is on the meta device.")
        if tensor.is_floating_point() and not tensor.float().sum().isfinite():
            raise WeightsError(
                f"{name} holds NaN or infinite values in {key}, as a run that diverged leaves "
                "them. Use an earlier checkpoint."
            )


def _coordinates_for(net: Loadable, parsed: ParsedWeights, name: str) -> StateDict:
    """V2's tables for `net`'s window, scaled by the windows of the weights' pretraining."""
    given, windows = net.given_pretrained_windows, net.window_sizes
    if not parsed.windows and not all(given):
        raise WeightsError(
            f"{name} holds Swin V2 weights, and does not say which windows they were pretrained "
            f"with. Under others they would load, and give wrong features. Build the backbone with "
            f"pretrained_window_sizes. {HINT}"
        )
    found = parsed.windows.pretrained if parsed.windows else given
    if any(a and b and a != b for a, b in zip(found, given, strict=False)):
        raise WeightsError(
            f"{name} was pretrained with the windows {found}, and the backbone has "
            f"pretrained_window_sizes={given}. Give the weights' windows there."
        )
    blocks = NATIVE.block_keys(net.depths[: len(found)], f"attn.{COORDINATES}")
    return {
        key: coordinates(windows[stage], found[stage] or given[stage] or windows[stage])
        for stage, key, _ in blocks
    }


def _check_variant(parsed: ParsedWeights, net: Loadable, name: str) -> None:
    if parsed.variant != net.variant:
        raise WeightsError(
            f"{name} holds {_VARIANT_NAMES[parsed.variant]} weights, and the model is "
            f"{_VARIANT_NAMES[net.variant]}, whose blocks compute something else. "
            f'Build it with variant="{parsed.variant}", or use other weights.'
        )


def _warn_of_other_features(parsed: ParsedWeights, net: Loadable, name: str) -> None:
    """mmpretrain's classifiers have mmdet's keys, but only one output norm, and shift less."""
    norms = {key.partition(".")[0] for key in parsed.backbone if _OUTPUT_NORM.match(key)}
    is_classifier = norms == {f"norm{parsed.stages - 1}"} or (not norms and parsed.classifier)
    if parsed.layout is OPENMMLAB and is_classifier and parsed.stages > 1 and net.shift_small_maps:
        logger.warning(
            "%s looks like an mmpretrain classifier's weights. This backbone also shifts maps that "
            "fit in one window, which mmpretrain by default does not. That suits detection and "
            "segmentation, but at the classifier's own size it gives other features. For the same "
            "ones, build it with the `img_size` and `window_size` of its config.",
            name,
        )


def _check_size(theirs: Architecture, model: Architecture, name: str) -> None:
    """Refuses weights of another size. Blocks that are merely missing are reported later."""
    stages = len(model.depths)
    shared = replace(theirs, depths=theirs.depths[:stages], heads=theirs.heads[:stages])
    differs = (
        theirs.width not in (0, model.width)
        or any(a not in (0, b) for a, b in zip(shared.heads, model.heads, strict=False))
        or any(a > b for a, b in zip(shared.depths, model.depths, strict=False))
        or (theirs.size is not None and shared.depths != model.depths)
    )
    if differs:
        raise WeightsError(
            f"{name} holds weights of the wrong size: they are for {theirs}, and the model is "
            f"{model}. Use weights of the model's size, or build it with {theirs.arguments}."
        )
    if model.variant == "mixer" and theirs.window not in (0, model.window):
        raise WeightsError(
            f"{name} holds a Mixer with window {theirs.window}, whose weights fit no other. "
            f"Build it with window_size={theirs.window}, not {model.window}."
        )


def _is_dispensable(key: str, stages: int) -> bool:
    """True for the norm of an output that the model lacks, or a stage after its last."""
    if match := re.match(r"stages\.(\d+)\.(downsample)?", key):
        return int(match[1]) + bool(match[2]) >= stages
    return bool(_OUTPUT_NORM.match(key))


def _check_nothing_missing(theirs: StateDict, own: Collection[str], name: str) -> None:
    layers = {key.partition(".")[0] for key in theirs}
    missing = [
        key
        for key in own
        if key not in theirs
        and key != "absolute_pos_embed"
        and not (_OUTPUT_NORM.match(key) and key.partition(".")[0] not in layers)
    ]
    if missing:
        raise WeightsError(
            f"{name} is missing weights for {summarise(missing, among=own)}. "
            f"The file is incomplete, or from another model.{_switch_hint(missing, False)}"
        )


def _check_nothing_extra(extra: list[str], name: str) -> None:
    if extra:
        raise WeightsError(
            f"{name} was trained with layers that the model lacks: {', '.join(extra[:3])}"
            f"{', ...' * (len(extra) > 3)}.{_switch_hint(extra, True)}"
        )


def _check_no_unknown_layers(parsed: ParsedWeights, name: str) -> None:
    if parsed.unknown_in_blocks:
        raise WeightsError(
            f"{name} holds a variant of Swin, with layers that the original lacks: "
            f"{summarise(parsed.unknown_in_blocks)}. Its other weights would be wrong without them."
        )


def _switch_hint(keys: list[str], value: bool) -> str:
    for ending, argument in _SWITCHES.items():
        if keys[0].replace(".weight", ".bias").endswith(ending):
            return f" Was it trained with {argument}={value}?"
    return ""
