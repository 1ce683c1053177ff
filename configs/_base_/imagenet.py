# The official ImageNet-1K recipe: 300 epochs, 8 GPUs x 128 images.
_base_ = ["imports.py", "runtime.py"]

default_scope = "mmengine"
env_cfg = dict(cudnn_benchmark=True)  # every batch has one size

train_pipeline = [
    dict(type="LoadImage"),
    dict(type="RandomAreaCrop", crop_size=(224, 224)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandAugmentPhoto", magnitude=9),
    dict(type="PackClassifierInputs"),
]
test_pipeline = [
    dict(type="LoadImage"),
    dict(type="CentralAreaCrop", crop_size=(224, 224), fraction=0.875),
    dict(type="PackClassifierInputs"),
]
train_dataloader = dict(
    batch_size=128,
    num_workers=8,
    persistent_workers=True,
    pin_memory=True,
    drop_last=True,
    collate_fn=dict(type="default_collate"),  # the workers stack the images
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="ClassFolderDataset",
        data_root="data/imagenet",
        data_prefix=dict(img_path="train"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=64,
    num_workers=8,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="ClassFolderDataset",
        data_root="data/imagenet",
        data_prefix=dict(img_path="val"),
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="TopKAccuracy")
test_evaluator = val_evaluator

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(
        bias_decay_mult=0.0,  # unlike the dense recipes
        custom_keys=dict(
            absolute_pos_embed=dict(decay_mult=0.0),
            relative_position_bias_table=dict(decay_mult=0.0),
            norm=dict(decay_mult=0.0),
        ),
    ),
    clip_grad=dict(max_norm=5.0),
)
auto_scale_lr = dict(enable=False, base_batch_size=1024)
param_scheduler = [
    dict(
        type="LinearLR",
        start_factor=1e-3,
        by_epoch=True,
        begin=0,
        end=20,
        convert_to_iter_based=True,
    ),
    dict(
        type="CosineAnnealingLR",
        eta_min_ratio=0.01,
        by_epoch=True,
        begin=20,
        end=300,
        convert_to_iter_based=True,
    ),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=300, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

default_hooks = dict(checkpoint=dict(by_epoch=True, interval=1))
log_processor = dict(by_epoch=True)
