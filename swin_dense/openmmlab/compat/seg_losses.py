"""mmseg's cross-entropy and pixel accuracy, on labels that have ignored pixels."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from torch import Tensor

from . import repair, replace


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


@repair
def log_pixel_accuracy_without_waiting() -> None:
    """Without this, each head waits for the GPU twice a step, only to log `acc_seg`."""

    def without_waiting(upstream: Callable) -> Callable:
        @wraps(upstream)
        def accuracy(pred: Tensor, target: Tensor, *args: Any, **options: Any) -> Any:
            if args or options.keys() != {"ignore_index"} or options["ignore_index"] is None:
                return upstream(pred, target, *args, **options)
            labelled = target != options["ignore_index"]
            right = labelled & (pred.detach().max(dim=1).indices == target)
            eps = 2.0**-23  # as upstream, where a batch without labels scores 100
            return (100 * (right.sum() + eps) / (labelled.sum() + eps)).reshape(1)

        return accuracy

    replace("mmseg.models.losses.accuracy", "accuracy", without_waiting)
