"""Our loading steps against mmdet's own, which they must equal pixel for pixel."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image
from torch.utils.data._utils.pin_memory import pin_memory

from swin_dense.config.files import load_config
from swin_dense.images import rle
from swin_dense.openmmlab.det.loading import LazyMasks
from swin_dense.training.engine.batches import SAMPLE, reseed, with_faster_steps

LOAD = [dict(type="LoadImage"), dict(type="LoadAnnotations", with_mask=True)]
PACK = dict(type="PackDetInputs")
# Steps that pad before flipping, and that edit the bitmaps in place.
UNUSUAL = [
    *LOAD,
    dict(type="Pad", size=(140, 100)),
    dict(type="RandomFlip", prob=0.9, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="Resize", scale=(61, 173)),
    dict(type="RandomErasing", n_patches=1, ratio=0.3),
    dict(type="RandomFlip", prob=0.5),
    dict(type="Rotate", prob=0.5),
    PACK,
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """One photo with two polygons as one object, a speckled crowd, a full mask and a bare box."""
    folder, random = tmp_path_factory.mktemp("loading"), np.random.default_rng(0)
    Image.fromarray(random.integers(256, size=(83, 125, 3), dtype=np.uint8)).save(folder / "a.png")
    outlines = [[3.5, 4, 60, 9, 30.2, 70], [90, 50, 125, 50, 125, 83]]
    objects = [
        dict(bbox=[3, 4, 122, 79], segmentation=outlines),
        dict(
            bbox=[0, 0, 125, 83], segmentation=rle.encode(random.random((83, 125)) < 0.2), iscrowd=1
        ),
        dict(bbox=[0, 0, 125, 83], segmentation=dict(size=[83, 125], counts=[0, 83 * 125])),
        dict(bbox=[20, 10, 90, 70]),
    ]
    content = dict(
        images=[dict(id=1, file_name=str(folder / "a.png"), height=83, width=125)],
        categories=[dict(id=1)],
        annotations=[dict(image_id=1, category_id=1, iscrowd=0) | each for each in objects],
    )
    (folder / "train.json").write_text(json.dumps(content))
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield dict(type="PreparedDataset", ann_file=str(folder / "train.json"))


@pytest.mark.parametrize("recipe", ["mask_rcnn_swin_t_coco", "mask2former_swin_t_coco", None])
def test_samples_equal_mmdets(dataset, recipe):
    pipeline = load_config(recipe).train_dataloader.dataset.pipeline if recipe else UNUSUAL
    loader = dict(dataset=dict(dataset, pipeline=pipeline))
    sides = [DATASETS.build(each["dataset"]) for each in (with_faster_steps(loader), loader)]
    for seed in range(10):
        samples = []
        for side in sides:
            reseed(seed, SAMPLE)
            samples.append(pickle.loads(pickle.dumps(side[0])))
        assert torch.equal(samples[0]["inputs"], samples[1]["inputs"])
        for group in ("gt_instances", "ignored_instances"):
            ours, theirs = (sample["data_samples"].get(group) for sample in samples)
            assert type(theirs.masks) is BitmapMasks
            assert isinstance(ours.masks, LazyMasks) or recipe != "mask_rcnn_swin_t_coco"
            assert torch.equal(ours.bboxes.tensor, theirs.bboxes.tensor)
            padded = (copy.deepcopy(each.masks).pad((1344, 1344)) for each in (ours, theirs))
            assert np.array_equal(*(each.masks for each in padded))


def test_a_box_among_outlines_has_an_empty_mask_also_in_tiles(dataset, tmp_path):
    whole = dict(dataset, pipeline=[*LOAD, PACK], test_mode=True)
    tiles = dict(type="TiledDataset", dataset=whole, tile=64, cache_dir=str(tmp_path))
    for settings in (whole, tiles):
        objects = DATASETS.build(settings)[0]["data_samples"].gt_instances
        assert (objects.masks.areas > 0).tolist() == [True, True, False]


def test_a_loader_pins_the_labels_too(dataset, monkeypatch):
    """Pinning needs CUDA, so a change of dtype stands for it."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.double)
    batch = pin_memory([DATASETS.build(dict(dataset, pipeline=[*LOAD, PACK]))[0]])
    objects = batch[0]["data_samples"].gt_instances
    tensors = batch[0]["inputs"], objects.labels, objects.bboxes.tensor
    assert {tensor.dtype for tensor in tensors} == {torch.float64} and len(objects.masks) == 3


@pytest.mark.parametrize("faster", [False, True])
@pytest.mark.parametrize("size", [(61, 173), (250, 166), (125, 83), (3, 1)])
def test_aligned_masks_are_pillows_and_the_rest_is_mmdets(dataset, faster, size):
    def load(*steps):
        loader = dict(dataset=dict(dataset, pipeline=[*LOAD, *steps]))
        return DATASETS.build((with_faster_steps(loader) if faster else loader)["dataset"])[0]

    ours, theirs = (load(dict(type=kind, scale=size)) for kind in ("AlignedResize", "Resize"))
    assert isinstance(ours["gt_masks"], LazyMasks) == faster
    expected = [Image.fromarray(mask).resize(size, Image.NEAREST) for mask in load()["gt_masks"]]
    assert np.array_equal(ours["gt_masks"].masks, expected)
    assert np.array_equal(ours["img"], theirs["img"])
    assert torch.equal(ours["gt_bboxes"].tensor, theirs["gt_bboxes"].tensor)
