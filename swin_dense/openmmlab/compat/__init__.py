"""Repairs to released OpenMMLab. Each is one function that does nothing where upstream is sound."""

import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

_REPAIRS: list[Callable[[], None]] = []


def repair(function: Callable[[], None]) -> Callable[[], None]:
    """Mark a function to be called once, when `swin_dense.openmmlab` is imported."""
    _REPAIRS.append(function)
    return function


def apply_repairs() -> None:
    from .ops import provide_mmcv_ops

    provide_mmcv_ops()  # first, because the other repairs import modules that import `mmcv.ops`
    import_modules_of(__name__)
    while _REPAIRS:
        try:
            _REPAIRS.pop(0)()
        except ModuleNotFoundError as error:  # a project that is not installed needs no repair
            project = (error.name or "").partition(".")[0]
            if project not in ("mmcv", "mmdet", "mmseg") or find_spec(project):
                raise


def import_modules_of(package: str) -> None:
    """Repairs and components register themselves on import, so adding one is adding a module."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


def replace(module: str, name: str, make: Callable[[Callable], Callable]) -> None:
    """Swap a function for `make(function)`, also where OpenMMLab has already imported it."""
    original = getattr(import_module(module), name)
    replacement = make(original)
    for loaded_name, loaded in list(sys.modules.items()):
        if loaded_name.startswith("mm") and loaded and vars(loaded).get(name) is original:
            setattr(loaded, name, replacement)
