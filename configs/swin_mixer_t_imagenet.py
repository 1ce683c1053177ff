# Classifier, Swin-Mixer-T from random weights, window 8, 256 pixels
_base_ = ["_base_/models/classifier.py", "_base_/imagenet_256.py"]

model = dict(backbone=dict(variant="mixer", window_size=8, num_heads=(4, 8, 16, 32)))
