# Mask2Former, instance masks, Swin-T, 50 epochs
_base_ = [
    "_base_/models/mask2former.py",
    "_base_/coco_mask2former.py",
    "_base_/mask2former_optimizer.py",
]
