# Grounding DINO, boxes for any class names, Swin-B from ImageNet-22K, 12 epochs
_base_ = "grounding_dino_swin_t_coco.py"

model = dict(
    backbone=dict(
        arch="base",
        window_size=12,
        drop_path_rate=0.3,
        init_cfg=dict(checkpoint="microsoft/swin-base-patch4-window12-384-in22k"),
    ),
    neck=dict(in_channels=[256, 512, 1024]),
)
