import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_dense.tasks.segmentation.stitching import Blender
from swin_dense.tiles import Tiling


def blended(scores_of, tiling, shape):
    blender, whole = Blender(tiling, shape[1:]), np.full(shape, np.nan, np.float32)
    for window in tiling.windows(shape[1:]):
        (rows, columns), scores = blender.add(window, scores_of(*window))
        assert np.isnan(whole[:, rows, columns]).all()
        whole[:, rows, columns] = np.asarray(scores)
    return whole


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    height=st.integers(1, 150),
    width=st.integers(1, 150),
    overlap=st.integers(8, 24),
    kind=st.sampled_from([np.array, torch.tensor]),
)
def test_tiles_that_agree_give_the_whole_images_scores(height, width, overlap, kind):
    scores = np.random.default_rng(0).random((4, height, width), np.float32)
    whole = blended(lambda ys, xs: kind(scores[:, ys, xs]), Tiling(48, overlap), scores.shape)
    np.testing.assert_allclose(whole, scores, atol=1e-6)


def test_scores_are_blended_not_voted():
    def scores(rows, columns):  # the left tile is three times as sure
        return np.tile(np.float32([3, 0] if columns.start == 0 else [0, 1])[:, None, None], 64)

    labels = blended(scores, Tiling(64, 32), (2, 1, 96)).argmax(0)
    assert labels[0].tolist() == [0] * 52 + [1] * 44  # the band is 40 to 56
