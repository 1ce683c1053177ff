"""A shipped model beside upstream's own, with the same weights and the same input."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import BaseDataElement, InstanceData, PixelData
from torch import nn

from swin_dense.backbone.options import SIZES
from swin_dense.config.walk import nodes
from swin_dense.openmmlab.fast_types import FAST_TYPES
from swin_dense.tasks import task_for

CANDIDATES = 1000  # boxes over the score threshold, before the last NMS
OBJECTS = 7  # in an image of COCO
_UPSTREAM_TYPES = {ours: theirs for theirs, ours in FAST_TYPES.items()}
_SHAPE = ("embed_dims", "depths", "num_heads", "window_size", "out_indices", "drop_path_rate")


@dataclass(frozen=True)
class ModelPair:
    ours: Any
    upstream: Any
    batch: dict[str, Any]

    def predict(self, model: Any) -> Any:
        with torch.no_grad():
            return model.test_step(copy.deepcopy(self.batch))[0]

    def train_step(self, model: Any) -> torch.Tensor:
        """The loss and its gradients, with no optimizer."""
        model.zero_grad()
        data = model.data_preprocessor(copy.deepcopy(self.batch), True)
        loss = model.parse_losses(model(**data, mode="loss"))[0]
        loss.backward()
        return loss


def upstream_backbone(ours: dict[str, Any], scope: str) -> dict[str, Any]:
    """mmseg's or mmdet's Swin of the same shape."""
    settings = {**vars(SIZES[ours.get("arch", "tiny")]), **ours}
    project = "mmseg" if scope == "mmseg" else "mmdet"
    return dict(
        {key: settings[key] for key in (*_SHAPE, "with_cp") if key in settings},
        type=f"{project}.SwinTransformer",
    )


def upstream_heads(model: dict[str, Any]) -> dict[str, Any]:
    """The same model, from upstream's classes wherever it has them, but for the backbone."""
    model = copy.deepcopy(model)
    for settings in nodes(model):
        settings.pop("split_thr", None)
        settings.pop("ignore_empty_masks", None)
        if (settings.get("conv_cfg") or {}).get("type") == "FastConv2d":
            del settings["conv_cfg"]
        if (name := settings.get("type")) is not None:
            settings["type"] = _UPSTREAM_TYPES.get(name) or re.sub("^Fast(?=[A-Z])", "", name)
    return model


def pair_of(
    cfg: Config,
    size: tuple[int, int],
    device: torch.device,
    images: int,
    own_backbone: bool = True,
    objects: int = OBJECTS,
) -> ModelPair:
    """Without `own_backbone`, upstream's heads stand on our backbone."""
    settings = copy.deepcopy(cfg.model)
    settings.backbone.pop("init_cfg", None)
    theirs = upstream_heads(settings)
    if own_backbone:
        theirs["backbone"] = upstream_backbone(settings.backbone, cfg.default_scope)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        ours, upstream = MODELS.build(settings), MODELS.build(theirs)
    MMLogger.get_current_instance().setLevel("WARNING")
    upstream.init_weights()
    ours.load_state_dict(upstream.state_dict())
    ours, upstream = (revert_sync_batchnorm(net).to(device).eval() for net in (ours, upstream))
    samples = [_sample(cfg, *size, objects) for _ in range(images)]
    pair = ModelPair(
        ours, upstream, dict(inputs=[_photo(*size) for _ in samples], data_samples=samples)
    )
    if "score_thr" in (getattr(getattr(ours, "roi_head", None), "test_cfg", None) or {}):
        _admit_candidates(pair)
    return pair


def _photo(height: int, width: int) -> torch.Tensor:
    """Smooth noise, so that neighbouring features resemble each other, as a photo's do."""
    coarse = torch.rand(1, 3, height // 24, width // 24)
    return (nn.functional.interpolate(coarse, (height, width), mode="bilinear")[0] * 255).byte()


def _sample(cfg: Config, height: int, width: int, count: int) -> BaseDataElement:
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmseg.structures import SegDataSample

    shapes = dict(img_shape=(height, width), ori_shape=(height, width), scale_factor=(1.0, 1.0))
    labels = torch.randint(OBJECTS, (1, height, width))
    corners = torch.rand(count, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.05 + torch.rand(count, 2) * 0.3], dim=1)
    objects = InstanceData(
        bboxes=boxes * torch.tensor([width, height] * 2),
        labels=torch.arange(count) % OBJECTS,
        masks=BitmapMasks(
            torch.randint(2, (count, height, width), dtype=torch.uint8).numpy(), height, width
        ),
    )
    stuff = {}
    if "semantic_head" in cfg.model.get("roi_head", {}):
        stuff["gt_sem_seg"] = PixelData(sem_seg=labels)
    return {
        "detection": DetDataSample(metainfo=shapes, gt_instances=objects, **stuff),
        "segmentation": SegDataSample(metainfo=shapes, gt_sem_seg=PixelData(data=labels)),
        "classification": BaseDataElement(metainfo=shapes, gt_label=labels[0, 0, :1]),
    }[task_for(cfg).name]


def _admit_candidates(pair: ModelPair) -> None:
    """An untrained model detects nothing. Lower its threshold until NMS has its usual work."""
    heads = pair.ours.roi_head.bbox_head
    stages: Any = heads if isinstance(heads, nn.ModuleList) else [heads]
    logits = []
    hooks = [
        head.fc_cls.register_forward_hook(lambda module, inputs, output: logits.append(output))
        for head in stages
    ]
    pair.predict(pair.ours)
    for hook in hooks:
        hook.remove()
    scores = torch.stack(logits).mean(dim=0).softmax(dim=1)[:, :-1].flatten()
    threshold = scores.topk(CANDIDATES * len(pair.batch["inputs"])).values[-1].item()
    for model in (pair.ours, pair.upstream):
        model.roi_head.test_cfg.score_thr = threshold
