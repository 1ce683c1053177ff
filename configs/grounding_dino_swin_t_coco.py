# Grounding DINO, boxes for any class names, Swin-T, 12 epochs
_base_ = ["_base_/models/grounding_dino.py", "_base_/coco_dino.py"]

# swin-dense gives the model its prompt. Under OpenMMLab's own tools, the dataset does.
__pack = dict(
    type="PackDetInputs",
    meta_keys=(
        *("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
        *("flip", "flip_direction", "text"),
    ),
)
train_pipeline = [*_base_.train_pipeline[:-1], __pack]
test_pipeline = [*_base_.test_pipeline[:-1], __pack]
train_dataloader = dict(dataset=dict(return_classes=True, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(return_classes=True, pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(return_classes=True, pipeline=test_pipeline))
auto_scale_lr = dict(base_batch_size=32)
