"""What a load did."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class LoadReport:
    """Each of the model's tensors is in exactly one of `loaded`, `adapted` and `fresh`."""

    source: str
    layout: str
    loaded: tuple[str, ...]
    adapted: dict[str, str]  # key -> what was done to it
    fresh: tuple[str, ...]  # not in the source, so left as they were
    unused: tuple[str, ...]  # in the source, but not in the model

    def __repr__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} tensors from {self.source} ({self.layout} layout)"]
        by_change = defaultdict(list)
        for key, change in self.adapted.items():
            by_change[change].append(key)
        for change, keys in by_change.items():
            kinds = {key.rpartition(".")[2] for key in keys}
            alike = len(keys) > 1 and len(kinds) == 1
            what = f"{len(keys)} x {kinds.pop()}" if alike else summarise(keys)
            lines.append(f"  adapted: {what}, {change}")
        if self.fresh:
            lines.append(f"  left fresh: {summarise(self.fresh)}")
        if self.unused:
            lines.append(f"  not used: {summarise(self.unused)}")
        return "\n".join(lines)


def summarise(keys: Iterable[str], among: Iterable[str] = (), limit: int = 8) -> str:
    """Name the layers that `keys` belong to, in a line.

    With `among`, a module whose keys there are all in `keys` is named once, as a whole.
    """
    keys = list(keys)
    partial = {module for key in set(among) - set(keys) for module in _modules(key)}
    names = dict.fromkeys(
        next(module for module in _modules(key) if module not in partial)
        if partial
        else re.sub(r"\.(weight|bias|running_mean|running_var|num_batches_tracked)$", "", key)
        for key in keys
    )
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(list(names)[:limit]) + more


def _modules(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
