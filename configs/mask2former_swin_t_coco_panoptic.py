# Mask2Former, panoptic, Swin-T, 50 epochs
_base_ = [
    "_base_/models/mask2former.py",
    "_base_/coco_panoptic.py",
    "_base_/mask2former_optimizer.py",
]

__padding = dict(pad_seg=True, seg_pad_value=255)
model = dict(
    data_preprocessor=dict(
        batch_augments=[dict(_base_.model.data_preprocessor.batch_augments[0], **__padding)],
        **__padding,
    ),
    panoptic_head=dict(num_stuff_classes=53, loss_cls=dict(class_weight=[1.0] * 133 + [0.1])),
    panoptic_fusion_head=dict(num_stuff_classes=53),
    test_cfg=dict(panoptic_on=True),
)
