_base_ = ["../imports.py", "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinDense",
        arch="tiny",
        out_indices=(1, 2, 3),
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="microsoft/swin-tiny-patch4-window7-224"),
    ),
    neck=dict(in_channels=[192, 384, 768]),
)

# Upstream has this model only inside a whole config.
for __key in set(_base_) - {"model"}:
    del _base_[__key]
