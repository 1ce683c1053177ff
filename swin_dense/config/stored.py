"""What a config that came out of a checkpoint, and so perhaps from a stranger, may build.

Plain data is not safe by itself. mmengine imports any `type` or `_scope_` that it does not know,
mmcv passes `nms.type` to `eval`, and some registered classes read files or the network.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import MODELS, TASK_UTILS, TRANSFORMS, DefaultScope, Registry

from ..checkpoints import Checkpoint
from ..errors import CheckpointError
from ..messages import on_command_line, option
from .inference_steps import evaluation_loader, steps_after_loading
from .walk import as_list, innermost_dataset, type_name

# Upstream's classes whose constructors only make layers. Our own registered ones are accepted too.
_ACCEPTED = frozenset(
    """
    ATSS CascadeRCNN DINO EncoderDecoder FCOS FasterRCNN GFL HybridTaskCascade Mask2Former
    MaskRCNN RetinaNet SparseRCNN DetTTAModel SegTTAModel
    BaseDataPreprocessor DetDataPreprocessor ImgDataPreprocessor SegDataPreProcessor
    SwinTransformer ChannelMapper FPN PAFPN MSDeformAttnPixelDecoder
    ATSSHead DINOHead EmbeddingRPNHead FCOSHead GFLHead RPNHead RetinaHead
    CascadeRoIHead HybridTaskCascadeRoIHead SparseRoIHead StandardRoIHead SingleRoIExtractor
    ConvFCBBoxHead DIIHead DynamicConv Shared2FCBBoxHead Shared4Conv1FCBBoxHead
    FCNMaskHead FusedSemanticHead HTCMaskHead Mask2FormerHead MaskFormerFusionHead
    FCNHead FPNHead SegformerHead UPerHead CascadeEncoderDecoder OCRHead PointHead
    ANNHead APCHead ASPPHead DAHead DMHead DNLHead DepthwiseSeparableASPPHead
    DepthwiseSeparableFCNHead EMAHead EncHead GCHead ISAHead MaskFormerHead PixelDecoder NLHead
    PSPHead IterativeDecodeHead KernelUpdateHead KernelUpdator MultiLevelNeck OHEMPixelSampler
    OhemCrossEntropy TverskyLoss ResizeShortestEdge
    BatchFixedSizePad
    AnchorGenerator DeltaXYWHBBoxCoder DistancePointBBoxCoder PseudoSampler
    CrossEntropyLoss DiceLoss DistributionFocalLoss FocalLoss GIoULoss IoULoss L1Loss
    LovaszLoss QualityFocalLoss SmoothL1Loss
    BN BN1d BN2d GN LN SyncBN Conv Conv1d Conv2d Linear GELU ReLU SiLU DropPath Dropout
    bilinear deconv nearest
    LoadAnnotations LoadImageFromFile
    CenterCrop Pad RandomFlip Resize ResizeToMultiple TestTimeAug PackDetInputs PackSegInputs
    """.split()  # noqa: SIM905
)
# What `test` takes of a stored dataset and metric: nothing that is unpickled, fetched or written.
_DATASETS = (
    "ADE20KDataset",
    "BaseSegDataset",
    "CityscapesDataset",
    "ClassFolderDataset",
    "CocoDataset",
    "PreparedDataset",
)
_METRICS = ("DetailedIoUMetric", "FastCocoMetric", "TopKAccuracy")
_FILE_SETTINGS = (
    "backend_args",
    "file_client_args",
    "outfile_prefix",
    "output_dir",
    "proposal_file",
    "collect_dir",
)
_SCOPES = ("mmengine", "mmdet", "mmseg")
_NMS_TYPES = ("nms", "soft_nms")
_ROI_LAYERS = ("RoIAlign", "RoIPool")
_GUARD_LOCK = threading.Lock()


def stored_config(checkpoint: Checkpoint, *, tta: bool) -> Config:
    """The parts of the checkpoint's config that prediction needs. The rest is never looked at."""
    stored, path = checkpoint.config, checkpoint.path
    if stored is None:
        raise CheckpointError(
            f"{path} was not written by `swin-dense train`, so it carries no config that is safe "
            f"to use. Give its config file, or a shipped config's name, {_how_to_give_one()}."
        )
    loading = [dict(type="LoadImage")]
    parts: dict[str, Any] = dict(
        model=stored["model"],
        test_dataloader=dict(dataset=dict(pipeline=loading + steps_after_loading(stored))),
    )
    if tta and stored.get("tta_model") and stored.get("tta_pipeline"):
        parts["tta_model"] = stored["tta_model"]
        parts["tta_pipeline"] = loading + steps_after_loading(stored, tta=True)
    if stored.get("pixel_type") in ("uint8", "uint16", "float32"):
        parts["pixel_type"] = stored["pixel_type"]
    if isinstance(stored.get("tile"), int):
        parts["tile"] = stored["tile"]
    return Config(_checked(parts, "", path))


def stored_test_config(checkpoint: Checkpoint, *, tta: bool) -> Config:
    """The same, with the labels, the dataset and the metrics that scoring needs."""
    parts = stored_config(checkpoint, tta=tta).to_dict()
    stored, path = checkpoint.config or {}, checkpoint.path
    loader = evaluation_loader(stored)
    dataset = _file_reader(innermost_dataset(loader), _DATASETS, path)
    if "tta_pipeline" in parts:
        parts["tta_pipeline"] = _checked(stored["tta_pipeline"], "tta_pipeline", path)
    with accepted_types(path), DefaultScope.overwrite_default_scope(_scope_of(stored)):
        Compose([*dataset["pipeline"], *parts.get("tta_pipeline", ())])
    evaluator = stored.get("test_evaluator") or stored.get("val_evaluator")
    parts.update(
        test_dataloader=dict(
            batch_size=int(loader.get("batch_size", 1)),
            num_workers=min(int(loader.get("num_workers", 0)), os.cpu_count() or 1),
            sampler=dict(type="DefaultSampler", shuffle=False),
            dataset=dataset,
        ),
        test_evaluator=[_file_reader(metric, _METRICS, path) for metric in as_list(evaluator)],
        test_cfg=dict(type="TestLoop"),
        default_scope=_scope_of(stored),
        trained_with={},  # its options are applied already
        stored_in=str(path),  # the model is built under `accepted_types`
    )
    return Config(parts, cfg_text=" ", filename=str(path), format_python_code=False)


def is_safe_override(key: str, value: Any) -> bool:
    """Whether a stored `key=value` may be applied to a config that is built unguarded."""
    *_, parent, name = f".{key}".split(".")
    try:
        _checked({name: value}, parent, Path())
    except CheckpointError:
        return False
    return name != "_scope_" and _names_no_code(value)


def _names_no_code(value: Any) -> bool:
    """Any string can reach a registry, which imports what it does not know."""
    if isinstance(value, Mapping):
        return all(key != "_scope_" and _names_no_code(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_names_no_code, value))
    if not isinstance(value, str) or _is_accepted(value, ""):
        return True
    return value.isidentifier() and value.islower() and find_spec(value) is None


def _scope_of(stored: Mapping[str, Any]) -> str:
    return next((scope for scope in _SCOPES if scope == stored.get("default_scope")), "mmengine")


def _file_reader(settings: Mapping[str, Any], kinds: tuple[str, ...], path: Path) -> dict:
    if type_name(settings) not in kinds:
        raise _refusal(path, f"the type {settings.get('type')!r}")
    kept = {k: v for k, v in settings.items() if k not in (*_FILE_SETTINGS, "type")}
    labels = str(kept.get("ann_file") or ".json")
    if "://" in repr(kept) or not labels.endswith((".json", ".txt")):
        raise _refusal(path, f"a remote or pickled file for {settings['type']}")
    return {**_checked(kept, "", path), "type": type_name(settings)}


def _checked(value: Any, key: str, path: Path) -> Any:
    """`value` without foreign scopes or initial weights. Refuses whatever is not accepted."""
    if isinstance(value, Mapping):
        if "type" in value and not _is_accepted(value["type"], key):
            raise _refusal(path, f"the type {value['type']!r} in `{key}`")
        return {
            name: None if name == "train_cfg" else _checked(item, str(name), path)
            for name, item in value.items()
            if name not in ("init_cfg", "pretrained") and (name != "_scope_" or item in _SCOPES)
        }
    if isinstance(value, list | tuple):
        if any(item in ("type", "_scope_") for item in value if isinstance(item, str)):
            raise _refusal(path, f"a type written as a pair in `{key}`")  # dict() would take it
        items = [_checked(item, key, path) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and key == "class_weight":  # mmseg unpickles the file it names
        raise _refusal(path, f"the file {value!r} in `{key}`")
    if not isinstance(value, str | int | float | None):
        raise _refusal(path, f"a {type(value).__name__} in `{key}`")
    return value


@contextmanager
def accepted_types(path: Path) -> Iterator[None]:
    """Lets registries hand out only accepted classes, and never import to find one.

    This guards the look-up, since a name can reach it from keys other than `type`
    (`padding_mode`, `resize_type`), or be sound in one registry and unknown in another.
    """
    thread = threading.get_ident()

    def guarded(registry: Registry, key: str) -> Any:
        if threading.get_ident() != thread:
            return look_up(registry, key)
        found = _registered(registry, key) if _is_accepted(key, "") else None
        if found is None:
            raise _refusal(path, f"the type {key!r}")
        return found

    with _GUARD_LOCK:
        look_up = Registry.get
        Registry.get = guarded
        try:
            yield
        finally:
            Registry.get = look_up


def _is_accepted(kind: Any, key: str) -> bool:
    if not isinstance(kind, str):
        return False
    if "nms" in key:
        return kind in _NMS_TYPES
    if key == "roi_layer":
        return kind in _ROI_LAYERS
    scope, _, name = kind.rpartition(".")
    is_ours = any(
        registry.module_dict[name].__module__.startswith("swin_dense.")
        for registry in (MODELS, TASK_UTILS, TRANSFORMS)
        if name in registry.module_dict
    )
    return scope in ("", "swin_dense", *_SCOPES) and (is_ours or name in _ACCEPTED)


def _registered(registry: Registry, key: str) -> Any:
    scope, _, name = key.rpartition(".")
    node: Registry | None = registry.root.children.get(scope, registry.root) if scope else registry
    while node is not None:
        node.import_from_location()  # the registry's own, fixed list of modules
        if name in node.module_dict:
            return node.module_dict[name]
        node = node.parent
    return None


def _refusal(path: Path, what: str) -> CheckpointError:
    return CheckpointError(
        f"{path}: its config names {what}, which is not accepted from a checkpoint because "
        "building it could run code. If you trust the model's config file, give it "
        f"{_how_to_give_one()}."
    )


def _how_to_give_one() -> str:
    tested = " (to `test`, before the checkpoint)" if on_command_line() else ""
    return f"with {option('config')}{tested}"
