_base_ = ["../imports.py", "mmdet::htc/htc_r50_fpn_1x_coco.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinDense",
        arch="tiny",
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="microsoft/swin-tiny-patch4-window7-224"),
    ),
    neck=dict(in_channels=[96, 192, 384, 768], conv_cfg=dict(type="FastConv2d")),
    rpn_head=dict(type="FastRPNHead"),
    roi_head=dict(
        type="FastHybridTaskCascadeRoIHead",
        bbox_roi_extractor=dict(type="FastRoIExtractor"),
        bbox_head=[
            dict(head, type="FastShared2FCBBoxHead") for head in _base_.model.roi_head.bbox_head
        ],
        mask_roi_extractor=dict(type="FastRoIExtractor"),
        mask_head=[dict(head, type="FastHTCMaskHead") for head in _base_.model.roi_head.mask_head],
        semantic_roi_extractor=dict(type="FastRoIExtractor"),
        semantic_head=dict(conv_cfg=dict(type="FastConv2d")),
    ),
)

# Upstream has this model only inside a whole config.
for __key in set(_base_) - {"model"}:
    del _base_[__key]
