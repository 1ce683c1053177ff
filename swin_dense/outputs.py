"""Writing results: atomically, and never over a file that is not our own earlier output."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .errors import OutputError

OUTPUT_MARKER = ".swin-dense-output"  # dataset readers skip a folder that holds it


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once all of it has reached the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save answers a failed write with a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OutputError(
            f"Cannot write {path}: {cause.strerror or cause}. "
            "Free some space or choose another folder; files saved earlier are intact."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def claim_output(directory: Path) -> None:
    """Make a folder for outputs. One that already holds a user's files must stay readable."""
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        (directory / OUTPUT_MARKER).touch()


@contextmanager
def lock_folder(lock_file: Path, remedy: str) -> Iterator[None]:
    """Keep other commands out of the folder that holds `lock_file`, or refuse if one is there."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file, timeout=3)
    try:
        with suppress(NotImplementedError):  # a file system without locks
            lock.acquire()
    except Timeout:
        raise OutputError(f"Another run is writing to {lock_file.parent}. {remedy}") from None
    try:
        yield
    finally:
        lock.release()


class OwnFiles:
    """What one kind of command has written to a folder, kept as checksums in a hidden file there.

    A file that the user has edited since is theirs.
    """

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self._kind = folder, kind
        self._manifest = folder / f".swin-dense-{kind}"
        self._checksums: dict[str, int] = {}
        for line in self._manifest.read_bytes().splitlines() if self._manifest.is_file() else ():
            with suppress(ValueError):  # a line that a kill cut short
                name, checksum = json.loads(line)
                self._checksums[name] = checksum

    @property
    def is_new(self) -> bool:
        return not self._manifest.exists()

    def mark_folder(self) -> None:
        """Record that the command has used the folder, before it has written anything."""
        self._manifest.touch()

    def owns(self, name: str) -> bool:
        path = self.folder / name
        return (
            name in self._checksums
            and path.is_file()
            and path.resolve().is_relative_to(self.folder.resolve())
            and _checksum(path) == self._checksums[name]
        )

    def require_free(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.folder / name).exists() and not self.owns(name):
                raise OutputError(
                    f"{self.folder / name} would be replaced, and `{self._kind}` did not write it "
                    "as it is now. Move it away, or choose another folder."
                )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path to write `name` to."""
        self.require_free([name])
        with atomic_path(self.folder / name) as partial:
            yield partial
            self._record(name, partial)

    def record(self, name: str) -> None:
        """Note a file that a library has written for us, after `require_free` allowed it."""
        if (self.folder / name).is_file():
            self._record(name, self.folder / name)

    def remove_all(self) -> None:
        """Clear the earlier output, so that none of it is taken for the next run's."""
        for name in filter(self.owns, self._checksums):
            (self.folder / name).unlink()
        self._checksums.clear()
        self._manifest.unlink(missing_ok=True)

    def _record(self, name: str, content: Path) -> None:
        self._checksums[name] = _checksum(content)
        with self._manifest.open("a") as file:
            file.write(json.dumps([name, self._checksums[name]]) + "\n")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
