"""Tiling with models that are perfect within their tile, so the right answer is known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.images.rle import Patch
from swin_dense.inference import label_maps
from swin_dense.results import Detections
from swin_dense.tiles.grid import Tiling
from swin_dense.tiles.seams import joined_objects

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def detections_in(ids, with_masks):
    masks = [ids == number for number in np.unique(ids) if number]
    spans = [np.nonzero(mask) for mask in masks]
    boxes = [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] for ys, xs in spans]
    return Detections(
        boxes=np.array(boxes, np.float32).reshape(-1, 4),
        scores=np.full(len(masks), 0.9, np.float32),
        labels=np.zeros(len(masks), np.int64),
        masks=[Patch(0, 0, mask).to_rle(*ids.shape) for mask in masks] if with_masks else None,
        class_names=("thing",),
        height=ids.shape[0],
        width=ids.shape[1],
        image=ids,
    )


@seeded
@given(seed=st.integers(0, 999), tile=st.sampled_from([48, 64, 100]), with_masks=st.booleans())
def test_each_object_comes_out_once_and_whole(seed, tile, with_masks):
    random, ids = np.random.default_rng(seed), np.zeros((170, 230), np.uint8)
    for number in range(1, 25):  # some are larger than a tile
        (top, left), (height, width) = random.integers(0, 200, 2), random.integers(8, 90, 2)
        if not ids[top : top + height, left : left + width].any():
            ids[top : top + height, left : left + width] = number
    found = joined_objects(
        lambda rows, columns: detections_in(ids[rows, columns], with_masks), ids, Tiling.of(tile)
    )
    expected = detections_in(ids, with_masks)
    assert sorted(found.boxes.tolist()) == sorted(expected.boxes.tolist())
    if with_masks:
        assert {m["counts"] for m in found.masks} == {m["counts"] for m in expected.masks}


@seeded
@given(height=st.integers(1, 150), width=st.integers(1, 150), overlap=st.integers(8, 24))
def test_tiles_that_agree_give_the_whole_images_labels(height, width, overlap):
    scores = torch.randn(4, height, width, generator=torch.Generator().manual_seed(0))
    labels = label_maps.blended_classes(
        lambda rows, columns: scores[:, rows, columns].clone(),
        (height, width),
        Tiling(48, overlap),
        4,
    )
    assert np.array_equal(labels, scores.argmax(0))


def test_logits_are_blended_not_voted():
    def scores(rows, columns):  # the left tile is three times as sure
        sure = torch.tensor([3.0, 0.0] if columns.start == 0 else [0.0, 1.0])
        return sure.view(2, 1, 1).repeat(1, 1, 64)

    labels = label_maps.blended_classes(scores, (1, 96), Tiling(64, 32), 2)
    assert labels[0].tolist() == [0] * 52 + [1] * 44  # the band is 40 to 56


@pytest.mark.parametrize("align_corners", [False, True])
def test_strips_give_the_labels_of_one_resize(monkeypatch, align_corners):
    scores = torch.randn(5, 13, 17, generator=torch.Generator().manual_seed(0))
    whole = label_maps.best_classes(scores, (100, 90), align_corners)
    monkeypatch.setattr(label_maps, "WHOLE_VALUES", 0)
    monkeypatch.setattr(label_maps, "STRIP_VALUES", 3000)
    assert np.array_equal(label_maps.best_classes(scores, (100, 90), align_corners), whole)
