_base_ = ["../imports.py", "mmdet::_base_/models/mask-rcnn_r50_fpn.py"]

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
        type="FastStandardRoIHead",
        bbox_roi_extractor=dict(type="FastRoIExtractor"),
        bbox_head=dict(type="FastShared2FCBBoxHead"),
        mask_roi_extractor=dict(type="FastRoIExtractor"),
        mask_head=dict(type="FastFCNMaskHead"),
    ),
)
