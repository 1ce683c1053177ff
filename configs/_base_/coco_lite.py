# The COCO recipe at 384 pixels, for the lite models.
_base_ = "coco.py"

train_pipeline = [
    dict(type="RandomResize", scale=(640, 384), ratio_range=(0.6, 1.2), keep_ratio=True)
    if step.type == "RandomChoice"
    else step
    for step in _base_.train_pipeline
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = (640, 384)
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1].transforms[0] = [
    dict(type="Resize", scale=scale, keep_ratio=True)
    for scale in [(480, 288), (640, 384), (800, 480)]
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
