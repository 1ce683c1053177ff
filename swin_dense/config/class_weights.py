"""Weights that make a loss attend to rare classes."""

from collections.abc import Sequence

import numpy as np
from mmengine.config import Config

from ..errors import ConfigError
from ..messages import option
from .walk import as_list, nodes, type_name

_MOST = 10  # times the commonest class's weight


def balance_classes(cfg: Config, counts: Sequence[int]) -> list[float]:
    """Weigh each class by the inverse square root of its count, keeping the loss's scale."""
    shares = np.array(counts) / max(1, sum(counts))
    weights = np.sqrt(shares.max() / np.where(shares > 0, shares, shares.max())).clip(max=_MOST)
    rounded = (weights / (shares @ weights)).round(3).tolist()

    losses: list[tuple[dict, list[float]]] = [(cfg.model.head, [])] if "head" in cfg.model else []
    for head in nodes(cfg.model):
        if head is cfg.model.get("rpn_head"):
            continue
        losses += [(loss, []) for loss in as_list(head.get("loss_decode")) if _is_softmax(loss)]
        if _is_softmax(loss := head.get("loss_cls") or {}):
            losses.append((loss, (loss.get("class_weight") or [1.0])[-1:]))  # and the background
    if not losses:
        raise ConfigError(
            f"{option('class_weights')} needs a softmax cross-entropy, and "
            f"{type_name(cfg.model)} has none. A focal loss favours hard classes by itself."
        )
    for loss, background in losses:
        loss["class_weight"] = [*rounded, *background]
    return rounded


def _is_softmax(loss: dict) -> bool:
    return type_name(loss) == "CrossEntropyLoss" and not loss.get("use_sigmoid")
