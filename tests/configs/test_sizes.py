"""Every config against the paper's parameter and FLOP counts, and against `info`'s list."""

import json

import pytest

from swin_dense.cli.info import PAPER_SCORES, SIZES_FILE
from swin_dense.diagnostics.costs import count_costs, published_size, total_of
from swin_dense.shipped import shipped_configs
from tests.configs.models import config

# Parameters: of the same model in mmdet, mmseg or timm where whole numbers, else the paper's
# millions. FLOPs: the paper's, in G; docs/models.md explains each None.
PUBLISHED = {
    "mask_rcnn_swin_t_coco": (47_794_602, 267),
    "mask_rcnn_swin_t_1x_coco": (47_794_602, 267),
    "mask_rcnn_swin_s_coco": (69_112_506, 359),
    "cascade_mask_rcnn_swin_t_coco": (85_629_804, 745),
    "cascade_mask_rcnn_swin_s_coco": (106_947_708, 838),
    "cascade_mask_rcnn_swin_b_coco": (144_977_002, 982),
    "htcpp_swin_b_coco": (160.0, 1043),
    "htcpp_swin_l_coco": (284.0, 1470),
    "atss_swin_t_coco": (35_734_548 - 2 * 96, 215),  # less the unused stride-4 norm
    "sparse_rcnn_swin_t_coco": (109_689_154, None),
    "upernet_swin_t_ade20k": (60.0, 945),
    "upernet_swin_s_ade20k": (81.0, 1038),
    "upernet_swin_b_ade20k": (121.0, 1188),
    "upernet_swin_b_22k_ade20k": (121.0, 1841),
    "upernet_swin_l_22k_ade20k": (234.0, None),
    "swin_t_imagenet": (28_288_354, 4.5),
    "swin_s_imagenet": (49_606_258, 8.7),
    "swin_b_imagenet": (87_768_224, 15.4),
    "swin_l_22k_384_imagenet": (196_735_516, 103.9),
    "swinv2_t_imagenet": (28_347_154, 5.94),
    "swin_mixer_t_imagenet": (20_386_632, 4.03),
    "mask2former_swin_t_coco": (47_421_643, None),
    "mask2former_swin_s_coco": (68_739_547, None),
    "mask2former_swin_t_ade20k": (47_439_633, None),
    "mask2former_swin_l_ade20k": (215_488_779, None),
    "dino_swin_l_coco": (218_332_544, None),
}


@pytest.mark.parametrize("name", shipped_configs())
def test_size_is_as_listed_and_as_published(name):
    cfg = config(name)
    width, height = published_size(cfg)
    total = total_of(count_costs(cfg, (width, height)))
    counted = total.parameters
    listed = json.loads(SIZES_FILE.read_bytes()).get(name)
    assert listed == [counted, total.multiply_adds, f"{width}x{height}"], "run tools/count_sizes.py"
    parameters, flops = PUBLISHED.get(name, (None, None))
    if parameters:
        assert (counted if isinstance(parameters, int) else round(counted / 1e6)) == parameters
    if flops:
        assert total.multiply_adds / 1e9 == pytest.approx(flops, rel=0.005)


def test_every_published_size_and_score_is_of_a_shipped_config():
    assert {*PUBLISHED, *PAPER_SCORES} <= {*shipped_configs()}


def test_attention_is_counted():
    """Equation 2 of the paper, with the MLP, the merging and the stem."""
    expected = 56 * 56 * 96 * 48
    for stage, depth in enumerate((2, 2, 6, 2)):
        tokens, width = (56 >> stage) ** 2, 96 << stage
        expected += depth * tokens * (12 * width**2 + 2 * 49 * width)
        expected += tokens * 2 * width**2 if stage < 3 else 0
    backbone = count_costs(config("swin_t_imagenet"), (224, 224))[0]
    assert backbone.multiply_adds == expected


@pytest.mark.parametrize("name", shipped_configs())
def test_every_config_imports_us_before_it_reads_anything_else(name):
    """What plain `Config.fromfile` depends on. `text` joins the files in reading order."""
    assert config(name).text.splitlines()[0].endswith("imports.py")
