# Mask R-CNN with narrow heads and few proposals, Swin-T, 384 pixels
_base_ = ["_base_/models/lite_rcnn.py", "_base_/coco_lite.py"]
