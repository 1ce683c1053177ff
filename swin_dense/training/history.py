"""`history.jsonl` in the work folder: the losses and scores so far, across resumed runs."""

import json
from pathlib import Path
from typing import Any

from ..outputs import write_text

_FILE = "history.jsonl"


def read_history(work_dir: Path) -> list[dict[str, Any]]:
    """Each entry has `step`, and `loss` or `metrics`. A line cut short by a kill is left out."""
    file = work_dir / _FILE
    lines = file.read_text().splitlines() if file.is_file() else []
    entries = []
    for line in lines:
        try:
            entries.append(json.loads(line))
        except json.JSONDecodeError:
            continue
    return entries


def rewind_history(work_dir: Path, step: int) -> None:
    """Forget what happened after `step`, since the run is about to repeat it."""
    # A validation at `step` itself is repeated too.
    kept = [e for e in read_history(work_dir) if e["step"] + ("metrics" in e) <= step]
    write_text(work_dir / _FILE, "".join(json.dumps(entry) + "\n" for entry in kept))


def append_history(work_dir: Path, **entry: Any) -> None:
    with (work_dir / _FILE).open("a") as file:
        file.write(json.dumps(entry, default=float) + "\n")
