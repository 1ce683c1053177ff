"""A Dice loss that gives each class in a batch the same say, however few its pixels."""

from typing import Any

from mmengine.registry import MODELS
from torch import Tensor, nn

_FLOOR = 0.05  # bounds the say of a class that has a few stray pixels in the batch


@MODELS.register_module()
class BatchDiceLoss(nn.Module):
    """The negative log of the soft Dice score, averaged over the classes in the batch's labels.

    The score's gradient vanishes with the score, so without the log a missed class stays missed.
    Each class's score pools the labelled pixels of all images. mmseg's DiceLoss pools the classes
    of each image instead, so that the large ones decide it.
    """

    loss_name = "loss_dice"

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, logits: Tensor, labels: Tensor, ignore_index: int = 255, **_: Any) -> Tensor:
        """(N, classes, H, W) and (N, H, W). A pixel sampler's weights are not used."""
        valid = labels != ignore_index
        index = (labels * valid).unsqueeze(1)
        probs = logits.float().softmax(1) * valid.unsqueeze(1)
        zeros = probs.new_zeros(logits.shape[1])
        overlap = zeros.index_add(0, index.flatten(), probs.gather(1, index).flatten())
        area = zeros.index_add(0, index.flatten(), valid.flatten().float())
        dice = 2 * overlap / (probs.sum((0, 2, 3)) + area).clamp(min=1)
        present = area > 0
        losses = -((dice + _FLOOR) / (1 + _FLOOR)).log()
        return self.loss_weight * (losses * present).sum() / present.sum().clamp(min=1)
