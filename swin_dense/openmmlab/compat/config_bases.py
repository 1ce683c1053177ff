"""Finding the `PACKAGE::FILE` bases of a config."""

from pathlib import Path

from mmengine.config import Config

from ...shipped import find_config, shipped_configs
from . import repair
from .package_lookup import get_installed_path


@repair
def find_shipped_bases() -> None:
    """Without this, `_base_ = "swin_dense::NAME.py"` fails: mmengine has a fixed list of packages.

    It also parses a hundred metafiles to find each file of mmdet's or mmseg's, which takes most of
    the time that loading a config does.
    """
    upstream = Config._get_cfg_path

    def get_cfg_path(base: str, filename: str) -> tuple[str, str | None]:
        package, _, name = base.partition("::")
        if package == "swin_dense" and name:
            folder = next(iter(shipped_configs().values())).parent
            path = folder / f"{name.removesuffix('.py')}.py"
            # No scope: our types are in mmengine's own registries. A wrong name gets the nearest.
            return str(path if path.is_file() else find_config(path.stem)), None
        if package in ("mmdet", "mmseg") and name:
            path = Path(get_installed_path(package), ".mim", "configs", name)
            if path.is_file():
                return str(path), package
        return upstream(base, filename)

    Config._get_cfg_path = staticmethod(get_cfg_path)
