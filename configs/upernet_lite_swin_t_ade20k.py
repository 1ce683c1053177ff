# UPerNet with narrow heads, Swin-T, 256-pixel crops
_base_ = "upernet_swin_t_ade20k.py"

bf16_on_cpu = True  # `swin-dense train` then uses the CPU's bf16 instructions, if it has them
model = dict(
    data_preprocessor=dict(size=(256, 256)),
    decode_head=dict(channels=96),
    auxiliary_head=dict(channels=64),
)
train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = (1024, 256)
train_pipeline[3].crop_size = (256, 256)
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = (1024, 256)
tta_pipeline = _base_.tta_pipeline
for __resize in tta_pipeline[1].transforms[0]:
    __resize.scale = (__resize.scale[0] // 2, __resize.scale[1] // 2)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
