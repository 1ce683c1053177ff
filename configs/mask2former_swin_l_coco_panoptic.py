# Mask2Former, panoptic, Swin-L from ImageNet-22K, 200 queries, 100 epochs
_base_ = "mask2former_swin_t_coco_panoptic.py"

model = dict(
    backbone=dict(
        arch="large",
        window_size=12,
        init_cfg=dict(checkpoint="microsoft/swin-large-patch4-window12-384-in22k"),
    ),
    panoptic_head=dict(num_queries=200, in_channels=[192, 384, 768, 1536]),
)

train_dataloader = dict(batch_size=1)
param_scheduler = [dict(_base_.param_scheduler[0], milestones=[655556, 710184], end=737500)]
train_cfg = dict(max_iters=737500)
