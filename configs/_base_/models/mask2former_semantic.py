_base_ = ["../imports.py", "mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinDense",
        arch="tiny",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="microsoft/swin-tiny-patch4-window7-224"),
    ),
    decode_head=dict(in_channels=[96, 192, 384, 768]),
)

# Upstream has this model only inside a whole config.
for __key in set(_base_) - {"model"}:
    del _base_[__key]
