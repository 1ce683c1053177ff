import copy
import random

import numpy as np
import pytest
from mmdet.datasets.transforms import LoadAnnotations
from pycocotools import mask as coco_mask

from swin_dense.errors import InstallationError
from swin_dense.images.rle import run_lengths
from swin_dense.openmmlab.det import instaboost
from swin_dense.openmmlab.det.instaboost import RleInstaBoost

HEIGHT, WIDTH = 80, 100
# One object in two parts, whose outlines differ in length.
POLYGONS = [[20, 20, 50, 20, 50, 60, 20, 60], [60, 30, 75, 30, 68, 50]]
RLE = coco_mask.merge(coco_mask.frPyObjects(POLYGONS, HEIGHT, WIDTH))
PIXELS = coco_mask.decode(RLE).astype(bool)
MASKS = {
    "polygons": [[1, 1, 2, 2], *POLYGONS],
    "compressed": dict(size=RLE["size"], counts=RLE["counts"].decode()),
    "uncompressed": dict(size=RLE["size"], counts=run_lengths(RLE["counts"]).tolist()),
}


def scene(mask, ignore_flag=0):
    image = np.where(PIXELS[..., None], 250, 30).astype(np.uint8).repeat(3, axis=2)
    instance = dict(bbox=[20, 20, 75, 60], bbox_label=7, ignore_flag=ignore_flag, mask=mask)
    return dict(img=image, ori_shape=(HEIGHT, WIDTH), instances=[instance])


def boost(results):
    random.seed(1)
    np.random.seed(1)
    return RleInstaBoost(scale=(1.2, 1.2), color_prob=0, aug_ratio=1)(copy.deepcopy(results))


@pytest.mark.parametrize("kind", MASKS)
def test_pixels_mask_and_box_move_together(kind):
    results = LoadAnnotations(with_mask=True)(boost(scene(MASKS[kind])))
    (mask,) = results["gt_masks"].masks.astype(bool)
    bright = results["img"][..., 0] > 140
    assert mask.sum() == pytest.approx(1.2**2 * PIXELS.sum(), rel=0.06)
    assert (mask & bright).sum() / (mask | bright).sum() > 0.9
    assert results["gt_bboxes"].tensor.equal(results["gt_masks"].get_bboxes("hbox").tensor)
    assert results["gt_bboxes_labels"].tolist() == [7]


@pytest.mark.parametrize(
    "results",
    [
        pytest.param({**scene(POLYGONS), "instances": []}, id="empty"),
        pytest.param(scene(None), id="box only"),
        pytest.param(scene(POLYGONS, ignore_flag=1), id="crowd"),
        pytest.param({**scene(POLYGONS), "img": np.full((80, 100, 3), 4e3, "f4")}, id="16 bits"),
        pytest.param({**scene(POLYGONS), "img": np.ones((80, 100, 4), "u1")}, id="4 channels"),
    ],
)
def test_what_cannot_be_moved_is_left_as_it_is(results):
    boosted = boost(results)
    assert np.array_equal(boosted["img"], results["img"])
    assert boosted["instances"] == results["instances"]


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(instaboost, "find_spec", lambda name: None)
    with pytest.raises(InstallationError, match="pip install instaboostfast"):
        RleInstaBoost()
