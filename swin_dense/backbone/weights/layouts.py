"""How each library names Swin's layers, as tables that are read in both directions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

TABLE = "relative_position_bias_table"
COORDINATES = "relative_coords_table"


def _affine(*layers: str) -> tuple[str, ...]:
    return tuple(f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias"))


# Our keys for the layers that mix a block's tokens. A row's first key identifies its variant.
MIXING_KEYS = {
    "v1": (f"attn.{TABLE}", *_affine("attn.qkv", "attn.proj")),
    "v2": (
        *("attn.cpb_mlp.2.weight", *_affine("attn.cpb_mlp.0"), "attn.logit_scale"),
        *("attn.qkv.weight", "attn.q_bias", "attn.v_bias", *_affine("attn.proj")),
    ),
    "mixer": _affine("spatial_mlp"),
}


@dataclass(frozen=True)
class Layout:
    name: str
    # Templates: {stage} is the layout's number for a stage, and {block} the block's in that stage.
    block: str
    merge: str
    # Stage i is numbered scale * i + offset.
    stage_scale: int = 1
    block_offset: int = 0
    merge_offset: int = 0
    v2_merge_offset: int = 0  # on top of merge_offset
    stem: str = "patch_embed.proj"
    stem_norm: str = "patch_embed.norm"
    position_embedding: str = "absolute_pos_embed"
    classifier_norm: str = "norm"
    classifier: str = "head"
    # Our names inside a block -> this layout's, where they differ. The longest match wins. Several
    # names stand for tensors that we concatenate, such as query, key and value.
    in_block: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # OpenMMLab merges patches with nn.Unfold, which orders the 4C inputs by channel first.
    unfolds_patches: bool = False
    variants: tuple[str, ...] = ("v1", "v2")

    def names_in_block(self, key: str) -> tuple[str, ...]:
        """This layout's name or names for one of our keys inside a block."""
        matches = [ours for ours in self.in_block if f"{key}.".startswith(f"{ours}.")]
        ours = max(matches, key=len, default=key)
        return tuple(name + key.removeprefix(ours) for name in self.in_block.get(ours, (ours,)))

    def block_keys(self, depths: Sequence[int], key: str) -> Iterator[tuple[int, str, list[str]]]:
        """For each block: its stage, our full name for `key` in it, and this layout's names."""
        for stage, depth in enumerate(depths):
            number = self.stage_scale * stage + self.block_offset
            for block in range(depth):
                theirs = self.block.format(stage=number, block=block)
                names = [f"{theirs}.{name}" for name in self.names_in_block(key)]
                yield stage, f"stages.{stage}.blocks.{block}.{key}", names

    def keys(self, depths: Sequence[int], variant: str) -> dict[str, list[str]]:
        """Every parameter that such a backbone may have, output norms aside, and its names here."""
        layers = {"patch_embed.proj": self.stem, "patch_embed.norm": self.stem_norm}
        offset = self.merge_offset + self.v2_merge_offset * (variant == "v2")
        for stage in range(len(depths)):
            merge = self.merge.format(stage=self.stage_scale * stage + offset)
            for layer in ("norm", "reduction"):
                layers[f"stages.{stage}.downsample.{layer}"] = f"{merge}.{layer}"
        pairs = zip(_affine(*layers), _affine(*layers.values()), strict=True)
        keys = {"absolute_pos_embed": [self.position_embedding]} | {a: [b] for a, b in pairs}
        for key in (*MIXING_KEYS[variant], *_affine("norm1", "norm2", "mlp.fc1", "mlp.fc2")):
            keys |= {ours: theirs for _, ours, theirs in self.block_keys(depths, key)}
        return keys

    def reorders(self, key: str, variant: str) -> bool:
        """Whether our `key` runs over the 4C inputs of a merging, in another order than here."""
        over_inputs = ".downsample.reduction." if variant == "v2" else ".downsample."
        return self.unfolds_patches and over_inputs in key

    @cached_property
    def block_pattern(self) -> re.Pattern[str]:
        """Matches a key inside a block, behind any prefix."""
        block = re.escape(self.block.format(stage="STAGE", block="BLOCK"))
        block = block.replace("STAGE", r"(?P<stage>\d{1,2})").replace(
            "BLOCK", r"(?P<block>\d{1,2})"
        )
        return re.compile(rf"(?P<prefix>(?:.*\.)?){block}\.(?P<layer>.+)")

    @property
    def marks(self) -> tuple[str, ...]:
        """The starts of the keys, inside a block, that tell this layout from all others."""
        layers = ("attn.qkv", "spatial_mlp") if "mixer" in self.variants else ("attn.qkv",)
        return tuple(f"{self.names_in_block(layer)[0]}." for layer in layers)


NATIVE = Layout(
    "swin-dense",
    block="stages.{stage}.blocks.{block}",
    merge="stages.{stage}.downsample",
    classifier="head.fc",
    variants=tuple(MIXING_KEYS),
)
OFFICIAL = Layout(
    "official",
    block="layers.{stage}.blocks.{block}",
    merge="layers.{stage}.downsample",
    variants=tuple(MIXING_KEYS),
)
# timm's stages begin with the merging that ends the stage before everywhere else.
TIMM = replace(OFFICIAL, name="timm", merge_offset=1, classifier="head.fc", variants=("v1", "v2"))
TIMM_FEATURES_ONLY = replace(
    TIMM, block="layers_{stage}.blocks.{block}", merge="layers_{stage}.downsample"
)
OPENMMLAB = replace(
    NATIVE,
    name="openmmlab",
    stem="patch_embed.projection",
    unfolds_patches=True,
    v2_merge_offset=1,  # V2 is mmpretrain's, whose stages begin with the merging
    variants=("v1", "v2"),
    in_block={
        "attn": ("attn.w_msa",),
        "mlp.fc1": ("ffn.layers.0.0",),
        "mlp.fc2": ("ffn.layers.1",),
    },
)
TORCHVISION = Layout(
    "torchvision",
    block="features.{stage}.{block}",
    merge="features.{stage}",
    stage_scale=2,
    block_offset=1,
    merge_offset=2,
    stem="features.0.0",
    stem_norm="features.0.2",
    in_block={"mlp.fc1": ("mlp.0",), "mlp.fc2": ("mlp.3",)},
)
TRANSFORMERS = Layout(
    "transformers",
    block="encoder.layers.{stage}.blocks.{block}",
    merge="encoder.layers.{stage}.downsample",
    stem="embeddings.patch_embeddings.projection",
    stem_norm="embeddings.norm",
    position_embedding="embeddings.position_embeddings",
    classifier_norm="layernorm",
    classifier="classifier",
    in_block={
        "norm1": ("layernorm_before",),
        "attn.qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attn.proj": ("attention.output.dense",),
        "attn.q_bias": ("attention.self.query.bias",),
        "attn.v_bias": ("attention.self.value.bias",),
        "attn.cpb_mlp": ("attention.self.continuous_position_bias_mlp",),
        "attn": ("attention.self",),
        "norm2": ("layernorm_after",),
        "mlp.fc1": ("intermediate.dense",),
        "mlp.fc2": ("output.dense",),
    },
)
# transformers 5 still saves the names above, but its state_dict() has these.
TRANSFORMERS_IN_MEMORY = replace(
    TRANSFORMERS,
    variants=("v1",),
    in_block={
        "norm1": ("layernorm_before",),
        "attn.qkv": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "attn.proj": ("attention.o_proj",),
        f"attn.{TABLE}": (f"attention.relative_position_bias.{TABLE}",),
        "norm2": ("layernorm_after",),
    },
)


def from_unfold_order(tensor: Tensor) -> Tensor:
    """Reorder the last axis from (channel, row, column) to the official (column, row, channel)."""
    return tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)


def to_unfold_order(tensor: Tensor) -> Tensor:
    return tensor.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
