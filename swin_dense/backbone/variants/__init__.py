"""The members of the Swin family. Each is one module here, and one row of `VARIANTS`."""

from dataclasses import dataclass

from ..block import Block
from ..patches import PatchMerging
from . import v1


@dataclass(frozen=True)
class Variant:
    block: type[Block]
    merging: type[PatchMerging] = PatchMerging


VARIANTS = {
    "v1": Variant(v1.V1Block),
}
