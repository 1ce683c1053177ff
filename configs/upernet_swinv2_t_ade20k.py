# UPerNet, Swin V2-T, window 16, 512-pixel crops
_base_ = "upernet_swin_t_ade20k.py"

model = dict(
    backbone=dict(
        variant="v2",
        window_size=16,
        init_cfg=dict(checkpoint="microsoft/swinv2-tiny-patch4-window8-256"),
    )
)
__spared = {key: dict(decay_mult=0.0) for key in ("cpb_mlp", "logit_scale", "q_bias", "v_bias")}
optim_wrapper = dict(
    constructor="LayerRateConstructor",
    optimizer=dict(lr=4e-5, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay=0.95, custom_keys=__spared),
)
