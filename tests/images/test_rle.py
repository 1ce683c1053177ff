"""Run-length masks, against pycocotools."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from swin_dense.images import rle


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.98, 1])
def test_every_form_of_a_mask_agrees_with_pycocotools(share):
    random = np.random.default_rng(0)
    for height, width in [(1, 1), (1, 9), (9, 1), (37, 300)]:
        mask = random.random((height, width)) < share
        theirs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        ours = dict(size=[height, width], counts=theirs["counts"].decode())
        plain = dict(ours, counts=rle.run_lengths(theirs["counts"]).tolist())
        assert rle.encode(mask) == ours and rle.area(ours) == mask.sum()
        for form in (theirs, ours, plain):
            assert rle.to_rle(form, height, width) == ours
            assert np.array_equal(rle.decode(form), mask)
            patch = rle.Patch.from_rle(form)
            assert patch.to_rle(height, width) == ours
            assert np.array_equal(patch.within(0, 0, width, height), mask)
        for counts in (ours["counts"], plain["counts"], str(theirs["counts"])):
            assert rle.validated([height, width], counts) == ours


def test_polygons_are_joined_and_degenerate_ones_skipped():
    found = rle.to_rle([[1, 1, 4, 1, 4, 3, 1, 3], [0, 0, 5, 5], [6, 0, 8, 0, 8, 1, 6, 1]], 5, 9)
    assert (rle.area(found), rle.bounds(found)) == (8, [1, 0, 7, 3])
    assert rle.to_rle([[0, 0, 5, 5]], 5, 9) == rle.encode(np.zeros((5, 9)))


@pytest.mark.parametrize("counts", [[5, 5], [50, -5], "", "~~", "o", [[45]]])
def test_runs_that_would_crash_pycocotools_are_refused(counts):
    with pytest.raises(ValueError, match="counts"):
        rle.validated([5, 9], counts)
