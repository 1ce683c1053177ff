# Mask2Former, Swin-T, 512-pixel crops
_base_ = [
    "_base_/models/mask2former_semantic.py",
    "_base_/ade20k_mask2former.py",
    "_base_/mask2former_optimizer.py",
]
