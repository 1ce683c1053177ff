# Mask2Former's COCO recipe, with the panoptic labels: 80 classes of things, then 53 of stuff.
_base_ = "coco_mask2former.py"

__labels = dict(type="LoadPanopticLabels", things=80)
train_pipeline = [dict(type="LoadImage"), __labels, *_base_.train_pipeline[2:5]]
train_pipeline += [dict(type="PackDetInputs")]
test_pipeline = [
    dict(type="LoadImage"),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True),
    __labels,
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "true_segments"),
    ),
]
train_dataloader = dict(
    dataset=dict(
        type="CocoPanopticDataset",
        ann_file="annotations/panoptic_train2017.json",
        data_prefix=dict(img="train2017/", seg="annotations/panoptic_train2017/"),
        pipeline=train_pipeline,
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        type="CocoPanopticDataset",
        ann_file="annotations/panoptic_val2017.json",
        data_prefix=dict(img="val2017/", seg="annotations/panoptic_val2017/"),
        pipeline=test_pipeline,
    )
)
val_evaluator = test_evaluator = dict(_delete_=True, type="PanopticQualityMetric", things=80)

del _base_["tta_model"], _base_["tta_pipeline"]
