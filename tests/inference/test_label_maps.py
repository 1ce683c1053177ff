import numpy as np
import pytest
import torch

from swin_dense.inference import label_maps
from swin_dense.inference.model import ClassScores


@pytest.mark.parametrize("size", [(100, 90), (7, 9), (1, 40)])
@pytest.mark.parametrize("in_strips", [False, True])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("align_corners", [False, True])
def test_labels_are_those_of_torchs_resize(monkeypatch, align_corners, kind, in_strips, size):
    if in_strips:
        monkeypatch.setattr(label_maps, "WHOLE_VALUES", 0)
        monkeypatch.setattr(label_maps, "STRIP_VALUES", 3000)
    values = np.random.default_rng(0).random((5, 13, 17), np.float32)
    (expected,) = torch.nn.functional.interpolate(
        torch.tensor(values)[None], size, mode="bilinear", align_corners=align_corners
    )
    labels = np.full(size, -1)
    for window, scores in label_maps.resized_strips(ClassScores(kind(values), align_corners), size):
        labels[window] = label_maps.arg_max(scores)
    assert np.array_equal(labels, expected.argmax(0))
