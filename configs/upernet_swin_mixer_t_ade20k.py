# UPerNet, Swin-Mixer-T, 512-pixel crops
_base_ = "upernet_swin_t_ade20k.py"

model = dict(
    backbone=dict(
        variant="mixer",
        window_size=8,
        num_heads=(4, 8, 16, 32),
        init_cfg=dict(
            checkpoint="https://github.com/SwinTransformer/storage/releases/download/v1.0.5/"
            "swin_mlp_tiny_c24_patch4_window8_256.pth"
        ),
    )
)
