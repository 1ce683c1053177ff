"""Grounding DINO's weights as transformers and mmdet save them, and the vocabulary beside them."""

import json
import re
from pathlib import Path

import torch
from torch import Tensor

from ..errors import WeightsError
from .downloads import VOCABULARY_FILES
from .files import StateDict

TOKEN_BYTES = 32  # BERT's longest token has 18

_VOCABULARY = "language_model.vocabulary"
_BERT = r"^(model\.text_backbone|language_model\.language_backbone\.body\.model)\."
_ENCODER, _DECODER = r"^model\.encoder\.layers\.(\d+)\.", r"^model\.decoder\.layers\.(\d+)\."
# Each row names a group of layers, and gives our name for it and our names for what it holds.
_RENAMES: tuple[tuple[str, str, dict[str, str]], ...] = (
    (_BERT + r"embeddings\.", "language_model.", {"LayerNorm": "norm"}),
    (
        _BERT + r"encoder\.layer\.(\d+)\.",
        r"language_model.layers.\2.",
        {
            "attention.self": "self_attn",
            "attention.output.dense": "self_attn.out_proj",
            "attention.output.LayerNorm": "norm1",
            "intermediate.dense": "linear1",
            "output.dense": "linear2",
            "output.LayerNorm": "norm2",
        },
    ),
    (r"^model\.input_proj_vision\.([012])\.", r"neck.convs.\1.", {"0": "conv", "1": "gn"}),
    (r"^model\.input_proj_vision\.3\.", "neck.extra_convs.0.", {"0": "conv", "1": "gn"}),
    (
        _ENCODER + r"deformable_layer\.",
        r"encoder.layers.\1.",
        {
            "self_attn_layer_norm": "norms.0",
            "fc1": "ffn.layers.0.0",
            "fc2": "ffn.layers.1",
            "final_layer_norm": "norms.1",
        },
    ),
    (
        _ENCODER + r"text_enhancer_layer\.",
        r"encoder.text_layers.\1.",
        {
            "self_attn": "self_attn.attn",
            "layer_norm_before": "norms.0",
            "fc1": "ffn.layers.0.0",
            "fc2": "ffn.layers.1",
            "layer_norm_after": "norms.1",
        },
    ),
    (
        _ENCODER + r"fusion_layer\.",
        r"encoder.fusion_layers.\1.",
        {
            "vision_param": "gamma_v",
            "text_param": "gamma_l",
            "layer_norm_vision": "layer_norm_v",
            "layer_norm_text": "layer_norm_l",
            "attn.vision_proj": "attn.v_proj",
            "attn.text_proj": "attn.l_proj",
            "attn.values_vision_proj": "attn.values_v_proj",
            "attn.values_text_proj": "attn.values_l_proj",
            "attn.out_vision_proj": "attn.out_v_proj",
            "attn.out_text_proj": "attn.out_l_proj",
        },
    ),
    (
        _DECODER,
        r"decoder.layers.\1.",
        {
            "self_attn": "self_attn.attn",
            "self_attn_layer_norm": "norms.0",
            "encoder_attn_text": "cross_attn_text.attn",
            "encoder_attn_text_layer_norm": "norms.1",
            "encoder_attn": "cross_attn",
            "encoder_attn_layer_norm": "norms.2",
            "fc1": "ffn.layers.0.0",
            "fc2": "ffn.layers.1",
            "final_layer_norm": "norms.3",
        },
    ),
    (
        r"^model\.(?!backbone\.)",
        "",
        {
            "text_projection": "text_feat_map",
            "query_position_embeddings": "query_embedding",
            "enc_output": "memory_trans_fc",
            "enc_output_norm": "memory_trans_norm",
            "decoder.layer_norm": "decoder.norm",
            "decoder.reference_points_head": "decoder.ref_point_head",
        },
    ),
)
_NEVER_USED = re.compile(_BERT + r"(pooler\.|embeddings\.position_ids)|.*\.swin\.layernorm\.")
_BOX_LAYERS = re.compile(r"(model\.(decoder\.|encoder_output_))?bbox_embed\.")
_PROJECTIONS = ("query", "key", "value")


def convert_weights(state: StateDict, path: Path, own: StateDict) -> StateDict:
    """Rename all but the backbone, which has its own reader. `own` is the model's state dict.

    Our own checkpoints, and files of other models, come back as they are.
    """
    if not any(re.match(_BERT, key) for key in state):
        return state
    if any(re.search(r"(class_embed|cls_branches)\.0\.bias", key) for key in state):
        raise WeightsError(
            f"{path} holds MM Grounding DINO, which scores classes in another way than Grounding "
            "DINO. Use it with mmdet's own config for it."
        )
    kept = (key for key in state if not (_NEVER_USED.match(key) or _BOX_LAYERS.match(key)))
    converted = _join_projections({_our_name(key): state[key] for key in kept})
    converted |= _box_layers(state, own)
    converted[_VOCABULARY] = _read_vocabulary(path, len(own[_VOCABULARY]))
    # Only fine-tuning has these: the scale of the logits starts at 1, and the denoising labels.
    for key, fresh in own.items():
        if key.endswith("log_scale"):
            converted.setdefault(key, torch.zeros_like(fresh))
        elif key.startswith("dn_query_generator."):
            converted[key] = fresh
    return converted


def _our_name(key: str) -> str:
    for pattern, prefix, layers in _RENAMES:
        if not (match := re.match(pattern, key)):
            continue
        rest = key[match.end() :]
        for theirs, ours in layers.items():
            if f"{rest}.".startswith(f"{theirs}."):
                return match.expand(prefix) + ours + rest.removeprefix(theirs)
        return match.expand(prefix) + rest
    return key


def _join_projections(state: StateDict) -> StateDict:
    """torch's attention keeps the query's, the key's and the value's projections in one tensor."""
    for name in list(state):
        if match := re.fullmatch(r"((?:language_model|encoder|decoder)\..+)\.query\.(\w+)", name):
            keys = [f"{match[1]}.{part}.{match[2]}" for part in _PROJECTIONS]
            if all(key in state and state[key].shape == state[name].shape for key in keys):
                state[f"{match[1]}.in_proj_{match[2]}"] = torch.cat([state.pop(k) for k in keys])
    return state


def _box_layers(state: StateDict, own: StateDict) -> StateDict:
    """The published decoder's layers share one box head, which a file holds under one name."""
    found = {}
    pattern = re.compile(r"bbox_head\.reg_branches\.(\d+)\.(\d+)\.(\w+)")
    matches = [match for key in own if (match := pattern.fullmatch(key))]
    for_proposals = max(int(match[1]) for match in matches)
    for match in matches:
        owners = [f"{at}bbox_embed.{n}" for n in (match[1], 0) for at in ("", "model.decoder.")]
        if int(match[1]) == for_proposals:
            owners = ["model.encoder_output_bbox_embed"]
        keys = (f"{owner}.layers.{int(match[2]) // 2}.{match[3]}" for owner in owners)
        if key := next((key for key in keys if key in state), None):
            found[match[0]] = state[key]
    return found


def _read_vocabulary(weights: Path, size: int) -> Tensor:
    """One row of UTF-8 for each token, padded with zeros."""
    file = next(filter(Path.is_file, map(weights.with_name, VOCABULARY_FILES)), None)
    remedy = f"Put the model's own {VOCABULARY_FILES[0]}, which is bert-base-uncased's, beside it."
    if file is None:
        raise WeightsError(f"{weights} comes without its tokenizer's vocabulary. {remedy}")
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix == ".json":
            numbers = json.loads(text)["model"]["vocab"]
            tokens = sorted(numbers, key=numbers.get)
        else:
            tokens = text.rstrip("\n").split("\n")
        rows = [token.encode().ljust(TOKEN_BYTES, b"\0") for token in tokens]
        if len(rows) != size:
            raise ValueError(f"it has {len(rows):,} tokens, and the model {size:,}")
        if {*map(len, rows)} != {TOKEN_BYTES} or not {"[UNK]", "[CLS]", "[SEP]", "."} <= {*tokens}:
            raise ValueError("it is not BERT's")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{file} does not suit {weights.name}: {error}. {remedy}") from error
    return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).view(size, TOKEN_BYTES)


def unpack_vocabulary(packed: Tensor) -> dict[str, int]:
    rows = packed.cpu().numpy().view(f"S{TOKEN_BYTES}").ravel().tolist()
    return {row.decode(errors="replace"): number for number, row in enumerate(rows) if row}
