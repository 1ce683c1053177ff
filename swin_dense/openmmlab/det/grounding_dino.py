"""Grounding DINO (arXiv 2303.05499) with class names as its prompt.

The encoder, decoder, head and losses are mmdet's, under mmdet's names. The text side is ours, and
the layers that see every image token compute the same values with less work.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
from mmcv.cnn import Linear
from mmcv.cnn.bricks.transformer import FFN
from mmdet.models import GroundingDINO
from mmdet.models.layers import SinePositionalEncoding
from mmdet.models.layers.transformer.grounding_dino_layers import (
    GroundingDinoTransformerDecoder,
    GroundingDinoTransformerEncoder,
)
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F

from ...checkpoints.files import StateDict
from ...checkpoints.grounding_dino import convert_weights
from ...errors import ConfigError
from ...ops.linear import in_float32_on_cpu, linear
from .text_encoder import EncodedNames, Prompt

_ROWS_IN_CACHE = 1024


class FoldedBiAttention(BiMultiHeadAttention):
    """Attention between N image tokens and L text tokens, in which no image token is projected.

    Upstream widens each image token to 1,024 channels twice, and narrows it once. Those three
    products are linear, so they can be applied to the few text tokens instead.
    """

    def forward(
        self,
        vision: Tensor,
        lang: Tensor,
        attention_mask_v: Tensor | None = None,
        attention_mask_l: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`attention_mask_v` marks the images' padding. Our prompts have none."""
        heads = self.num_heads, self.head_dim

        def by_head(layer: nn.Linear) -> tuple[Tensor, Tensor]:
            return layer.weight.unflatten(0, heads), layer.bias.unflatten(0, heads)

        keys = self.l_proj(lang).unflatten(2, heads) * self.scale
        weight, bias = by_head(self.v_proj)
        folded_keys = torch.einsum("blhd,hdc->bhlc", keys, weight).flatten(1, 2)
        key_biases = torch.einsum("blhd,hd->bhl", keys, bias).flatten(1)
        values = self.values_l_proj(lang).unflatten(2, heads)
        weight = self.out_v_proj.weight.unflatten(1, heads)
        folded_values = torch.einsum("blhd,chd->bchl", values, weight).flatten(2)

        to_images, pooled, totals = [], [], []
        for index, image in enumerate(vision):
            logits = linear(image, folded_keys[index], key_biases[index])  # (N, heads * L)
            over_text = self._drop(logits.unflatten(1, (self.num_heads, -1)).softmax(2))
            to_images.append(
                linear(over_text.flatten(1), folded_values[index], self.out_v_proj.bias)
            )
            if attention_mask_v is not None:
                logits = logits.masked_fill(attention_mask_v[index, :, None], -torch.inf)
            over_image = self._drop(logits.softmax(0))
            pooled.append(over_image.T @ image)
            totals.append(over_image.sum(0))  # 1 but for dropout
        weight, bias = by_head(self.values_v_proj)
        shape = len(vision), self.num_heads, lang.shape[1], -1
        to_text = torch.stack(pooled).view(shape) @ weight.mT
        to_text = to_text + torch.stack(totals).view(shape) * bias[:, None]
        return torch.stack(to_images), self.out_l_proj(to_text.transpose(1, 2).flatten(2))

    def _drop(self, probabilities: Tensor) -> Tensor:
        return F.dropout(probabilities, self.dropout, self.training)


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class ChunkedFFN(FFN):
    """In prediction on the CPU, the hidden layer stays in the cache. Whole, it has 160 MB."""

    def forward(self, x: Tensor, identity: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() or identity is not None or not in_float32_on_cpu(x):
            return super().forward(x, identity)
        chunks = x.flatten(0, -2).split(_ROWS_IN_CACHE)
        return torch.cat([FFN.forward(self, chunk) for chunk in chunks]).view(x.shape)


_FASTER_LAYERS: dict[type, type] = {
    BiMultiHeadAttention: FoldedBiAttention,
    FFN: ChunkedFFN,
    Linear: FastLinear,
    nn.Linear: FastLinear,
}


@MODELS.register_module()
class PromptedGroundingDINO(GroundingDINO):
    """Finds the classes that each sample's `text` lists, as mmdet's datasets give them with
    `return_classes=True`. No weight depends on those classes or on their number.
    """

    def __init__(self, language_model: dict, bbox_head: dict, **kwargs: Any) -> None:
        # The denoising queries' labels are places in the prompt, which has fewer names than tokens.
        head = {**bbox_head, "num_classes": bbox_head["contrastive_cfg"]["max_text_len"]}
        super().__init__(language_model, bbox_head=head, **kwargs)
        # mmcv warns that the text's tokens have no positions in the decoder, which is by design.
        warnings.filterwarnings("ignore", "position encoding of key", module="mmcv")
        warnings.filterwarnings("ignore", "torch.meshgrid")  # about mmdet's own calls
        # mmdet's layers take no types for their parts, and ours add no state to them.
        for part in (self.encoder, self.decoder, self.bbox_head):
            for layer in part.modules():
                layer.__class__ = _FASTER_LAYERS.get(type(layer), type(layer))

    def _init_layers(self) -> None:
        encoding, encoder, decoder = self.positional_encoding, self.encoder, self.decoder
        self.positional_encoding: Any = SinePositionalEncoding(**encoding)
        self.encoder: Any = GroundingDinoTransformerEncoder(**encoder)
        self.decoder: Any = GroundingDinoTransformerDecoder(**decoder)
        self.embed_dims = width = self.encoder.embed_dims
        self.query_embedding = nn.Embedding(self.num_queries, width)
        self.level_embed = nn.Parameter(torch.zeros(self.num_feature_levels, width))
        self.memory_trans_fc = FastLinear(width, width)
        self.memory_trans_norm = nn.LayerNorm(width)
        self.language_model = MODELS.build(self.language_model_cfg)
        self.text_feat_map = nn.Linear(self.language_model.hidden_size, width)

    def convert_weights(self, state: StateDict, path: Path) -> StateDict:
        """transformers' or mmdet's weights from the file `path`, under our names."""
        return convert_weights(state, path, self.state_dict())

    def loss(self, batch_inputs: Tensor, batch_data_samples: list) -> dict[str, Tensor]:
        names = self._encoded_names(batch_data_samples)
        labels = torch.cat([sample.gt_instances.labels for sample in batch_data_samples])
        prompt = names.prompt_for_training(labels)
        tokens = torch.zeros(len(prompt.spans), self.bbox_head.max_text_len)
        for row, span in zip(tokens, prompt.spans, strict=True):
            row[span.start : span.stop] = 1
        tokens = tokens.to(labels.device)
        samples = [sample.clone() for sample in batch_data_samples]
        for sample in samples:
            objects = sample.gt_instances.clone()
            if len(names.parts) > 1:  # an object whose name has no room is left out
                hits = objects.labels[:, None] == labels.new_tensor(prompt.labels)
                kept, places = hits.nonzero().unbind(1)
                objects = InstanceData(bboxes=objects.bboxes[kept], labels=places)
            objects.positive_maps = tokens[objects.labels]
            shape = len(objects), len(prompt.features)
            objects.text_token_mask = labels.new_ones(shape, dtype=torch.bool)
            sample.gt_instances = objects
        outputs = self._transform(self.extract_feat(batch_inputs), prompt, samples)
        return self.bbox_head.loss(**outputs, batch_data_samples=samples)

    def predict(self, batch_inputs: Tensor, batch_data_samples: list, rescale: bool = True) -> list:
        """A class's score is the mean of its tokens' scores. The backbone serves all parts."""
        levels = self.extract_feat(batch_inputs)
        metas = [sample.metainfo for sample in batch_data_samples]
        by_part = []
        for prompt in self._encoded_names(batch_data_samples).parts:
            outputs = self.bbox_head(**self._transform(levels, prompt, batch_data_samples))
            spans = {number: list(span) for number, span in enumerate(prompt.spans, 1)}
            found = self.bbox_head.predict_by_feat(*outputs, metas, [spans] * len(metas), rescale)
            for objects in found:
                objects.labels = objects.labels + prompt.labels[0]
            by_part.append(found)
        joined = [InstanceData.cat(list(parts)) for parts in zip(*by_part, strict=True)]
        limit = len(by_part[0][0])
        best = [each[each.scores.argsort(descending=True, stable=True)[:limit]] for each in joined]
        return self.add_pred_to_datasample(batch_data_samples, best)

    def _encoded_names(self, samples: list) -> EncodedNames:
        names = samples[0].get("text")
        if not names or isinstance(names, str) or any(s.get("text") != names for s in samples):
            raise ConfigError(
                f"{type(self).__name__} takes one list of class names as every sample's `text`. "
                "Give the dataset return_classes=True, and PackDetInputs the meta key 'text'."
            )
        return self.language_model(names)

    def _transform(self, levels: tuple[Tensor, ...], prompt: Prompt, samples: list) -> dict:
        count = len(samples)
        text = dict(
            embedded=self.text_feat_map(prompt.features).expand(count, -1, -1),
            position_ids=prompt.positions.expand(count, -1),
            masks=prompt.attends.expand(count, -1, -1),
            text_token_mask=prompt.attends.new_ones(count, len(prompt.features)),
        )
        return self.forward_transformer(levels, text, samples)
