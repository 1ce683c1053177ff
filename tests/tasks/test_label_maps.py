import numpy as np
import pytest
import torch

from swin_dense.tasks.segmentation import stitching
from swin_dense.tasks.segmentation.stitching import ClassScores


@pytest.mark.parametrize("size", [(100, 90), (7, 9), (1, 40)])
@pytest.mark.parametrize("in_strips", [False, True])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("align_corners", [False, True])
def test_labels_are_those_of_torchs_resize(monkeypatch, align_corners, kind, in_strips, size):
    if in_strips:
        monkeypatch.setattr(stitching, "WHOLE_VALUES", 0)
        monkeypatch.setattr(stitching, "STRIP_VALUES", 3000)
    values = np.random.default_rng(0).random((5, 13, 17), np.float32)
    (expected,) = torch.nn.functional.interpolate(
        torch.tensor(values)[None], size, mode="bilinear", align_corners=align_corners
    )
    labels = np.full(size, -1)
    for window, scores in stitching.resize_in_strips(
        ClassScores(kind(values), align_corners), size
    ):
        labels[window] = stitching.arg_max(scores)
    assert np.array_equal(labels, expected.argmax(0))
