"""Importing this makes `type="SwinDense"` known to every OpenMMLab project.

It needs only mmengine. It also repairs what released OpenMMLab breaks on today's torch (see
`compat`), and registers our other components for whichever of mmdet and mmseg is installed.
"""

from importlib.util import find_spec

from ..installation import require_opencv

require_opencv()  # before mmengine imports it, and fails with no remedy

from mmengine.registry import MODELS

from ..backbone import SwinDense
from . import compat

MODELS.register_module(module=SwinDense)
compat.apply_repairs()

for _package, _needs in dict(cls="mmcv", det="mmdet", seg="mmseg").items():
    if find_spec(_needs):
        compat.import_modules_of(f"{__name__}.{_package}")

from . import augmentations, datasets, loading, muon, training  # noqa: F401  (registered on import)
