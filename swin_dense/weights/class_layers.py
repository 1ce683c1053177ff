"""The layers of a head that have outputs for each class."""

import re

from torch import nn

_CLASS_SCORES = re.compile(
    r"(?!rpn_head\.)(.*\.)?(head\.fc|conv_seg|\w+_cls(\.\d+)?|cls_embed|cls_branches\.\d+|"
    r"label_embedding)"
)


def is_class_scores(layer: str) -> bool:
    return bool(_CLASS_SCORES.fullmatch(layer))


def class_dependent_layers(model: nn.Module) -> list[str]:
    """The layers that have outputs for each class."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = []
    for name, module in modules.items():
        owner, _, own_name = name.rpartition(".")
        head = modules[owner]
        per_class = (
            is_class_scores(name)
            or (own_name == "fc_reg" and not getattr(head, "reg_class_agnostic", True))
            # HTC's semantic head has no such attribute: its classes are not the detector's.
            or (own_name == "conv_logits" and not getattr(head, "class_agnostic", True))
        )
        if per_class and hasattr(module, "weight"):
            layers.append(name)
    return layers
