# DINO's COCO recipe: 12 epochs, with images that hold no object.
_base_ = "coco_boxes.py"

train_pipeline = _base_.train_pipeline
# Before the crop, the long side has no limit to speak of.
train_pipeline[3].transforms[1][0].scales = [(4200, side) for side in (400, 500, 600)]
train_dataloader = dict(
    dataset=dict(filter_cfg=dict(_delete_=True, filter_empty_gt=False), pipeline=train_pipeline)
)

optim_wrapper = dict(
    constructor="LayerRateConstructor",
    optimizer=dict(weight_decay=1e-4),
    paramwise_cfg=dict(_delete_=True, backbone_lr_mult=0.1),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = [dict(_base_.param_scheduler[1], milestones=[11], end=12)]
train_cfg = dict(max_epochs=12)
