"""Finding a config's `PACKAGE::FILE` bases and their packages, and keeping it plain data."""

import copy
import inspect
from importlib.util import find_spec
from pathlib import Path

import mmengine.config.config
import mmengine.hub.hub
import mmengine.utils
from mmengine.config import Config
from mmengine.utils import package_utils

from ...shipped import find_config, shipped_configs
from . import repair

# Distributions whose import name differs, as mmengine spells them for `PACKAGE::config.py`.
_IMPORT_NAMES = {"mmsegmentation": "mmseg", "mmaction2": "mmaction"}


def _origin(package: str) -> str | None:
    spec = find_spec(_IMPORT_NAMES.get(package, package))
    return spec.origin if spec else None


def is_installed(package: str) -> bool:
    return _origin(package) is not None


def get_installed_path(package: str) -> str:
    origin = _origin(package)
    if origin is None:
        raise ModuleNotFoundError(f"{package} is not installed")
    return str(Path(origin).parent)


@repair
def find_packages_without_pkg_resources() -> None:
    """Without this, `mmdet::` config bases fail: setuptools no longer has `pkg_resources`."""
    if find_spec("pkg_resources") or "pkg_resources" not in inspect.getsource(package_utils):
        return
    for module in (package_utils, mmengine.utils, mmengine.config.config, mmengine.hub.hub):
        for function in (is_installed, get_installed_path):
            if hasattr(module, function.__name__):
                setattr(module, function.__name__, function)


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


@repair
def leave_tta_settings_alone() -> None:
    """`TestTimeAug` replaces the dicts that it is given by objects, inside the caller's config."""
    from mmcv.transforms import TestTimeAug

    upstream = TestTimeAug.__init__

    def build(self: TestTimeAug, transforms: list) -> None:
        upstream(self, copy.deepcopy(transforms))

    TestTimeAug.__init__ = build
