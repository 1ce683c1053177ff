"""The paper's image classifier: the backbone, average pooling and a linear layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmengine.model import BaseModel, ImgDataPreprocessor
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

from ...errors import ConfigError
from ...ops.modes import on_accelerator


@MODELS.register_module()
class PooledLinearHead(nn.Module):
    """`class_weight` gives each class a factor for the loss of its images."""

    class_weight: Tensor | None

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        label_smoothing: float = 0.0,
        class_weight: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if class_weight is not None and len(class_weight) != num_classes:
            raise ConfigError(
                f"The head's class_weight has {len(class_weight)} values for {num_classes} "
                "classes. Give one for each class."
            )
        weights = None if class_weight is None else torch.tensor(class_weight, dtype=torch.float32)
        self.register_buffer("class_weight", weights, persistent=False)
        self.num_classes = num_classes
        self.label_smoothing = label_smoothing
        self.fc = nn.Linear(in_channels, num_classes)
        nn.init.normal_(self.fc.weight, std=0.02)
        nn.init.zeros_(self.fc.bias)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.fc(features[-1].mean(dim=(2, 3)))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """`targets` holds a class for each image, or a distribution over the classes."""
        loss = partial(F.cross_entropy, label_smoothing=self.label_smoothing)
        if self.class_weight is None:
            return loss(logits.float(), targets)
        # torch's `weight` also weighs the smoothing, which pulls every image to rare classes.
        weights = self.class_weight
        factors = (targets * weights).sum(dim=1) if targets.dim() == 2 else weights[targets]
        return (loss(logits.float(), targets, reduction="none") * factors).mean()


@MODELS.register_module()
class FastImgDataPreprocessor(ImgDataPreprocessor):
    """Leaves the samples on the host, where mmengine would upload each one's label by itself."""

    def cast_data(self, data: dict[str, Any]) -> dict[str, Any]:
        inputs = data["inputs"]
        if isinstance(inputs, Sequence) and len({image.shape for image in inputs}) == 1:
            inputs = torch.stack(list(inputs))
        if isinstance(inputs, Tensor):
            return {**data, "inputs": super().cast_data(inputs)}
        return super().cast_data(data)


def _erase_a_patch(image: Tensor) -> None:
    """torchvision's RandomErasing, with the noise drawn on the image's device."""
    placeholder = [0.0] if on_accelerator(image) else None
    top, left, height, width, noise = v2.RandomErasing.get_params(
        image, scale=(0.02, 0.33), ratio=(0.3, 3.3), value=placeholder
    )
    if noise is not image:  # which says that no patch fitted
        patch = image[:, top : top + height, left : left + width]
        patch.normal_() if placeholder else patch.copy_(noise)


class _BatchAugmentation:
    """Erases a patch of some normalised images with noise, then blends pairs of images."""

    def __init__(
        self,
        num_classes: int,
        erase_prob: float = 0.0,
        mixup_alpha: float = 0.0,
        cutmix_alpha: float = 0.0,
    ) -> None:
        self.erase_prob = erase_prob
        self.blends = [
            blend(alpha=alpha, num_classes=num_classes)
            for blend, alpha in ((v2.MixUp, mixup_alpha), (v2.CutMix, cutmix_alpha))
            if alpha > 0
        ]

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images = images.clone()
        for image in images:
            if torch.rand(1) < self.erase_prob:
                _erase_a_patch(image)
        if self.blends:
            return self.blends[torch.randint(len(self.blends), ())](images, labels)
        return images, labels


@MODELS.register_module()
class SwinClassifier(BaseModel):
    """Predictions carry mmpretrain's fields: `pred_score` (probabilities) and `pred_label`.

    `train_cfg` may set `erase_prob`, `mixup_alpha` and `cutmix_alpha`; 0 turns one off.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        head: dict[str, Any],
        train_cfg: dict[str, float] | None = None,
        data_preprocessor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor)
        settings = dict(backbone)
        source = settings.pop("pretrained", None) if "SwinDense" in str(settings["type"]) else None
        self.backbone = MODELS.build(settings)
        self.backbone.feeds_classifier = True  # before loading, which then keeps the last norm
        if source:
            self.backbone.load_pretrained(source)
        self.head = MODELS.build(head)
        self.augment = _BatchAugmentation(self.head.num_classes, **(train_cfg or {}))

    def forward(
        self,
        inputs: Tensor,
        data_samples: list[BaseDataElement] | None = None,
        mode: str = "tensor",
    ) -> Any:
        """Logits, or in mmengine's other modes the loss or the predictions."""
        if mode == "loss":
            labels = torch.cat([sample.gt_label for sample in data_samples or ()])
            labels = labels.to(inputs.device, non_blocking=inputs.is_cuda)
            inputs, targets = self.augment(inputs, labels) if self.training else (inputs, labels)
            return dict(loss=self.head.loss(self.head(self.backbone(inputs)), targets))
        logits = self.head(self.backbone(inputs))
        if mode == "tensor":
            return logits
        samples = data_samples or [BaseDataElement() for _ in logits]
        for sample, scores in zip(samples, logits.float().softmax(dim=1), strict=True):
            sample.pred_score = scores
            sample.pred_label = scores.argmax(dim=0, keepdim=True)
        return samples
