"""The window that a V2 stage's position bias was trained for.

It is no parameter, and weights load without complaint under a wrong one. Like the authors' files,
ours keep it in each block's `relative_coords_table`, which is the input of the bias network.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoints.downloads import HUB_FILES

HINT = (
    "The authors' weights have (8, 8, 8, 8) if their name says window8, (16, 16, 16, 8) for "
    "window16, and (12, 12, 12, 6) for window12, window12to16 and window12to24."
)


@dataclass(frozen=True)
class Windows:
    """One number for each stage. A classifier's window shrinks to the map in its last stage."""

    used: tuple[int, ...]  # in the latest training
    pretrained: tuple[int, ...]  # scales the offsets; 0 where a window of 1 has none


_PUBLISHED = {  # microsoft/Swin-Transformer, configs/swinv2
    "window8_256": Windows((8, 8, 8, 8), (8, 8, 8, 8)),
    "window16_256": Windows((16, 16, 16, 8), (16, 16, 16, 8)),
    "window12_192": Windows((12, 12, 12, 6), (12, 12, 12, 6)),
    "window12to16_192to256": Windows((16, 16, 16, 8), (12, 12, 12, 6)),
    "window12to24_192to384": Windows((24, 24, 24, 12), (12, 12, 12, 6)),
}
_PUBLISHED_NAME = re.compile(  # a file's, a cloned repository's or the hub cache's
    r"(?:models__(?:microsoft|timm)__)?swinv2_(?:tiny|small|base|large)(?:_patch4)?"
    rf"_({'|'.join(_PUBLISHED)})(?:_22k|_22kto1k_ft|\.ms_in1k|\.ms_in22k|\.ms_in22k_ft_in1k)?"
)


def coordinates(window: int, pretrained_window: int) -> Tensor:
    """(1, 2 * window - 1, 2 * window - 1, 2): each offset's row and column, spaced by their log."""
    offsets = torch.arange(1.0 - window, window) / max(pretrained_window - 1, 1) * 8
    spaced = offsets.sign() * torch.log2(1 + offsets.abs()) / 3
    return torch.stack(torch.meshgrid(spaced, spaced, indexing="ij"), dim=-1)[None]


def windows_in(tables: Iterable[Tensor | None]) -> Windows | None:
    """Read back from each stage's `coordinates`. None if a table is absent or is not one."""
    used, pretrained = [], []
    for table in tables:
        if table is None or table.ndim != 4 or table.is_meta:
            return None
        window, table = (table.shape[1] + 1) // 2, table.detach().float().cpu()
        if not window or table.shape != (1, 2 * window - 1, 2 * window - 1, 2):
            return None
        size = 0
        if window > 1:
            step = torch.exp2(3 * table[0, window, window, 0]) - 1  # 8 / (size - 1)
            size = int((8 / step).nan_to_num(0, 0, 0).round()) + 1
        if not torch.allclose(table, coordinates(window, size), atol=0.01):  # bf16 rounds it
            return None
        used.append(window)
        pretrained.append(size)
    return Windows(tuple(used), tuple(pretrained))


def windows_beside(path: Path) -> Windows | None:
    """For a file without tables: what its config.json says, or what its published name does."""
    names = [path.stem]
    if path.name in HUB_FILES:
        with suppress(OSError, ValueError, LookupError, TypeError):
            config = json.loads(path.with_name("config.json").read_bytes())
            pretrained = tuple(int(size) for size in config["pretrained_window_sizes"])
            side = int(torch.tensor(config["image_size"]).min()) // int(config["patch_size"])
            used = tuple(min(config["window_size"], side >> i) for i in range(len(pretrained)))
            if min(*pretrained, *used) > 0:  # zeros are transformers' default, and often wrong
                return Windows(used, pretrained)
        *_, cached, _, folder, _ = "", "", "", *path.absolute().parts  # NAME/snapshots/HASH/FILE
        names = [folder, cached] if cached.startswith("models--") else [folder]
    matches = (_PUBLISHED_NAME.fullmatch(name.replace("-", "_")) for name in names)
    return next((_PUBLISHED[match[1]] for match in matches if match), None)
