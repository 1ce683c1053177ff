"""mmdet's own Grounding DINO and GLIP, on transformers 5 and without fairscale."""

from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...installation import require_packages
from . import repair


def _as_bias(attends: Tensor, dtype: torch.dtype) -> Tensor:
    return (~attends.bool()).to(dtype) * torch.finfo(dtype).min


@repair
def recompute_encoder_layers_with_torch() -> None:
    """Without this, an encoder's `num_cp` needs fairscale."""

    def recomputed(layer: Any) -> nn.Module:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return layer

    for name in ("deformable_detr_layers", "grounding_dino_layers"):
        module = import_module(f"mmdet.models.layers.transformer.{name}")
        vars(module)["checkpoint_wrapper"] = module.checkpoint_wrapper or recomputed


def _give_mask_its_heads(bert: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if (mask := kwargs["attention_mask"]).dim() == 3:
        kwargs["attention_mask"] = _as_bias(mask[:, None], bert.dtype)
    return args, kwargs


@repair
def run_mmdets_bert_on_transformers_5() -> None:
    """Without this, the tokenizer has no `batch_encode_plus`, and BERT refuses a 3-D mask."""
    encoder = import_module("mmdet.models.language_models.bert").BertModel
    upstream = encoder.__init__

    @wraps(upstream)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        require_packages("mmdet's own text encoder", "transformers")
        upstream(self, *args, **kwargs)
        if not hasattr(self.tokenizer, "batch_encode_plus"):
            self.tokenizer.batch_encode_plus = self.tokenizer.__call__
            bert = self.language_backbone.body.model
            bert.register_forward_pre_hook(_give_mask_its_heads, with_kwargs=True)

    encoder.__init__ = initialise


def _fused_text_layer(config: Any, **_: bool) -> nn.Module:
    """transformers' BERT layer on GLIP's dict. mmdet's only adds clamps at 50,000, for fp16."""
    from transformers.models.bert.modeling_bert import BertLayer

    class TextLayer(BertLayer):
        def forward(self, inputs: Any) -> Any:
            text = inputs["lang"]
            bias = _as_bias(text["masks"][:, None, None], text["hidden"].dtype)
            output = super().forward(text["hidden"], bias)
            text["hidden"] = output[0] if isinstance(output, tuple) else output
            return inputs

    return TextLayer(config)


@repair
def provide_glips_text_layers() -> None:
    """Without this, GLIP with `early_fuse` fails: mmdet imports a function that has moved."""
    if import_module("mmdet.models.utils.vlfuse_helper").apply_chunking_to_forward is None:
        head = import_module("mmdet.models.dense_heads.atss_vlfusion_head")
        vars(head)["BertEncoderLayer"] = _fused_text_layer
