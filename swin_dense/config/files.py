"""Loading a config by path or by shipped name, and saving one."""

from pathlib import Path
from pprint import pformat
from textwrap import indent

from mmengine.config import Config

from ..errors import ConfigError
from ..outputs import atomic_file
from ..shipped import find_config, shipped_configs
from ..weights.plain import to_plain

__all__ = ["load_config", "save_config", "shipped_configs"]


def load_config(name_or_path: str | Path) -> Config:
    path = find_config(name_or_path)
    try:
        cfg = Config.fromfile(path, format_python_code=False)  # yapf takes seconds per dump
    except Exception as error:  # a config is a program, and can fail in any way
        cause = error.__cause__ or error
        raise ConfigError(f"{path} cannot be loaded: {type(cause).__name__}: {cause}") from error
    if "model" not in cfg:
        raise ConfigError(f"{path} defines no `model`. `swin-dense info` lists whole configs.")
    return cfg


def save_config(cfg: Config, path: Path) -> None:
    """Write a file that loads as `cfg` again, whatever text the class names and paths hold."""
    lines = []
    for key, value in sorted(to_plain(cfg.to_dict()).items()):
        text = pformat(value, width=96, compact=True, sort_dicts=False)
        lines.append(f"{key} = (\n{indent(text, '    ')}\n)" if "\n" in text else f"{key} = {text}")
    # mmengine fills in {{ ... }} before it parses a file, inside strings too.
    source = "\n".join(lines).replace("{{", r"\x7b\x7b")
    with atomic_file(path) as file:
        file.write(f"{source}\n".encode())
