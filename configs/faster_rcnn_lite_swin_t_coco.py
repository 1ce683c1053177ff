# Faster R-CNN with narrow heads and few proposals, boxes only, Swin-T, 384 pixels
_base_ = "mask_rcnn_lite_swin_t_coco.py"

model = dict(type="FasterRCNN", data_preprocessor=dict(pad_mask=False))
train_pipeline = [
    dict(step, with_mask=False) if step.type == "LoadAnnotations" else step
    for step in _base_.train_pipeline
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_evaluator = dict(metric="bbox")
test_evaluator = dict(metric="bbox")

del _base_.model.roi_head["mask_head"], _base_.model.roi_head["mask_roi_extractor"]
