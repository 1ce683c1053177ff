"""What a config that came out of a checkpoint, and so perhaps from a stranger, may build.

Plain data is not safe by itself. mmengine imports any `type` or `_scope_` that it does not know,
mmcv passes `nms.type` to `eval`, and some registered classes read files or the network.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import MODELS, TASK_UTILS, TRANSFORMS, DefaultScope, Registry

from ..errors import CheckpointError
from ..messages import on_command_line, option
from .families import family_of
from .inference_steps import evaluation_loader, steps_after_loading
from .walk import as_list, innermost_dataset, type_name

# The classes of these packages only make layers...
_LAYER_PACKAGES = (
    *("swin_dense.", "torch.nn.", "mmengine.model.", "mmcv.cnn.bricks.", "mmcv.ops."),
    *("mmengine.utils.dl_utils.parrots_wrapper", "mmdet.models.", "mmseg.models."),
)
# ...except for these, whose constructors load a file, fetch one, or call `eval`.
REFUSED_MODULES = (
    "mmdet.models.dense_heads.atss_vlfusion_head",
    "mmdet.models.detectors.glip",
    "mmdet.models.detectors.kd_one_stage",
    "mmdet.models.detectors.lad",
    "mmdet.models.language_models",
    "mmdet.models.task_modules.tracking",
    "mmengine.model.weight_init",
    "mmseg.models.backbones.timm_backbone",
    "mmseg.models.backbones.vpd",
    "mmseg.models.decode_heads.san_head",
    "mmseg.models.text_encoder",
)
_UPSTREAM = ("torch.", "mmengine.", "mmcv.", "mmdet.", "mmseg.")
_TEST_STEPS = (
    *("LoadAnnotations", "LoadImageFromFile", "PackDetInputs", "PackSegInputs", "TestTimeAug"),
    *("CenterCrop", "FixScaleResize", "FixShapeResize", "Pad", "RandomCenterCropPad", "RandomFlip"),
    *("Resize", "ResizeShortestEdge", "ResizeToMultiple"),
)
# What `test` takes of a stored dataset and metric: nothing that is unpickled, fetched or written.
_DATASETS = (
    *("ADE20KDataset", "BaseSegDataset", "CityscapesDataset", "ClassFolderDataset"),
    *("CocoDataset", "CocoPanopticDataset", "PreparedDataset"),
)
_METRICS = ("DetailedIoUMetric", "FastCocoMetric", "PanopticQualityMetric", "TopKAccuracy")
_FILE_SETTINGS = (
    *("backend_args", "file_client_args", "outfile_prefix", "output_dir", "proposal_file"),
    "collect_dir",
)
_TRAINING_SETTINGS = ("train_cfg", "sampler", "batch_augments")
_SCOPES = ("mmengine", "mmdet", "mmseg")
_NMS_TYPES = ("nms", "soft_nms")
_ROI_LAYERS = ("RoIAlign", "RoIPool")
_GUARD_LOCK = threading.Lock()


def stored_config(stored: Mapping[str, Any], path: Path, *, tta: bool, scoring: bool) -> Config:
    """The parts of a checkpoint's config that prediction needs. The rest is never looked at.

    With `scoring`, the labels, the dataset and the metrics are among them.
    """
    loading = [dict(type="LoadImage")]
    parts: dict[str, Any] = dict(
        model=_without_training(without_training_heads(stored["model"])),
        test_dataloader=dict(dataset=dict(pipeline=loading + steps_after_loading(stored))),
    )
    if tta and stored.get("tta_model") and stored.get("tta_pipeline"):
        steps = (
            stored["tta_pipeline"] if scoring else loading + steps_after_loading(stored, tta=True)
        )
        parts.update(tta_model=stored["tta_model"], tta_pipeline=steps)
    if stored.get("pixel_type") in ("uint8", "uint16", "float32"):
        parts["pixel_type"] = stored["pixel_type"]
    if isinstance(stored.get("tile"), int):
        parts["tile"] = stored["tile"]
    parts = _require_safe(parts, "", path)
    if stored.get("default_scope") in _SCOPES:
        parts["default_scope"] = stored["default_scope"]
    if scoring:
        parts |= _scoring_parts(stored, path)
        steps = [*parts["test_dataloader"]["dataset"]["pipeline"], *parts.get("tta_pipeline", ())]
        with accepted_types(path), DefaultScope.overwrite_default_scope(parts.get("default_scope")):
            Compose(steps)
    return Config(parts, cfg_text=" ", filename=str(path), format_python_code=False)


def without_training_heads(model: Mapping[str, Any]) -> dict[str, Any]:
    return {key: part for key, part in model.items() if key not in family_of(model).training_heads}


def _without_training(value: Any, key: str = "") -> Any:
    """A head reads only `use_sigmoid` of its losses, so a stock loss can stand in for a user's."""
    if isinstance(value, list):
        return [_without_training(item, key) for item in value]
    if not isinstance(value, Mapping):
        return value
    if key.startswith("loss") and "type" in value and not _is_accepted(value["type"]):
        return dict(type="CrossEntropyLoss", use_sigmoid=bool(value.get("use_sigmoid")))
    return {
        name: None if name in _TRAINING_SETTINGS else _without_training(item, str(name))
        for name, item in value.items()
    }


def _scoring_parts(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    loader = evaluation_loader(stored)
    evaluator = stored.get("test_evaluator") or stored.get("val_evaluator")
    return dict(
        test_dataloader=dict(
            batch_size=int(loader.get("batch_size", 1)),
            num_workers=min(int(loader.get("num_workers", 0)), os.cpu_count() or 1),
            sampler=dict(type="DefaultSampler", shuffle=False),
            dataset=_file_reader(innermost_dataset(loader), _DATASETS, path),
        ),
        test_evaluator=[_file_reader(metric, _METRICS, path) for metric in as_list(evaluator)],
        test_cfg=dict(type="TestLoop"),
        stored_in=str(path),  # the runner then builds the model under `accepted_types`
    )


def _file_reader(settings: Mapping[str, Any], kinds: tuple[str, ...], path: Path) -> dict:
    if type_name(settings) not in kinds:
        raise _refusal(path, f"the type {settings.get('type')!r}")
    kept = {k: v for k, v in settings.items() if k not in (*_FILE_SETTINGS, "type")}
    labels = str(kept.get("ann_file") or ".json")
    if "://" in repr(kept) or not labels.endswith((".json", ".txt")):
        raise _refusal(path, f"a remote or pickled file for {settings['type']}")
    return {**_require_safe(kept, "", path), "type": type_name(settings)}


def is_safe_override(key: str, value: Any) -> bool:
    """Whether a stored `key=value` may be applied to a config that is built without the guard.

    It may name the user's own types, since their config has imported those.
    """
    *_, parent, name = f".{key}".split(".")
    try:
        _require_safe({name: value}, parent, Path(), _is_accepted_or_own)
    except CheckpointError:
        return False
    return name != "_scope_" and _names_no_code(value)


def _names_no_code(value: Any) -> bool:
    """Any string can reach a registry, which imports what it does not know."""
    if isinstance(value, Mapping):
        return all(key != "_scope_" and _names_no_code(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_names_no_code, value))
    if not isinstance(value, str) or _is_accepted_or_own(value):
        return True
    return value.isidentifier() and value.islower() and find_spec(value) is None


def _is_accepted_class(kind: Any) -> bool:
    lineage = [parent.__module__ for parent in getattr(kind, "__mro__", ())]
    if not lineage or any(module.startswith(REFUSED_MODULES) for module in lineage):
        return False
    is_test_step = kind.__name__ in _TEST_STEPS and lineage[0].startswith(_UPSTREAM)
    return is_test_step or lineage[0].startswith(_LAYER_PACKAGES)


def _is_accepted(name: Any) -> bool:
    return any(map(_is_accepted_class, _classes_named(name)))


def _is_accepted_or_own(name: Any) -> bool:
    kinds = _classes_named(name)
    return bool(kinds) and all(
        _is_accepted_class(kind) or not kind.__module__.startswith(_UPSTREAM) for kind in kinds
    )


def _classes_named(name: Any) -> list[Any]:
    """The layers and pipeline steps that are registered under this name, in any scope."""
    scope, _, bare = name.rpartition(".") if isinstance(name, str) else ("", "", "")
    if scope not in ("", "swin_dense", *_SCOPES):
        return []
    registries = [
        r for root in (MODELS, TASK_UTILS, TRANSFORMS) for r in (root, *root.children.values())
    ]
    if not any(bare in registry.module_dict for registry in registries):
        for registry in registries:
            registry.import_from_location()  # the registry's own, fixed list of modules
    return [registry.module_dict[bare] for registry in registries if bare in registry.module_dict]


def _require_safe(
    value: Any, key: str, path: Path, accepts: Callable[[Any], bool] = _is_accepted
) -> Any:
    """Return `value` without foreign scopes or initial weights. Refuse whatever is not accepted."""
    if isinstance(value, Mapping):
        is_nms = "nms" in key or key == "dqs_cfg"  # DDQ's selection of distinct queries
        names = _NMS_TYPES if is_nms else _ROI_LAYERS if key == "roi_layer" else None
        if "type" in value and not (value["type"] in names if names else accepts(value["type"])):
            raise _refusal(path, f"the type {value['type']!r} in `{key}`")
        return {
            name: _require_safe(item, str(name), path, accepts)
            for name, item in value.items()
            if name not in ("init_cfg", "pretrained") and (name != "_scope_" or item in _SCOPES)
        }
    if isinstance(value, list | tuple):
        if any(item in ("type", "_scope_") for item in value if isinstance(item, str)):
            raise _refusal(path, f"a type written as a pair in `{key}`")  # dict() would take it
        items = [_require_safe(item, key, path, accepts) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and key == "class_weight":  # mmseg unpickles the file it names
        raise _refusal(path, f"the file {value!r} in `{key}`")
    if not isinstance(value, str | int | float | None):
        raise _refusal(path, f"a {type(value).__name__} in `{key}`")
    return value


@contextmanager
def accepted_types(path: Path) -> Iterator[None]:
    """Let this thread's registries hand out only accepted classes, and never import to find one.

    This guards the look-up, since a name can reach it from keys other than `type`
    (`padding_mode`, `resize_type`), or be sound in one registry and unknown in another.
    """
    thread = threading.get_ident()

    def guarded(registry: Registry, key: str) -> Any:
        if threading.get_ident() != thread:
            return look_up(registry, key)
        found = _registered(registry, key) if isinstance(key, str) else None
        if not _is_accepted_class(found):
            raise _refusal(path, f"the type {key!r}")
        return found

    with _GUARD_LOCK:
        look_up = Registry.get
        Registry.get = guarded
        try:
            yield
        finally:
            Registry.get = look_up


def _registered(registry: Registry, key: str) -> Any:
    scope, _, name = key.rpartition(".")
    node: Registry | None = registry.root.children.get(scope, registry.root) if scope else registry
    while node is not None:
        node.import_from_location()
        if name in node.module_dict:
            return node.module_dict[name]
        node = node.parent
    return None


def _refusal(path: Path, what: str) -> CheckpointError:
    return CheckpointError(
        f"{path}: its config names {what}, which is not accepted from a checkpoint because "
        "building it could run code. If you trust the model's config file, give it "
        f"{how_to_give_config()}."
    )


def how_to_give_config() -> str:
    tested = " (to `test`, before the checkpoint)" if on_command_line() else ""
    return f"with {option('config')}{tested}"
