"""Each object is painted in a value of its own, so the pixels say where its labels belong."""

import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

from swin_dense.images import rle
from swin_dense.openmmlab import augmentations as steps
from swin_dense.openmmlab.det.loading import LazyMasks

GEOMETRIC = {
    "rot90": steps.RandomQuarterTurn(),
    "rotate": steps.RandomTilt(prob=1),
    "mosaic": steps.RandomFourCorners(prob=1),
    "copy-paste": steps.RandomPaste(prob=1),
}
PAINT = 10  # the image's value for each step of the label


def sample(number, *, masks="lazy", channels=3, dtype=np.uint8):
    """Three L-shaped objects, labelled 3 * number + 1 and on, in an image of its own size."""
    height, width = 60 + 9 * number, 96 - 7 * number
    labels, boxes = np.zeros((height, width), np.uint8), []
    for place, (x, y) in enumerate([(0, 2 + number), (27, 30), (50, 8 + 3 * number)]):
        labels[y : y + 26, x : x + 22] = 3 * number + place + 1
        labels[y : y + 12, x + 12 : x + 22] *= masks is None  # a plain box is full
        boxes.append([x, y, x + 22, y + 26])
    own = np.unique(labels)[1:].astype(np.int64)
    results = dict(
        img=np.dstack([labels.astype(dtype) * PAINT] * channels),
        gt_seg_map=labels,
        gt_bboxes=HorizontalBoxes(np.array(boxes, np.float32)),
        gt_bboxes_labels=own,
        gt_ignore_flags=own == 2,
    )
    bitmaps = [labels == label for label in own]
    if masks == "lazy":
        patches = [rle.Patch.from_rle(rle.encode(each)) for each in bitmaps]
        results["gt_masks"] = LazyMasks.of(patches, np.arange(height), np.arange(width))
    elif masks:
        bitmaps[0] &= masks != "some"
        results["gt_masks"] = BitmapMasks(np.uint8(bitmaps), height, width)
    return results


def augmented(step, seed, **kind):
    np.random.seed(seed)
    others = [sample(number + 1, **kind) for number in range(getattr(step, "others", 0))]
    return step(dict(sample(0, **kind), mix_results=others))


def box_around(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("name", GEOMETRIC)
@pytest.mark.parametrize(
    ("masks", "channels", "dtype"),
    [("lazy", 3, np.uint8), ("drawn", 1, np.float32), ("lazy", 6, np.float32)],
)
def test_labels_stay_on_their_objects(name, masks, channels, dtype):
    changed = 0
    for seed in range(12):
        results = augmented(GEOMETRIC[name], seed, masks=masks, channels=channels, dtype=dtype)
        image, labels = results["img"], results["gt_seg_map"]
        assert image.dtype == dtype and image.shape == (*results["img_shape"], channels)
        assert "masks" not in vars(results["gt_masks"]), "the masks were drawn at full size"
        changed += not np.array_equal(labels, sample(0)["gt_seg_map"])
        agrees = (np.abs(image - PAINT * labels[..., None].astype(float)) < 0.6).all(axis=2)
        assert agrees[labels != 255].mean() >= (0.88 if name == "rotate" else 1)  # blurred edges

        found = results["gt_bboxes_labels"].tolist()
        assert sorted(found) == sorted({*labels.ravel().tolist()} - {0, 255})
        rows = zip(found, results["gt_bboxes"].numpy(), results["gt_masks"].masks, strict=True)
        for label, box, mask in rows:
            assert np.count_nonzero(mask != (labels == label)) <= (name == "rotate")
            assert box.tolist() == box_around(mask)
        areas = results["gt_masks"].areas
        expected = (np.array(found) == 2) | (areas < 0.2 * (26 * 22 - 12 * 10))
        assert results["gt_ignore_flags"].tolist() == expected.tolist()
    assert changed >= 6


@pytest.mark.parametrize("name", ["rot90", "rotate", "mosaic"])
def test_plain_boxes_stay_on_their_objects(name):
    for seed in range(12):
        results = augmented(GEOMETRIC[name], seed, masks=None)
        assert "gt_masks" not in results and len(results["gt_bboxes"]) > 0
        labels = results["gt_seg_map"]
        for label, box in zip(
            results["gt_bboxes_labels"], results["gt_bboxes"].numpy(), strict=True
        ):
            slack = 4.5 if name == "rotate" else 0  # the corners stick out of the ellipse's box
            assert np.abs(box - box_around(labels == label)).max() <= slack


def test_a_rotated_plain_box_fits_a_round_object():
    rows, columns = np.mgrid[:100, :120] + 0.5
    ellipse = ((columns - 40) / 30) ** 2 + ((rows - 60) / 10) ** 2 < 1
    for seed in range(6):
        np.random.seed(seed)
        labels = dict(gt_bboxes=np.array([[10.0, 50, 70, 70]]), gt_bboxes_labels=[0])
        results = steps.RandomTilt(prob=1)(dict(img=ellipse.astype(np.float32), **labels))
        assert np.abs(results["gt_bboxes"][0] - box_around(results["img"][..., 0] > 0.5)).max() < 1


@pytest.mark.parametrize("name", GEOMETRIC)
def test_an_object_without_an_outline_keeps_its_box_and_is_never_pasted(name):
    seen = set()
    for seed in range(12):
        results = augmented(GEOMETRIC[name], seed, masks="some")
        for label, area in zip(results["gt_bboxes_labels"], results["gt_masks"].areas, strict=True):
            assert (area == 0) == (label % 3 == 1)
            seen.add(label)
    assert 1 in seen and (name != "copy-paste" or 4 not in seen)


@pytest.mark.parametrize("name", GEOMETRIC)
def test_an_image_of_one_pixel_without_objects(name):
    def empty():
        labels = dict(gt_bboxes=HorizontalBoxes(np.zeros((0, 4))), gt_bboxes_labels=[])
        return dict(img=np.ones((1, 1, 3), np.uint8), gt_masks=BitmapMasks([], 1, 1), **labels)

    step = GEOMETRIC[name]
    results = step(dict(empty(), mix_results=[empty() for _ in range(getattr(step, "others", 0))]))
    assert results["gt_masks"].masks.shape == (0, 1, 1) and results["img"].shape == (1, 1, 3)


def test_quarter_turns_are_the_four_rotations_and_no_mirror_image():
    image = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
    np.random.seed(0)
    seen = {
        str(steps.RandomQuarterTurn()(dict(img=image))["img"][..., 0].tolist()) for _ in range(40)
    }
    rotations = [[0, 1, 2], [3, 4, 5]], [[2, 5], [1, 4], [0, 3]]
    rotations += [[5, 4, 3], [2, 1, 0]], [[3, 0], [4, 1], [5, 2]]
    assert seen == set(map(str, rotations))


def test_regions_are_pasted_without_their_background_or_ignored_pixels():
    def regions(number):
        results = {key: sample(number)[key] for key in ("img", "gt_seg_map")}
        results["gt_seg_map"][-20:, :9] = 255 * number
        return results

    np.random.seed(0)
    results = steps.RandomPaste(prob=1, regions=True)(dict(regions(0), mix_results=[regions(1)]))
    labels = results["gt_seg_map"]
    assert np.array_equal(results["img"][..., 0], PAINT * labels)
    changed = labels[labels != regions(0)["gt_seg_map"]]
    assert len({*changed}) == 2 and {*changed} < {4, 5, 6}


@pytest.mark.parametrize(
    ("channels", "dtype", "top"), [(3, np.uint8, 200), (4, np.uint8, 200), (3, np.float32, 4000)]
)
def test_colour_changes_the_values_and_keeps_their_kind(channels, dtype, top):
    np.random.seed(0)
    image = np.random.uniform(top / 4, top, (20, 30, channels)).astype(dtype)
    before = image.copy()
    after = steps.RandomColour()(dict(img=image))["img"]
    assert after.dtype == dtype and after.shape == image.shape and np.array_equal(image, before)
    assert not np.array_equal(after, image) and 0.5 < after.mean() / image.mean() < 1.5
    assert np.corrcoef(after[..., 0].ravel(), image[..., 0].ravel())[0, 1] > 0.8
