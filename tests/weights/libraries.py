"""One small Swin, built by each library's own code, with every parameter random."""

import re

import torch

from swin_dense import SwinDense
from tests.backbone.nets import randomise

WIDTH, DEPTHS, HEADS, CLASSES = 8, (2, 2, 2, 2), (1, 2, 2, 4), 5
SIZE = dict(embed_dims=WIDTH, depths=DEPTHS, num_heads=HEADS)


def ours(**options):
    return SwinDense(**{**SIZE, **options}).eval()


def our_classifier_trunk(**options):
    return ours(out_indices=(3,), shift_small_maps=False, **options)


def mmdet_swin(seed=0, **options):
    import swin_dense.openmmlab  # noqa: F401  (mmdet needs mmcv's ops to import)

    from mmdet.models.backbones import SwinTransformer  # isort: skip

    net = randomise(SwinTransformer(**{**SIZE, **options}), seed)
    net.eval()
    return net


def mmseg_swin(seed=0, **options):
    import swin_dense.openmmlab  # noqa: F401

    from mmseg.models.backbones import SwinTransformer  # isort: skip

    net = randomise(SwinTransformer(**{**SIZE, **options}), seed)
    net.eval()
    return net


def timm_swin(seed=0, num_classes=CLASSES, **options):
    import timm

    size = dict(embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, num_classes=num_classes)
    net = timm.create_model("swin_tiny_patch4_window7_224", **size, **options)
    return randomise(net, seed).eval()


def torchvision_swin(seed=0, window=7, **options):
    from torchvision.models import SwinTransformer

    net = SwinTransformer(
        [4, 4], WIDTH, list(DEPTHS), list(HEADS), [window] * 2, num_classes=CLASSES, **options
    )
    return randomise(net, seed).eval()


def transformers_config(**options):
    from transformers import SwinConfig

    size = dict(embed_dim=WIDTH, depths=list(DEPTHS), num_heads=list(HEADS), num_labels=CLASSES)
    return SwinConfig(**{**size, **options}, out_features=[f"stage{i}" for i in (1, 2, 3, 4)])


def transformers_swin(kind="SwinForImageClassification", seed=0, **options):
    import transformers

    return randomise(getattr(transformers, kind)(transformers_config(**options)), seed).eval()


def transformers_v2(kind="Swinv2ForImageClassification", **options):
    import transformers

    size = dict(embed_dim=WIDTH, depths=list(DEPTHS), num_heads=list(HEADS), num_labels=CLASSES)
    config = transformers.Swinv2Config(**size, **options, out_indices=[1, 2, 3, 4])
    return randomise(getattr(transformers, kind)(config)).eval()


def torchvision_v2(window):
    from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

    parts = dict(block=SwinTransformerBlockV2, downsample_layer=PatchMergingV2)
    return torchvision_swin(window=window, **parts)


def official_classifier(timm_net):
    """The authors' names for timm's tensors: merging ends a stage, and buffers are saved."""
    state, index = {}, timm_net.layers[0].blocks[0].attn.relative_position_index
    for key, value in timm_net.state_dict().items():
        key = re.sub(r"(\d)(?=\.downsample)", lambda stage: str(int(stage[1]) - 1), key)
        state[key.replace("head.fc", "head")] = value
        if key.endswith("bias_table"):
            state[key.replace("bias_table", "index")] = index
    return state | {"layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49)}


def official_backbone(mmdet_state, prefix=""):
    """The authors' names and merge order for an OpenMMLab backbone's tensors under `prefix`."""
    names = {
        "stages.": "layers.",
        "w_msa.": "",
        "ffn.layers.0.0": "mlp.fc1",
        "ffn.layers.1": "mlp.fc2",
        "projection": "proj",
    }
    state = {}
    for key, value in mmdet_state.items():
        if key.startswith(prefix):
            for theirs, official in names.items():
                key = key.replace(theirs, official)
            if ".downsample." in key:
                cells = [(0, 0), (1, 0), (0, 1), (1, 1)]  # (row, column)
                value = torch.cat([value[..., 2 * row + column :: 4] for row, column in cells], -1)
        state[key] = value
    return state


def logits_of(trunk, state, head, x):
    pooled = trunk(x)[-1].mean(dim=(2, 3))
    return torch.nn.functional.linear(pooled, state[f"{head}.weight"], state[f"{head}.bias"])
