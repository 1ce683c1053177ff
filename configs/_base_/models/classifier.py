_base_ = "../imports.py"

model = dict(
    type="SwinClassifier",
    data_preprocessor=dict(
        type="FastImgDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="SwinDense",
        arch="tiny",
        out_indices=(3,),
        shift_small_maps=False,
        drop_path_rate=0.2,
    ),
    head=dict(type="PooledLinearHead", in_channels=768, num_classes=1000, label_smoothing=0.1),
    train_cfg=dict(erase_prob=0.25, mixup_alpha=0.8, cutmix_alpha=1.0),
)
