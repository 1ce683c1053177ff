"""A shipped model beside upstream's own, with the same weights and the same input."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.registry import MODELS, DefaultScope
from torch import nn

from swin_dense.config.files import load_config
from swin_dense.config.walk import nodes

CANDIDATES = 1000  # boxes over the score threshold, before the last NMS


@dataclass(frozen=True)
class ModelPair:
    ours: Any
    upstream: Any
    batch: dict[str, Any]

    def predict(self, model: Any) -> Any:
        with torch.no_grad():
            return model.test_step(copy.deepcopy(self.batch))[0]

    def train_step(self, model: Any) -> None:
        """Losses and gradients, with no optimizer."""
        model.zero_grad()
        data = model.data_preprocessor(copy.deepcopy(self.batch), True)
        model.parse_losses(model(**data, mode="loss"))[0].backward()


def upstream_form(model: dict[str, Any]) -> dict[str, Any]:
    """The same Swin-T model from upstream's classes alone."""
    model = copy.deepcopy(model)
    model["backbone"] = dict(
        type="SwinTransformer", drop_path_rate=model["backbone"]["drop_path_rate"]
    )
    for settings in nodes(model):
        if (settings.get("conv_cfg") or {}).get("type") == "FastConv2d":
            del settings["conv_cfg"]
        if settings.get("type") == "FastRoIExtractor":
            settings["type"] = "SingleRoIExtractor"
        elif "type" in settings:
            settings["type"] = settings["type"].removeprefix("Fast")
    return model


def _build(config: str, scope: str, device: torch.device) -> list[nn.Module]:
    from mmengine.model import revert_sync_batchnorm

    settings = load_config(config).model
    del settings.backbone["init_cfg"]
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(scope):
        ours, upstream = MODELS.build(settings), MODELS.build(upstream_form(settings))
    MMLogger.get_current_instance().setLevel("WARNING")
    upstream.init_weights()
    ours.load_state_dict(upstream.state_dict())
    return [revert_sync_batchnorm(model).to(device).eval() for model in (ours, upstream)]


def _photo(height: int, width: int) -> torch.Tensor:
    """Smooth noise, so that neighbouring features resemble each other, as a photo's do."""
    coarse = torch.rand(1, 3, height // 24, width // 24)
    return (nn.functional.interpolate(coarse, (height, width), mode="bilinear")[0] * 255).byte()


def mask_rcnn(height: int, width: int, device: torch.device, images: int = 1) -> ModelPair:
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    ours, upstream = _build("mask_rcnn_swin_t_coco", "mmdet", device)
    corners = torch.rand(7, 2) * 0.6  # COCO has seven objects in an image
    boxes = torch.cat([corners, corners + 0.05 + torch.rand(7, 2) * 0.3], dim=1)
    objects = InstanceData(
        bboxes=boxes * torch.tensor([width, height] * 2),
        labels=torch.arange(7),
        masks=BitmapMasks((torch.rand(7, height, width) > 0.5).byte().numpy(), height, width),
    )
    shapes = dict(img_shape=(height, width), ori_shape=(height, width), scale_factor=(1.0, 1.0))
    samples = [DetDataSample(metainfo=shapes, gt_instances=objects) for _ in range(images)]
    photos = [_photo(height, width) for _ in range(images)]
    pair = ModelPair(ours, upstream, dict(inputs=photos, data_samples=samples))
    _admit_candidates(pair)
    return pair


def _admit_candidates(pair: ModelPair) -> None:
    """An untrained model detects nothing. Lower its threshold until NMS has its usual work."""
    head = pair.ours.roi_head.bbox_head
    logits = []
    with head.fc_cls.register_forward_hook(lambda module, inputs, output: logits.append(output)):
        pair.predict(pair.ours)
    scores = logits[0].softmax(dim=1)[:, :-1].flatten()
    threshold = scores.topk(CANDIDATES).values[-1].item()
    for model in (pair.ours, pair.upstream):
        model.roi_head.test_cfg.score_thr = threshold


def upernet(height: int, width: int, device: torch.device, images: int = 1) -> ModelPair:
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    ours, upstream = _build("upernet_swin_t_ade20k", "mmseg", device)
    labels = PixelData(data=torch.randint(150, (1, height, width)))
    shapes = dict(img_shape=(height, width), ori_shape=(height, width))
    samples = [SegDataSample(metainfo=shapes, gt_sem_seg=labels) for _ in range(images)]
    photos = [_photo(height, width) for _ in range(images)]
    return ModelPair(ours, upstream, dict(inputs=photos, data_samples=samples))
