"""Loading a config by path or by shipped name, overriding its values, and saving it."""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pprint import pformat
from textwrap import indent
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from .. import openmmlab  # noqa: F401  (resolves `swin_dense::` and `mmdet::` bases)
from ..checkpoints import to_plain
from ..errors import ConfigError
from ..messages import option
from ..outputs import write_text
from ..shipped import find_config


@contextmanager
def modules_beside(config: Path) -> Iterator[None]:
    """Lets a config import a module that lies beside it, as a script can."""
    folder = str(config.absolute().parent)
    sys.path.append(folder)  # last, so that a stray `random.py` there hides nothing
    try:
        yield
    finally:
        sys.path.remove(folder)


def load_config(name_or_path: str | Path) -> Config:
    path = find_config(name_or_path)
    try:
        with modules_beside(path):
            cfg = Config.fromfile(path)
    except Exception as error:  # a config is a program, and can fail in any way
        cause = error.__cause__ or error
        raise ConfigError(f"{path} cannot be loaded: {type(cause).__name__}: {cause}") from error
    if "model" not in cfg:
        raise ConfigError(f"{path} defines no `model`. `swin-dense info` lists whole configs.")
    # yapf takes seconds for each of a run's dumps, and `fromfile` drops its argument for this.
    vars(cfg)["_format_python_code"] = False
    return cfg


def override(cfg: Config, values: Mapping[str, Any]) -> None:
    """Set values by their dotted keys."""
    for key, value in values.items():
        try:
            cfg.merge_from_dict({key: copy.deepcopy(value)})
        except (KeyError, TypeError, IndexError, AssertionError) as error:
            raise ConfigError(
                f"{key} in {option('cfg_options')} does not fit the config: {error}"
            ) from error
    if any(key.startswith("custom_imports") for key in values):
        import_modules_from_strings(**cfg.custom_imports)


def save_config(cfg: Config, path: Path) -> None:
    write_text(path, config_source(cfg))


def config_source(cfg: Config) -> str:
    """Python that loads as `cfg` again, whatever text the class names and paths hold."""
    lines = []
    for key, value in sorted(to_plain(cfg.to_dict()).items()):
        text = pformat(value, width=96, compact=True, sort_dicts=False)
        lines.append(f"{key} = (\n{indent(text, '    ')}\n)" if "\n" in text else f"{key} = {text}")
    # mmengine fills in {{ ... }} before it parses a file, inside strings too.
    return "\n".join(lines).replace("{{", r"\x7b\x7b") + "\n"
