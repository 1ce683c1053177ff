from unittest import mock

import torch
from torch import nn

from swin_dense.openmmlab.det.global_attention import GlobalBlock

NAMES = {
    "qkv.": "self_attn.in_proj_",
    "proj.": "self_attn.out_proj.",
    "fc1.": "linear1.",
    "fc2.": "linear2.",
    "norm1.": "norm1.",
    "norm2.": "norm2.",
}


def test_equals_torchs_transformer_layer_and_a_norm():
    torch.manual_seed(0)
    block = GlobalBlock(64, drop_path_rate=0.2).eval()
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    layer = nn.TransformerEncoderLayer(64, 2, 256, 0, "gelu", batch_first=True, norm_first=True)
    ours = block.state_dict()
    layer.load_state_dict(
        {new + kind: ours[old + kind] for old, new in NAMES.items() for kind in ("weight", "bias")}
    )
    feature_map = torch.randn(2, 64, 3, 5)
    expected = block.norm_out(layer(feature_map.permute(0, 2, 3, 1).reshape(2, 15, 64)))
    torch.testing.assert_close(block(feature_map).permute(0, 2, 3, 1), expected.view(2, 3, 5, 64))


def test_cudnn_is_not_asked_to_plan_for_each_size():
    allowed = []

    def attend(query, key, value):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return value

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attend):
        GlobalBlock(32, 0)(torch.randn(1, 32, 2, 2))
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()
