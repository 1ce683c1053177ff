"""The members of the Swin family. Each is one module here, and one row of `VARIANTS`."""

from dataclasses import dataclass

from ..block import Block
from ..patches import PatchMerging
from . import mixer, v1, v2


@dataclass(frozen=True)
class Variant:
    block: type[Block]
    merging: type[PatchMerging] = PatchMerging


VARIANTS = {
    "v1": Variant(v1.V1Block),
    "v2": Variant(v2.V2Block, v2.V2Merging),
    "mixer": Variant(mixer.MixerBlock),
}
