from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from swin_dense.tasks import TASKS
from swin_dense.tasks.base import Request
from swin_dense.tasks.segmentation import stitching
from swin_dense.tasks.segmentation.stitching import ClassScores
from tests.support.device import DEVICE, on_device


def resized(values, size, align_corners):
    return torch.nn.functional.interpolate(
        torch.as_tensor(values)[None], size, mode="bilinear", align_corners=align_corners
    )[0]


@pytest.fixture(params=["whole", "in strips"])
def either_way(request, monkeypatch):
    if request.param == "in strips":
        monkeypatch.setattr(stitching, "WHOLE_VALUES", 0)
        monkeypatch.setattr(stitching, "STRIP_VALUES", 3000)
        monkeypatch.setattr(stitching, "CACHED_VALUES", 9000)


SIZES = [(100, 90), (7, 9), (1, 40), (13, 17), (49, 62)]
HEADS = [(5, None), (5, (52, 67)), (40, (52, 67))]  # classes, and the input's size


def check_labels(kind, align_corners, classes, input_size, size):
    expected = values = np.random.default_rng(0).random((classes, 13, 17), np.float32)
    unpadded = np.s_[1:50, 2:64] if input_size else np.s_[:, :]
    if input_size:
        expected = resized(values, input_size, align_corners)[:, 1:50, 2:64]
    expected = resized(expected, size, align_corners)

    scores = ClassScores(kind(values), align_corners, True, input_size, unpadded)
    request = Request(tuple(map(str, range(classes))), confidence=True)
    found = TASKS["segmentation"].finish(scores, size, None, request)

    assert np.array_equal(found.label_map, expected.argmax(0))
    np.testing.assert_allclose(found.confidence, 255 * expected.softmax(0).amax(0), atol=0.501)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("align_corners", [False, True])
def test_labels_are_those_of_torchs_resizes(either_way, align_corners, kind, head, size):
    check_labels(kind, align_corners, *head, size)


@on_device
def test_labels_are_the_same_on_a_device(either_way):
    for align_corners, head, size in product([False, True], HEADS, SIZES):
        check_labels(partial(torch.tensor, device=DEVICE), align_corners, *head, size)
