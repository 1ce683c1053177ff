"""Giving class names to a detector that takes text: ours, or mmdet's Grounding DINO and GLIP."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import ConfigError


def takes_prompt(model: Any) -> bool:
    return hasattr(getattr(model, "module", model), "language_model")


def set_prompt(model: Any, names: Sequence[str]) -> None:
    """From now on, a sample without a text of its own gets `names`. Other models are left alone.

    The names go in where every path meets, so tiles, videos and test-time augmentation have them.
    """
    if not (names and takes_prompt(model)):
        return
    network = getattr(model, "module", model)
    _require_room(network, names)
    network.data_preprocessor.register_forward_hook(partial(_add_prompt, tuple(names)))


def _add_prompt(names: tuple[str, ...], _: Any, __: Any, batch: dict) -> None:
    for sample in batch.get("data_samples") or ():
        if "text" not in sample:  # with `custom_entities`, mmdet needs no nltk to find the names
            sample.set_metainfo(dict(text=names, custom_entities=True))


def _require_room(network: Any, names: Sequence[str]) -> None:
    """mmdet's own text encoder cuts a long prompt short, and so loses the last classes."""
    encoder = network.language_model
    if not hasattr(encoder, "tokenizer") or (network.test_cfg or {}).get("chunked_size", 0) > 0:
        return
    length = len(network.get_tokens_and_prompts(tuple(names), True)[0].input_ids[0])
    if length > encoder.max_tokens:
        raise ConfigError(
            f"The names of the {len(names)} classes make {length} tokens, and mmdet's "
            f"{type(network).__name__} reads {encoder.max_tokens}. grounding_dino_swin_t_coco "
            "takes any number."
        )
