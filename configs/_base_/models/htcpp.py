_base_ = "htc.py"

model = dict(
    neck=dict(type="GlobalAttentionFPN", drop_path_rate=0.2),
    roi_head=dict(
        bbox_head=[
            dict(
                head,
                type="FastShared4Conv1FCBBoxHead",
                conv_out_channels=256,
                conv_cfg=dict(type="FastConv2d"),
                norm_cfg=dict(type="SyncBN", requires_grad=True),
                reg_class_agnostic=True,
                reg_decoded_bbox=True,
                loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
            )
            for head in _base_.model.roi_head.bbox_head
        ],
    ),
    test_cfg=dict(
        rcnn=dict(
            score_thr=0.001,
            # From `split_thr` boxes on, mmcv would download and suppress them class by class.
            nms=dict(type="soft_nms", iou_threshold=0.5, split_thr=1_000_000),
        )
    ),
)
