# Classifier, Swin V2-T from random weights, window 8, 256 pixels
_base_ = ["_base_/models/classifier.py", "_base_/imagenet_256.py"]

model = dict(backbone=dict(variant="v2", window_size=8))
__spared = {key: dict(decay_mult=0.0) for key in ("cpb_mlp", "logit_scale", "q_bias", "v_bias")}
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=__spared))
