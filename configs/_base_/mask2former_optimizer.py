# Mask2Former's optimizer: a tenth of the rate for the backbone, no decay on norms and embeddings.
__embeddings = (
    "absolute_pos_embed",
    "relative_position_bias_table",
    "query_embed",
    "query_feat",
    "level_embed",
)
optim_wrapper = dict(
    type="OptimWrapper",
    constructor="LayerRateConstructor",
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(
        backbone_lr_mult=0.1,
        norm_decay_mult=0.0,
        custom_keys={key: dict(decay_mult=0.0) for key in __embeddings},
    ),
    clip_grad=dict(max_norm=0.01),
)
