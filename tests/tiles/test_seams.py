import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.tasks.detection.stitching import join_objects
from swin_dense.tiles import Tiling
from tests.inference.perfect import CLASSES, detections_in


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), tile=st.sampled_from([48, 64, 100]), with_masks=st.booleans())
def test_each_object_comes_out_once_and_whole(seed, tile, with_masks):
    random, ids = np.random.default_rng(seed), np.zeros((170, 230), np.uint8)
    for number in range(1, 25):  # some are larger than a tile
        (top, left), (height, width) = random.integers(0, 200, 2), random.integers(8, 90, 2)
        if not ids[top : top + height, left : left + width].any():
            ids[top : top + height, left : left + width] = number
    tiling = Tiling.of(tile)
    tiles = ((each, detections_in(ids[each], with_masks)) for each in tiling.windows(ids.shape))
    found = join_objects(tiles, tiling, ids.shape, CLASSES)
    expected = detections_in(ids, with_masks)
    assert sorted(found.boxes.tolist()) == sorted(expected.boxes.tolist())
    if with_masks:
        assert {m["counts"] for m in found.masks} == {m["counts"] for m in expected.masks}
