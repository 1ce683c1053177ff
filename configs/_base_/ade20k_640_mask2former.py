# Mask2Former's ADE20K recipe at 640 pixels, less its optimizer.
_base_ = "ade20k_640.py"

__resize = dict(
    type="RandomChoiceResize",
    scales=[(2560, 640 * tenths // 10) for tenths in range(5, 21)],
    keep_ratio=True,
)
train_pipeline = [
    __resize if step.type == "RandomResize" else step for step in _base_.train_pipeline
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=0.0, by_epoch=False, begin=0, end=160000)]

del _base_["optim_wrapper"]
