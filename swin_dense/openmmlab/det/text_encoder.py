"""Class names as a prompt for Grounding DINO: their tokens, BERT's features, and the parts.

Grounding DINO lets a token attend only to its own name, and counts positions from each name's
start. So a name's features do not depend on its neighbours: each name is encoded once, and any
prompt is put together from the results.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from ...checkpoints.grounding_dino import TOKEN_BYTES, unpack_vocabulary
from ...errors import ConfigError
from ...installation import require_packages
from ...ops.modes import without_autocast

_START, _END, _SEPARATOR, _UNKNOWN = "[CLS]", "[SEP]", ".", "[UNK]"
# Grounding DINO has learnt that a full stop or a question mark ends a name.
_READ_AS_SPACE = re.compile(r"[._?]")
_BERT_POSITIONS = 512


@dataclass(frozen=True)
class Prompt:
    """Some of the names, as one sentence of L tokens: [CLS] name . name . [SEP]"""

    labels: list[int]  # the names' places in the whole list
    spans: list[range]  # each name's tokens, without its full stop
    features: Tensor  # (L, width)
    positions: Tensor  # (L,)
    attends: Tensor  # (L, L), true within a name


class EncodedNames:
    """`phrases` are each name's features, with its full stop; `ends`, those of [CLS] and [SEP]."""

    def __init__(self, phrases: list[Tensor], ends: Sequence[Tensor], max_tokens: int) -> None:
        self._phrases, self._ends, self._room = phrases, ends, max_tokens - len(ends)
        # All names in their order, in as many prompts as it takes.
        self.parts = [self._prompt(labels) for labels in self._fill(range(len(phrases)))]

    def prompt_for_training(self, labels: Tensor) -> Prompt:
        """All names if they fit. Otherwise those of `labels`, and random others as negatives."""
        if len(self.parts) == 1:
            return self.parts[0]
        present = set(labels.tolist())
        order = sorted(torch.randperm(len(self._phrases)).tolist(), key=lambda n: n not in present)
        return self._prompt(next(self._fill(order)))

    def _fill(self, labels: Iterable[int]) -> Iterator[list[int]]:
        return _in_parts({label: len(self._phrases[label]) for label in labels}, self._room)

    def _prompt(self, labels: list[int]) -> Prompt:
        pieces = [self._ends[0], *(self._phrases[label] for label in labels), self._ends[1]]
        spans, start = [], 1
        for piece in pieces[1:-1]:
            spans.append(range(start, start + len(piece) - 1))
            start += len(piece)
        layout = _positions_and_mask([*map(len, pieces)], pieces[0].device)
        return Prompt(labels, spans, torch.cat(pieces), *layout)


def _in_parts(lengths: dict[int, int], room: int) -> Iterator[list[int]]:
    """Group the keys, in their order, so that no group's lengths add up to more than `room`."""
    part: list[int] = []
    used = 0
    for key, length in lengths.items():
        if used + length > room:
            yield part
            part, used = [], 0
        part.append(key)
        used += length
    yield part


def _positions_and_mask(lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    positions = torch.cat([torch.arange(length) for length in lengths])
    owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return positions.to(device), (owners[:, None] == owners).to(device)


@MODELS.register_module()
class ClassNameEncoder(nn.Module):
    """A frozen, uncased BERT. The defaults are BERT-Base's.

    Its vocabulary is a buffer, so a checkpoint needs no other file and nothing is ever fetched.
    Until weights are loaded the vocabulary is empty, and every name is spelt by its hash.
    """

    vocabulary: Tensor

    def __init__(
        self,
        vocab_size: int = 30522,
        hidden_size: int = 768,
        num_layers: int = 12,
        num_attention_heads: int = 12,
        feedforward_channels: int = 3072,
        max_tokens: int = 256,
    ) -> None:
        super().__init__()
        self.hidden_size, self.max_tokens = hidden_size, max_tokens
        self.register_buffer("vocabulary", torch.zeros(vocab_size, TOKEN_BYTES, dtype=torch.uint8))
        self.word_embeddings = nn.Embedding(vocab_size, hidden_size)
        self.position_embeddings = nn.Embedding(_BERT_POSITIONS, hidden_size)
        self.token_type_embeddings = nn.Embedding(2, hidden_size)
        self.norm = nn.LayerNorm(hidden_size, eps=1e-12)
        settings: dict[str, Any] = dict(dropout=0.0, layer_norm_eps=1e-12, batch_first=True)
        settings["activation"] = partial(F.gelu)  # torch's fused layer approximates it on CUDA
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                hidden_size, num_attention_heads, feedforward_channels, **settings
            )
            for _ in range(num_layers)
        )
        self.requires_grad_(False)
        self._encoded: dict[tuple, EncodedNames] = {}  # the latest list alone

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._encoded = {}
        super()._load_from_state_dict(*args, **kwargs)

    def forward(self, names: Sequence[str]) -> EncodedNames:
        weight = self.word_embeddings.weight
        key = (tuple(names), weight.device, weight.dtype)
        if key not in self._encoded:
            with torch.inference_mode(False), torch.no_grad(), without_autocast(weight):
                self._encoded = {key: self._encode_names(names)}
        return self._encoded[key]

    def require_readable(self, names: Sequence[str], trained: Sequence[str]) -> None:
        """Refuse a name that is neither spelt in the vocabulary nor one of the `trained` classes.

        It means nothing to the model, which would find things at random.
        """
        vocabulary = unpack_vocabulary(self.vocabulary)
        cause = "its vocabulary cannot spell that. Name the class in English, or fine-tune on it"
        if not vocabulary:
            known = ", ".join(trained[:12]) + ", ..." * (len(trained) > 12)
            cause = f"it did not start from the published weights, and knows only {known}"
        for name, tokens in zip(names, _spell(names, vocabulary), strict=True):
            if not tokens and name not in trained:
                raise ConfigError(f"The model cannot look for {name!r}: {cause}.")

    def _encode_names(self, names: Sequence[str]) -> EncodedNames:
        vocabulary = unpack_vocabulary(self.vocabulary)
        start, end, separator = (
            vocabulary.get(token, place) for place, token in enumerate((_START, _END, _SEPARATOR))
        )
        spellings = zip(names, _spell(names, vocabulary), strict=True)
        phrases = [(*(tokens or self._hashed(name)), separator) for name, tokens in spellings]
        self._require_usable(names, phrases)
        phrases += [(start,), (end,)]
        features: list[Tensor] = []
        for part in _in_parts(dict(enumerate(map(len, phrases))), self.max_tokens):
            features += self._run_bert([phrases[index] for index in part])
        return EncodedNames(features[:-2], features[-2:], self.max_tokens)

    def _hashed(self, name: str) -> list[int]:
        """Tokens of a name's own, where [UNK] would make all names in its script the same."""
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).digest()
        return [int.from_bytes(digest[i : i + 4], "big") % len(self.vocabulary) for i in (0, 4)]

    def _require_usable(self, names: Sequence[str], phrases: list[tuple[int, ...]]) -> None:
        first: dict[tuple[int, ...], str] = {}
        for name, phrase in zip(names, phrases, strict=True):
            if len(phrase) + 2 > self.max_tokens:
                raise ConfigError(
                    f"The class name {name[:40]!r}... has {len(phrase) - 1} tokens, and the text "
                    f"encoder takes {self.max_tokens - 3}. Shorten it."
                )
            if first.setdefault(phrase, name) != name:
                raise ConfigError(
                    f"The text encoder cannot tell the classes {first[phrase]!r} and {name!r} "
                    "apart: it ignores capitals, accents, dots and underscores. Rename one."
                )

    def _run_bert(self, phrases: list[tuple[int, ...]]) -> list[Tensor]:
        lengths, device = [*map(len, phrases)], self.vocabulary.device
        tokens = torch.tensor([token for phrase in phrases for token in phrase], device=device)
        positions, attends = _positions_and_mask(lengths, device)
        x = self.word_embeddings(tokens) + self.token_type_embeddings.weight[0]
        x = self.norm(x + self.position_embeddings(positions))
        for layer in self.layers:
            x = layer(x, src_mask=~attends)
        return list(x.split(lengths))


def _spell(names: Sequence[str], vocabulary: dict[str, int]) -> list[list[int]]:
    """Each name's WordPiece tokens, or none if the vocabulary lacks any of them."""
    if _UNKNOWN not in vocabulary:
        return [[] for _ in names]
    require_packages("Detection by name", "tokenizers")
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=_UNKNOWN))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    texts = (_READ_AS_SPACE.sub(" ", name).encode(errors="replace").decode() for name in names)
    spellings = (tokenizer.encode(text).ids for text in texts)
    return [[] if vocabulary[_UNKNOWN] in tokens else tokens for tokens in spellings]
