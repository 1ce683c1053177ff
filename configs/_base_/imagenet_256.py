# The ImageNet-1K recipe at 256 pixels, for windows of 8 or 16.
_base_ = "imagenet.py"

train_pipeline, test_pipeline = (
    [dict(step, crop_size=(256, 256)) if "crop_size" in step else step for step in pipeline]
    for pipeline in (_base_.train_pipeline, _base_.test_pipeline)
)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
