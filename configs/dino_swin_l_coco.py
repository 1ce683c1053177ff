# DINO, boxes only, Swin-L from ImageNet-22K, five levels, 12 epochs
_base_ = "dino_swin_t_coco.py"

model = dict(
    num_feature_levels=5,
    backbone=dict(
        arch="large",
        window_size=12,
        out_indices=(0, 1, 2, 3),
        with_cp=True,
        init_cfg=dict(checkpoint="microsoft/swin-large-patch4-window12-384-in22k"),
    ),
    neck=dict(in_channels=[192, 384, 768, 1536], num_outs=5),
    encoder=dict(layer_cfg=dict(self_attn_cfg=dict(num_levels=5))),
    decoder=dict(layer_cfg=dict(cross_attn_cfg=dict(num_levels=5))),
)
