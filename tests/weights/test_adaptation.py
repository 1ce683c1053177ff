"""Other windows, image sizes and channels."""

import pytest
import torch

from swin_dense import load_weights
from tests.backbone.nets import assert_same, images, randomise
from tests.weights.libraries import mmdet_swin, mmseg_swin, ours, transformers_swin


@pytest.mark.parametrize(("trained", "wanted"), [(7, 12), (12, 7)])
def test_tables_are_resized_as_in_mmseg(trained, wanted, tmp_path):
    path = str(tmp_path / "swin.pth")
    state = mmseg_swin(window_size=trained).state_dict()
    torch.save({key: value for key, value in state.items() if "index" not in key}, path)
    theirs = mmseg_swin(seed=1, window_size=wanted, init_cfg=dict(checkpoint=path))
    theirs.init_weights()

    net, x = ours(window_size=wanted), images(1, 60, 100)
    report = load_weights(net, path)
    assert_same(net(x), theirs(x))
    assert f"8 x relative_position_bias_table, resized from window {trained} to {wanted}" in str(
        report
    )


@pytest.mark.parametrize("channels", [1, 2, 4, 13])
def test_the_stem_answers_a_grey_image_as_before(channels):
    trained, net, grey = (
        randomise(ours()),
        ours(in_channels=channels),
        images(1, 40, 52, channels=1),
    )
    report = load_weights(net, trained.state_dict())
    assert report.adapted == {"patch_embed.proj.weight": f"spread from 3 to {channels} channels"}
    assert_same(net(grey.expand(-1, channels, -1, -1)), trained(grey.expand(-1, 3, -1, -1)))


def test_the_first_channels_keep_their_colours():
    trained, net = randomise(ours()), ours(in_channels=4)
    load_weights(net, trained.state_dict())
    stem = net.patch_embed.proj.weight
    torch.testing.assert_close(stem[:, :3], 0.75 * trained.patch_embed.proj.weight)


@pytest.mark.parametrize("size", [(64, 64), (32, 96)])
def test_a_flat_position_embedding_becomes_a_grid(size):
    options = dict(use_abs_pos_embed=True, pretrain_img_size=size)
    theirs, net, x = mmseg_swin(**options), ours(**options), images(1, *size)
    assert load_weights(net, theirs.state_dict()).adapted == {}
    assert_same(net(x), theirs(x))


def test_the_position_embedding_is_resized_as_in_transformers():
    theirs = transformers_swin("SwinBackbone", use_absolute_embeddings=True, image_size=64)
    net, x = ours(use_abs_pos_embed=True, pretrain_img_size=96), images(1, 96, 96)
    report = load_weights(net, theirs.state_dict())
    assert report.adapted == {"absolute_pos_embed": "resized from 16x16 to 24x24"}
    assert_same(net(x), theirs(x, interpolate_pos_encoding=True).feature_maps)


def test_the_report_accounts_for_every_tensor_once():
    net = ours(window_size=5, in_channels=1, use_abs_pos_embed=True)
    report = load_weights(net, mmdet_swin(out_indices=(1, 2, 3)).state_dict())
    assert sorted([*report.loaded, *report.adapted, *report.fresh]) == sorted(net.state_dict())
    assert "left fresh: absolute_pos_embed, norm0" in str(report)
