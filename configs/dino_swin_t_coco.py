# DINO, boxes only, Swin-T, four levels, 12 epochs
_base_ = ["_base_/models/dino.py", "_base_/coco_dino.py"]
