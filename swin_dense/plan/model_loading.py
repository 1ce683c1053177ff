"""Loading a whole model's weights, to test it or to fine-tune it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..backbone import SwinDense
from ..backbone.weights.layouts import COORDINATES
from ..backbone.weights.load_report import LoadReport, summarise
from ..backbone.weights.loading import Fit, check_values, fit_backbone
from ..backbone.weights.parsing import parse
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.files import StateDict
from ..config.families import FAMILIES
from ..errors import CheckpointError
from ..messages import option
from ..openmmlab.prompts import takes_prompt
from .class_layers import (
    class_dependent_layers,
    feeds_softmax,
    is_class_scores,
    match_classes,
    plain_name,
    with_known_rows,
)

logger = logging.getLogger("swin_dense")

_BACKBONE = "backbone."
_ANCHOR_LAYERS = ("rpn_head.rpn_cls.", "rpn_head.rpn_reg.")  # with outputs for each anchor
_TRAINING_HEADS = tuple(head for family in FAMILIES for head in family.training_heads)
_BY_NAME = "classes matched by name"
_OTHER_CONFIG = "Use the config that it was trained with."


@dataclass(frozen=True, repr=False)
class ModelReport(LoadReport):
    reset: tuple[str, ...]  # the keys in `fresh` that were left out because the classes differ


def load_model_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    *,
    fine_tune: bool,
    classes: Sequence[str] | None = None,
    quiet: bool = False,
) -> ModelReport:
    """Load a detector, segmentor or classifier, whoever saved it. `classes` are the model's.

    For testing, every weight must be there as it is. For fine-tuning, the backbone is adapted,
    classes that the checkpoint knows by name take its weights, and other classes and absent layers
    keep the values they have, so initialise the model first. An error leaves it unchanged.
    """
    if takes_prompt(model):  # no weight belongs to a class
        checkpoint, classes = replace(checkpoint, classes=None), None
    if convert := getattr(model, "convert_weights", None):
        checkpoint = replace(checkpoint, state_dict=convert(checkpoint.state_dict, checkpoint.path))
    own, name = model.state_dict(), str(checkpoint.path)
    layout, fit = _in_our_names(checkpoint, getattr(model, "backbone", None))
    check_values({key: value for key, value in fit.tensors.items() if key in own}, name)
    tensors = {key: fit.tensors[key] for key in own if key in fit.tensors}
    missing = [key for key in own if key not in tensors and "num_batches_tracked" not in key]
    misfits = [key for key in tensors if tensors[key].shape != own[key].shape]
    for key in [key for key in misfits if fine_tune and key.startswith(_ANCHOR_LAYERS)]:
        if tensors[key].shape[1:] == own[key].shape[1:]:  # another number of anchors: start afresh
            del tensors[key]
            misfits.remove(key)
            missing.append(key)
    if not tensors:
        raise CheckpointError(f"{name} shares no layer with the model. {_OTHER_CONFIG}")

    counts = {len(names) for names in (checkpoint.classes, classes) if names}
    recounted = len(counts) > 1 or any(is_class_scores(key.rpartition(".")[0]) for key in misfits)
    resized = [key for key in misfits if recounted and _differs_in_outputs(key, tensors, own)]
    for key in misfits:
        if key not in resized:
            raise CheckpointError(
                f"{name} is from another model: {key} is {tuple(tensors[key].shape)} there and "
                f"{tuple(own[key].shape)} here. {_OTHER_CONFIG}"
            )
    reset, adapted = [], dict(fit.adapted)
    matches = match_classes(checkpoint.classes or (), classes or ())
    if fine_tune and (resized or _differing_classes(checkpoint.classes, classes)):
        anchors = class_dependent_layers(model)
        layers = {*anchors, *(key.rpartition(".")[0] for key in resized)}
        for key in [key for key in tensors if key.rpartition(".")[0] in layers]:
            layer, kept = key.rpartition(".")[0], None
            if matches and layer in anchors:
                sizes = len(checkpoint.classes or ()), len(classes or ())
                softmax = feeds_softmax(layer, own.get(f"{layer}.bias"))
                kept = with_known_rows(
                    key, own[key], tensors[key], anchors[layer], matches, sizes, softmax
                )
            if kept is None:
                reset.append(key)
            else:
                tensors[key], adapted[key] = kept, _BY_NAME
    elif not fine_tune:
        _check_complete(name, missing, own, fit.adapted)
        _check_classes(checkpoint, classes, resized)

    report = ModelReport(
        source=name,
        layout=layout,
        loaded=tuple(key for key in tensors if key not in reset and key not in adapted),
        adapted=adapted,
        fresh=tuple(key for key in own if key in missing or key in reset),
        unused=(*fit.unused, *(key for key in fit.tensors if key not in own)),
        reset=tuple(reset),
    )
    own.update({key: tensor for key, tensor in tensors.items() if key not in reset})
    model.load_state_dict(own)
    if not quiet:
        _log(report, own, fit)
    if _BY_NAME in adapted.values() and not quiet:
        _log_known_classes(name, classes or (), matches)
    return report


def _in_our_names(checkpoint: Checkpoint, backbone: Any) -> tuple[str, Fit]:
    if not isinstance(backbone, SwinDense):
        tensors = {key.removeprefix("module."): v for key, v in checkpoint.state_dict.items()}
        return "the model's own", Fit(tensors, {}, [])
    name = str(checkpoint.path)
    parsed = parse(checkpoint.state_dict, name, checkpoint.path)
    fit = fit_backbone(parsed, backbone, name)
    return parsed.layout.name, Fit(
        tensors={_BACKBONE + key: value for key, value in fit.tensors.items()} | parsed.heads,
        adapted={_BACKBONE + key: change for key, change in fit.adapted.items()},
        unused=[_BACKBONE + key for key in fit.unused],
    )


def _differs_in_outputs(key: str, tensors: StateDict, own: StateDict) -> bool:
    """Whether a head's layer differs only in its number of outputs.

    A hidden layer of another width also passes, but the layer after it does not.
    """
    in_head = not key.startswith((_BACKBONE, "neck.", "rpn_head."))
    return in_head and tensors[key].shape[1:] == own[key].shape[1:]


def _check_complete(name: str, missing: list[str], own: StateDict, adapted: dict[str, str]) -> None:
    absent = summarise(missing, among=(key for key in own if "num_batches_tracked" not in key))
    if missing and absent not in _TRAINING_HEADS:
        raise CheckpointError(
            f"{name} is missing weights for {absent}, so the model would run with random ones. "
            f"{_OTHER_CONFIG} To train the missing layers, use {option('load_from')}."
        )
    for key, change in adapted.items():
        if key.endswith(COORDINATES):  # V2 is made to be tested at other windows too
            continue
        raise CheckpointError(
            f"{name} is from another model: {key} would have to be {change}, which changes the "
            f"predictions. {_OTHER_CONFIG}"
        )


def _check_classes(
    checkpoint: Checkpoint, classes: Sequence[str] | None, resized: list[str]
) -> None:
    theirs = checkpoint.classes
    remedy = f"Test it on its own classes, or fine-tune it on these with {option('load_from')}."
    if resized:
        counts = f" ({len(theirs)}, not {len(classes)})" if theirs and classes else ""
        raise CheckpointError(
            f"{checkpoint.path} was trained on another number of classes{counts}: "
            f"{summarise(resized)} do not fit. {remedy}"
        )
    differing = _differing_classes(theirs, classes)
    if not differing:
        return
    detail = "{} has class {!r} where the model has {!r}".format(checkpoint.path, *differing[0])
    # Other names in the same places may be translations, or ImageNet's ids. Moved ones are not.
    if {plain_name(a) for a, _ in differing} & {plain_name(b) for _, b in differing}:
        raise CheckpointError(f"{detail}: the classes are in another order. {remedy}")
    logger.warning("%s (%d names differ). They are matched by position.", detail, len(differing))


def _differing_classes(
    theirs: Sequence[str] | None, ours: Sequence[str] | None
) -> list[tuple[str, str]]:
    pairs = zip(theirs or (), ours or (), strict=False)
    return [(a, b) for a, b in pairs if plain_name(a) != plain_name(b)]


def _log(report: ModelReport, own: StateDict, fit: Fit) -> None:
    logger.info("%s", report)
    if report.reset:
        logger.warning(
            "%s was trained on other classes, so these layers are reset: %s.",
            report.source,
            summarise(report.reset, limit=20),
        )
    counted = [key for key in own if "num_batches_tracked" not in key]
    if absent := [key for key in report.fresh if key not in report.reset]:
        logger.warning(
            "%s has no weights for %s, which start fresh.",
            report.source,
            summarise(absent, among=counted),
        )
    if spare := [
        key for key in fit.tensors if key not in own and not key.startswith(_TRAINING_HEADS)
    ]:
        logger.warning(
            "%s also holds %s, which the model lacks.",
            report.source,
            summarise(spare, among=fit.tensors),
        )


def _log_known_classes(source: str, classes: Sequence[str], matches: dict[int, int]) -> None:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    known = listed([classes[index] for index in matches])
    new = listed([name for index, name in enumerate(classes) if index not in matches])
    fresh = f" These start fresh: {new}." if new else ""
    logger.info("These classes keep their weights from %s: %s.%s", source, known, fresh)
