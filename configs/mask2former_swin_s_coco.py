# Mask2Former, instance masks, Swin-S, 50 epochs
_base_ = "mask2former_swin_t_coco.py"

model = dict(
    backbone=dict(arch="small", init_cfg=dict(checkpoint="microsoft/swin-small-patch4-window7-224"))
)
