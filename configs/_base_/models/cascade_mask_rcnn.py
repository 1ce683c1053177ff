_base_ = ["../imports.py", "mmdet::_base_/models/cascade-mask-rcnn_r50_fpn.py"]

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
        type="FastCascadeRoIHead",
        bbox_roi_extractor=dict(type="FastRoIExtractor"),
        bbox_head=[
            dict(
                head,
                type="FastShared4Conv1FCBBoxHead",
                conv_out_channels=256,
                conv_cfg=dict(type="FastConv2d"),
                norm_cfg=dict(type="SyncBN", requires_grad=True),
                reg_class_agnostic=False,
                reg_decoded_bbox=True,
                loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
            )
            for head in _base_.model.roi_head.bbox_head
        ],
        mask_roi_extractor=dict(type="FastRoIExtractor"),
        mask_head=dict(type="FastFCNMaskHead"),
    ),
)
