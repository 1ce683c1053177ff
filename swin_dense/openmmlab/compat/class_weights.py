"""mmseg's cross-entropy with class weights, on labels that have ignored pixels."""

from functools import wraps
from importlib import import_module
from typing import Any

from torch import Tensor

from . import repair


@repair
def weigh_classes_around_ignored_pixels() -> None:
    """Without this, the label 255 is looked up among the class weights: an IndexError.

    The loss is divided by the labelled pixels' weights, as upstream means to. Unless
    `avg_non_ignore` is set, an ignored pixel counts as their mean, so that equal weights give the
    unweighted loss.
    """
    module = import_module("mmseg.models.losses.cross_entropy_loss")
    upstream = module.cross_entropy

    @wraps(upstream)
    def cross_entropy(pred: Tensor, label: Tensor, *args: Any, **options: Any) -> Tensor:
        weights, averages = options.get("class_weight"), options.get("reduction", "mean") == "mean"
        if weights is not None and averages and options.get("avg_factor") is None:
            labelled = label != options.get("ignore_index", -100)
            total = (weights.float()[label * labelled] * labelled).sum()
            if not options.get("avg_non_ignore"):
                total = total * label.numel() / labelled.sum().clamp(min=1)
            options["avg_factor"] = total
        return upstream(pred, label, *args, **options)

    vars(module)["cross_entropy"] = cross_entropy
