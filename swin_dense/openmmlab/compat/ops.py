"""A stand-in for `mmcv._ext`, the one module that mmcv-lite lacks.

mmdet and mmseg import `mmcv.ops`, which imports `mmcv._ext` and asserts that every op is in it.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from ...errors import InstallationError
from ...ops.deformable import deformable_attention
from ...ops.modes import is_recording
from . import extension, repair, replace

_EXTENSION = "mmcv._ext"


class _StandIn(ModuleType):
    """Has the ops in `extension`. Any other op exists too, and explains itself when called."""

    def __init__(self) -> None:
        super().__init__(_EXTENSION)
        # With no loader, mmengine's `mmcv_full_available()` stays false.
        self.__spec__ = ModuleSpec(_EXTENSION, loader=None)
        vars(self).update({name: getattr(extension, name) for name in extension.__all__})

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):  # `inspect` and pickle probe every loaded module
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise InstallationError(
                f"This model uses the op '{name}', which needs compiled mmcv. Replace mmcv-lite "
                "with a build of mmcv 2.1 for your torch, or choose a model without this op."
            )

        return missing


def provide_mmcv_ops() -> None:
    """Make `mmcv.ops` importable. Compiled mmcv is left in place wherever it loads."""
    if _EXTENSION in sys.modules or find_spec("mmcv") is None:
        return
    try:
        importlib.import_module(_EXTENSION)
    except ImportError as error:
        if error.name == _EXTENSION and isinstance(error, ModuleNotFoundError):
            pass  # mmcv-lite
        elif "mmcv" in sys.modules:
            logging.getLogger("swin_dense").warning(
                "Compiled mmcv does not load, probably because it was built for another torch "
                f"({error}). Using torchvision's ops instead."
            )
        else:
            raise
        sys.modules[_EXTENSION] = _StandIn()
        # If this module was imported without the ops, it lacks a name that mmdet imports from it.
        if transformer := sys.modules.get("mmcv.cnn.bricks.transformer"):
            layer = importlib.import_module("mmcv.ops").MultiScaleDeformableAttention
            vars(transformer)["MultiScaleDeformableAttention"] = layer


@repair
def provide_roi_align() -> None:
    """Without this, RoIAlign says that it needs compiled mmcv."""
    if not has_compiled_ops():
        replace("mmcv.ops.roi_align", "roi_align", lambda _: extension.roi_align)
        sys.modules["mmcv.ops.roi_align"].RoIAlignFunction.apply = staticmethod(extension.roi_align)


@repair
def provide_modulated_deformable_convolution() -> None:
    """Without this, DyHead and GLIP say that they need compiled mmcv."""
    if not has_compiled_ops():
        name = "modulated_deform_conv2d"
        replace("mmcv.ops.modulated_deform_conv", name, lambda _: getattr(extension, name))


@repair
def provide_deformable_attention() -> None:
    """Without this, DINO and Mask2Former need compiled mmcv on a GPU, and are slow on the CPU."""
    if has_compiled_ops():
        return
    module = importlib.import_module("mmcv.ops.multi_scale_deform_attn")
    traceable = module.multi_scale_deformable_attn_pytorch

    def attend(*inputs: Any) -> Any:
        return (traceable if is_recording() else deformable_attention)(*inputs)

    def on_gpu(value: Any, shapes: Any, _: Any, locations: Any, weights: Any, *__: Any) -> Any:
        return attend(value, shapes, locations, weights)

    vars(module)["multi_scale_deformable_attn_pytorch"] = wraps(traceable)(attend)
    module.MultiScaleDeformableAttnFunction.apply = staticmethod(on_gpu)


def has_compiled_ops() -> bool:
    provide_mmcv_ops()
    return _EXTENSION in sys.modules and not isinstance(sys.modules[_EXTENSION], _StandIn)


def ops_in_use() -> str:
    """Say, for people, where NMS and RoIAlign come from."""
    if has_compiled_ops():
        return "compiled mmcv"
    if _EXTENSION in sys.modules:
        return "torchvision's, standing in for compiled mmcv"
    return "none (mmcv is not installed)"
