from dataclasses import replace

import numpy as np
import pytest
import supervision
from pycocotools import mask as coco_mask

from swin_dense.errors import ConfigError
from swin_dense.images import rle
from swin_dense.images.colours import colour_of
from swin_dense.images.drawing import draw_instances
from swin_dense.tasks.classification.result import Classification
from swin_dense.tasks.segmentation.result import Segmentation
from tests.inference.perfect import CLASSES, PerfectModel, scene

GREY = np.full((300, 400, 3), 90, np.uint8)


def objects():
    model = PerfectModel()
    (found,) = model.run([model.prepare(scene(300, 400), native_size=False)])
    return replace(found, image=GREY)


def tinted(pixel, label):
    """Whether `pixel` lies part of the way from the grey image to the class's colour."""
    share = (pixel - 90.0) / (np.array(colour_of(label)) - 90.0)
    return share.min() > 0.25 and np.ptp(share) < 0.1


def test_objects_are_drawn_where_they_are_in_their_classes_colours():
    picture = np.array(objects().draw())
    assert picture.shape == GREY.shape and (picture[130:] == 90).all() and (GREY == 90).all()
    assert tinted(picture[35, 20], 1) and tinted(picture[45, 135], 2)
    assert tinted(picture[95, 110], 0)
    assert (picture[35, 40] == 90).all()  # the ring's hole
    assert tuple(picture[111, 92]) == colour_of(0)  # the disc's box
    assert (picture[95, 30] == 90).all()  # a score of 0.2
    assert tinted(np.array(objects().draw(score_thr=0.1))[95, 30], 1)


def test_a_reduced_picture_has_its_objects_in_place():
    picture = np.array(objects().draw(max_side=200))
    assert picture.shape == (150, 200, 3) and tinted(picture[50, 55], 0)
    assert (picture[80:] == 90).all()


def test_regions_are_drawn_in_their_classes_colours_over_a_legend():
    labels = np.repeat(np.uint8([[0, 2]]), 200, axis=1).repeat(300, axis=0)
    regions = Segmentation(label_map=labels, class_names=CLASSES, height=300, width=400, image=GREY)
    picture = np.array(regions.draw())
    assert tinted(picture[5, 5], 0) and tinted(picture[5, 395], 2)
    legend = set(map(tuple, picture[300:].reshape(-1, 3).tolist()))
    assert [colour_of(label) in legend for label in range(3)] == [True, False, True]


def test_a_classification_is_written_below_its_image():
    first, second = (
        Classification(
            scores=np.array(scores), class_names=CLASSES, height=300, width=400, image=GREY
        ).draw()
        for scores in ([0.7, 0.2, 0.1], [0.1, 0.2, 0.7])
    )
    assert (np.array(first)[:300] == 90).all() and np.array(first)[300:].min() < 50
    assert first != second


def test_detections_are_indexed_and_filtered():
    found = objects()
    for part, kept in [
        (found[-1], [3]),
        (found[1:3], [1, 2]),
        (found[[2, 0]], [2, 0]),
        (found[found.scores > 0.7], [0, 1]),
        (found.filter(classes=CLASSES[1]), [0, 3]),
        (found.filter(score_thr=0.5, classes=CLASSES[:2]), [0, 2]),
        (found[[]], []),
    ]:
        assert part.to_dict()["detections"] == [found.to_dict()["detections"][i] for i in kept]
    assert [one.names[0] for one in found] == found.names
    with pytest.raises(TypeError, match="filter"):
        found[found.names == "cat"]
    with pytest.raises(ConfigError, match="dog"):
        found.filter(classes=["dog"])


def test_supervision_gets_the_same_objects():
    found = objects()
    theirs = found.to_supervision()
    assert np.array_equal(theirs.xyxy, found.boxes) and list(theirs["class_name"]) == found.names
    assert np.array_equal(theirs.confidence, found.scores)
    assert np.array_equal(theirs.class_id, found.labels)
    assert np.array_equal(theirs.mask, [found.mask(index) for index in range(4)])
    painted = supervision.MaskAnnotator().annotate(GREY.copy(), theirs)
    assert np.array_equal((painted != 90).any(axis=2), scene(300, 400).any(axis=2))
    assert len(found[:0].to_supervision()) == 0


def test_overlapping_masks_tint_the_photo_once():
    disc = objects()[[2] * 20]
    once, stacked = (
        np.array(draw_instances(GREY, x.boxes, x.labels, ["", ""], masks=x.masks))
        for x in (disc[0], disc)
    )
    assert tinted(stacked[95, 110], 0) and np.array_equal(stacked[95, 110], once[95, 110])


def test_polygons_fill_to_the_masks_and_crops_are_the_boxes():
    found = replace(objects(), image=scene(300, 400))
    assert [len(parts) for parts in found.polygons()] == [1, 2, 1, 1]
    for index, parts in enumerate(found.polygons()):
        rles = coco_mask.frPyObjects([part.ravel().tolist() for part in parts], 300, 400)
        assert coco_mask.iou([coco_mask.merge(rles)], [found.masks[index]], [0]) >= 0.98
    empty = replace(found[0], masks=[rle.encode(np.zeros((300, 400), bool))])
    assert empty.polygons() == [[]]
    (corners,) = replace(found, masks=None).polygons()[3]
    assert corners.tolist() == [[20, 85], [45, 85], [45, 105], [20, 105]]
    assert np.array_equal(found.crops()[3], found.image[85:105, 20:45])
    assert np.array_equal(found.crops(margin=25)[3], found.image[60:130, :70])


def test_supervision_gets_a_mask_for_each_class():
    labels = np.where(scene().any(axis=2), scene()[..., 1] // 100, 255).astype(np.uint8)
    regions = Segmentation(label_map=labels, class_names=CLASSES, height=120, width=160)
    theirs = regions.to_supervision()
    assert tuple(theirs["class_name"]) == CLASSES
    assert np.array_equal(theirs.mask, [labels == label for label in theirs.class_id])
    assert theirs.xyxy[2].tolist() == [90, 15, 150, 55]
    assert len(replace(regions, label_map=np.full_like(labels, 255)).to_supervision()) == 0
