"""Where the shipped configs are. Imports nothing heavy, so that a wrong name fails at once."""

import difflib
from pathlib import Path

from .errors import ConfigError

_PACKAGE = Path(__file__).parent


def shipped_configs() -> dict[str, Path]:
    """Each shipped config's name and file: inside the package in a wheel, beside it in a clone."""
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def find_config(name_or_path: str | Path) -> Path:
    path = Path(name_or_path)
    if path.is_file():
        if path.suffix not in (".py", ".json", ".yaml", ".yml"):
            raise ConfigError(f"{path} is not a config: expected a .py file or a shipped name.")
        return path
    shipped = shipped_configs()
    name = path.name.removesuffix(".py")
    if name in shipped and path.parent in (Path(), Path("configs")):
        return shipped[name]
    close = difflib.get_close_matches(name, shipped, n=3)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ConfigError(
        f"{name_or_path} is neither a config file nor the name of a shipped config.{hint}\n"
        "`swin-dense info` lists the shipped configs."
    )


def shipped_name(name_or_path: str | Path) -> str | None:
    """The shipped config that this stands for. None for a user's own."""
    path = find_config(name_or_path)
    shipped = shipped_configs().get(path.stem)
    return path.stem if shipped and path.samefile(shipped) else None
