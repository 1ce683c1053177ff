# Mask2Former, Swin-L from ImageNet-22K, 640-pixel crops
_base_ = [
    "_base_/models/mask2former_semantic.py",
    "_base_/ade20k_640_mask2former.py",
    "_base_/mask2former_optimizer.py",
]

model = dict(
    data_preprocessor=dict(size=(640, 640), test_cfg=None),
    backbone=dict(
        arch="large",
        window_size=12,
        init_cfg=dict(checkpoint="microsoft/swin-large-patch4-window12-384-in22k"),
    ),
    decode_head=dict(in_channels=[192, 384, 768, 1536]),
)
