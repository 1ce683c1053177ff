"""What messages share: an option's name as its user types it, and a missing extra's remedy."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike

_as_flags = False


def option(name: str, value: object = None) -> str:
    """`--image-size 320` on the command line, and `image_size=320` from Python."""
    if isinstance(value, PathLike):
        value = str(value)
    if not _as_flags:
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, Mapping):
        return " ".join([flag, *(shlex.quote(f"{key}={item}") for key, item in value.items())])
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def on_command_line() -> bool:
    return _as_flags


@contextmanager
def options_as_flags() -> Iterator[None]:
    global _as_flags
    before, _as_flags = _as_flags, True
    try:
        yield
    finally:
        _as_flags = before
