_base_ = [
    "../imports.py",
    "mmdet::grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py",
]

model = dict(
    type="PromptedGroundingDINO",
    backbone=dict(
        _delete_=True,
        type="SwinDense",
        arch="tiny",
        out_indices=(1, 2, 3),
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="microsoft/swin-tiny-patch4-window7-224"),
    ),
    language_model=dict(
        _delete_=True,
        type="ClassNameEncoder",
        vocab_size=30522,
        hidden_size=768,
        num_layers=12,
        num_attention_heads=12,
        feedforward_channels=3072,
    ),
    encoder=dict(num_cp=0),
    # Random features need their products scaled by 1/sqrt(256). The published weights bring 0.
    bbox_head=dict(contrastive_cfg=dict(log_scale=-2.77)),
)
# The classes are the prompt, so no layer counts them.
del _base_.model.bbox_head["num_classes"]

# Upstream has this model only inside a whole config.
for __key in set(_base_) - {"model"}:
    del _base_[__key]
