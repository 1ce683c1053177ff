"""The pyramid's levels, described as timm's feature extractors describe theirs."""

from collections.abc import Sequence
from typing import Any

Index = int | Sequence[int] | None


class FeatureInfo(list[dict[str, Any]]):
    """A dict for each stage. Methods answer for the stages in `out_indices`, or those in `idx`."""

    @classmethod
    def of(cls, widths: Sequence[int], stride: int, out_indices: tuple[int, ...]) -> "FeatureInfo":
        levels = cls(
            dict(num_chs=width, reduction=stride * 2**i, module=f"stages.{i}", index=i)
            for i, width in enumerate(widths)
        )
        levels.out_indices = out_indices
        return levels

    out_indices: tuple[int, ...]

    @property
    def info(self) -> list[dict[str, Any]]:
        return list(self)

    def get_dicts(self, keys: Sequence[str] | None = None, idx: Index = None) -> Any:
        if isinstance(idx, int):
            return {key: self[idx][key] for key in keys or self[idx]}
        return [self.get_dicts(keys, i) for i in (self.out_indices if idx is None else idx)]

    def get(self, key: str, idx: Index = None) -> Any:
        found = self.get_dicts([key], idx)
        return found[key] if isinstance(idx, int) else [level[key] for level in found]

    def channels(self, idx: Index = None) -> Any:
        return self.get("num_chs", idx)

    def reduction(self, idx: Index = None) -> Any:
        return self.get("reduction", idx)

    def module_name(self, idx: Index = None) -> Any:
        return self.get("module", idx)
