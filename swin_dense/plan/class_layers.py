"""The layers that have outputs for each class, and keeping those of the classes that stay."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from ..config.families import FAMILIES

_NAMES = "|".join(name for family in FAMILIES for name in family.class_layers)
_CLASS_SCORES = re.compile(rf"(?!rpn_head\.)(.*\.)?({_NAMES})")
_NEW_CLASS_ODDS = 0.01


def is_class_scores(layer: str) -> bool:
    return bool(_CLASS_SCORES.fullmatch(layer))


def class_dependent_layers(model: nn.Module) -> dict[str, int]:
    """Each such layer, with the number of anchors that it repeats its classes for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {}
    for name, module in modules.items():
        owner, _, own_name = re.sub(r"\.\d+$", "", name).rpartition(".")
        head = modules[owner]
        per_class = (
            is_class_scores(name)
            or (own_name == "fc_reg" and not getattr(head, "reg_class_agnostic", True))
            # HTC's semantic head has no such attribute: its classes are not the detector's.
            or (own_name == "conv_logits" and not getattr(head, "class_agnostic", True))
        )
        if per_class and hasattr(module, "weight"):
            layers[name] = getattr(head, "num_base_priors", 1)
    return layers


def feeds_softmax(layer: str, fresh_bias: Tensor | None) -> bool:
    """Whether these are competing class scores. Independent ones start with a low bias anyway."""
    return is_class_scores(layer) and fresh_bias is not None and float(fresh_bias.mean()) > -1


def plain_name(name: str) -> str:
    """OpenMMLab has spelt classes "traffic_light" and "traffic light", "bed " and "bed"."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def match_classes(theirs: Sequence[str], ours: Sequence[str]) -> dict[int, int]:
    """Our index -> theirs, by name. A name that fits several of theirs is matched to none."""
    spellings: list[Callable[[str], Iterable[str]]] = [
        lambda name: map(plain_name, name.split(",")),  # ImageNet's "tabby, tabby cat"
        lambda name: [plain_name(name)],
        lambda name: [name],
    ]
    known: dict[str, int | None] = {}
    for spell in spellings:  # a stricter spelling overrides
        pairs = {(spelt, index) for index, name in enumerate(theirs) for spelt in spell(name)}
        counts = Counter(spelt for spelt, _ in pairs)
        known |= {spelt: index if counts[spelt] == 1 else None for spelt, index in pairs}
    found = (known.get(name, known.get(plain_name(name))) for name in ours)
    return {
        index: their_index for index, their_index in enumerate(found) if their_index is not None
    }


def with_known_rows(
    key: str,
    fresh: Tensor,
    trained: Tensor,
    anchors: int,
    matches: dict[int, int],
    classes: tuple[int, int],
    softmax: bool,
) -> Tensor | None:
    """`fresh`, with `trained`'s rows for the matched classes. `classes` counts theirs and ours.

    Rows run by anchor, then by class, then by box coordinate. Rows after the last class, such as
    the background's, are kept too. None if the layer has no row for each class.

    In a `softmax`, a new class starts at a hundredth of the odds of the background, or else of the
    known classes' mean, so that it takes nothing from them until it is trained.
    """
    coordinates = 4 if key.rpartition(".")[0].endswith("fc_reg") else 1
    if len(fresh) % (anchors * coordinates) or len(trained) % (anchors * coordinates):
        return None
    ours = fresh.clone().unflatten(0, (anchors, -1, coordinates))
    theirs = trained.to(fresh).unflatten(0, (anchors, -1, coordinates))
    extra = ours.shape[1] - classes[1]
    if extra < 0 or theirs.shape[1] < classes[0] + extra:
        return None
    rows = matches | {-row: -row for row in range(1, extra + 1)}
    if softmax:
        usual = theirs[:, -1:] if extra else theirs[:, list(rows.values())].mean(1, keepdim=True)
        ours[:] = usual + math.log(_NEW_CLASS_ODDS) * key.endswith(".bias")
    ours[:, list(rows)] = theirs[:, list(rows.values())]
    return ours.flatten(0, 2)
