_base_ = "mask_rcnn.py"

# Group norm lets narrow new layers learn at a high rate, with two images in a batch.
__norm = dict(type="GN", num_groups=8)
__pooling = dict(out_channels=64, roi_layer=dict(sampling_ratio=2))
bf16_on_cpu = True  # `swin-dense train` then uses the CPU's bf16 instructions, if it has them
model = dict(
    neck=dict(out_channels=64, norm_cfg=__norm),
    rpn_head=dict(in_channels=64, feat_channels=64),
    roi_head=dict(
        bbox_roi_extractor=__pooling,
        bbox_head=dict(in_channels=64, fc_out_channels=256),
        mask_roi_extractor=__pooling,
        mask_head=dict(in_channels=64, conv_out_channels=64, norm_cfg=__norm),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=500, max_per_img=300), rcnn=dict(sampler=dict(num=128))
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=150)),
)
