"""JSON as bytes, and a JSON file that grows by an entry at a time."""

from pathlib import Path
from typing import Any

from ..errors import OutputError
from ..outputs import atomic_file
from ..results import to_json

_UNFINISHED = b'\n], "complete": false}\n'


class GrowingJson:
    """`{**head, key: [entries], **tail, "complete": true}`.

    The file is closed anew after every entry, so it is whole however the run ends.
    """

    def __init__(self, path: Path, head: dict[str, Any], key: str) -> None:
        opening = to_json({**head, key: []})[: -len(b"]}")]
        with atomic_file(path) as file:
            file.write(opening + _UNFINISHED)
        self._path, self._end, self.entries = path, len(opening), 0

    def add(self, entry: dict[str, Any]) -> None:
        self._append((b",\n" if self.entries else b"\n") + to_json(entry), _UNFINISHED)
        self.entries += 1

    def finish(self, tail: dict[str, Any]) -> None:
        self._append(b"\n], ", to_json({**tail, "complete": True})[1:] + b"\n")

    def _append(self, text: bytes, ending: bytes) -> None:
        try:
            self._write(text + ending)
        except OSError as error:
            self._write(_UNFINISHED)  # into room that the file already had
            raise OutputError(
                f"Cannot write {self._path}: {error.strerror}. It holds the first "
                f"{self.entries:,} result(s). Free some space or choose another folder."
            ) from error
        self._end += len(text)

    def _write(self, content: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._end)
            file.write(content)
            file.truncate()
