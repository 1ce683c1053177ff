# Mask2Former's COCO recipe, less its optimizer: large-scale jitter, 50 epochs counted in steps.
_base_ = "coco.py"

train_pipeline = [
    dict(type="LoadImage"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomResize", scale=(1024, 1024), ratio_range=(0.1, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(1024, 1024), recompute_bbox=True, allow_negative_crop=True),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(1e-5, 1e-5), by_mask=True),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))

param_scheduler = [
    dict(
        type="MultiStepLR",
        milestones=[327778, 355092],
        gamma=0.1,
        by_epoch=False,
        begin=0,
        end=368750,
    )
]
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=368750, val_interval=5000)

default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=5000),
    logger=dict(log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)

del _base_["optim_wrapper"]
