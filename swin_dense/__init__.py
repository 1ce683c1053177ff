"""The Swin Transformer as a backbone for detection and segmentation.

The names in `__all__` are the public Python interface; the subpackages are private, apart from
importing `swin_dense.openmmlab`. Names resolve on first use, so this import loads nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .installation import require_opencv

if TYPE_CHECKING:
    from .api import evaluate, serve, train
    from .backbone import SwinDense
    from .backbone.weights.loading import load_weights
    from .errors import UserError
    from .evaluation.comparison import compare
    from .evaluation.review import check
    from .exporting.export import Export, export
    from .inference.predictor import Predictor
    from .plan.plan import Plan
    from .tasks.classification.result import Classification
    from .tasks.detection.result import Detections
    from .tasks.panoptic.result import Panoptic
    from .tasks.segmentation.result import Segmentation
    from .training.runs import Run

__version__ = "0.1.0"
__all__ = [
    "Classification",
    "Detections",
    "Export",
    "Panoptic",
    "Plan",
    "Predictor",
    "Run",
    "Segmentation",
    "SwinDense",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "load_weights",
    "serve",
    "train",
]

_HOMES = {
    "Classification": ".tasks.classification.result",
    "Detections": ".tasks.detection.result",
    "Panoptic": ".tasks.panoptic.result",
    "Segmentation": ".tasks.segmentation.result",
    "Plan": ".plan.plan",
    "Run": ".training.runs",
    "compare": ".evaluation.comparison",
    "check": ".evaluation.review",
    "evaluate": ".api",
    "serve": ".api",
    "train": ".api",
    "Export": ".exporting.export",
    "export": ".exporting.export",
    "Predictor": ".inference.predictor",
    "SwinDense": ".backbone",
    "UserError": ".errors",
    "load_weights": ".backbone.weights.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in ("SwinDense", "UserError", "load_weights"):
        require_opencv()
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
