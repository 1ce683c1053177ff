# Mask R-CNN, Swin V2-T, window 16, 36 epochs
_base_ = "mask_rcnn_swin_t_coco.py"

model = dict(
    backbone=dict(
        variant="v2",
        window_size=16,
        init_cfg=dict(checkpoint="microsoft/swinv2-tiny-patch4-window8-256"),
    )
)
__spared = {key: dict(decay_mult=0.0) for key in ("cpb_mlp", "logit_scale", "q_bias", "v_bias")}
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=__spared))
