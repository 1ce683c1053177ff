import numpy as np
import pytest
import torch

from swin_dense.tasks import TASKS
from swin_dense.tasks.base import Request
from swin_dense.tasks.segmentation import stitching
from swin_dense.tasks.segmentation.stitching import ClassScores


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


class OnAnotherDevice(torch.Tensor):
    is_cpu = False


KINDS = dict(
    array=np.array,
    cpu=torch.tensor,
    accelerator=lambda values: torch.tensor(values).as_subclass(OnAnotherDevice),
)


@pytest.mark.parametrize("size", [(100, 90), (7, 9), (1, 40), (13, 17), (49, 62)])
@pytest.mark.parametrize(("classes", "input_size"), [(5, None), (5, (52, 67)), (30, (52, 67))])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("align_corners", [False, True])
def test_labels_are_those_of_torchs_resizes(
    either_way, align_corners, kind, classes, input_size, size
):
    expected = values = np.random.default_rng(0).random((classes, 13, 17), np.float32)
    unpadded = np.s_[1:50, 2:64] if input_size else np.s_[:, :]
    if input_size:
        expected = resized(values, input_size, align_corners)[:, 1:50, 2:64]
    expected = resized(expected, size, align_corners)

    scores = ClassScores(KINDS[kind](values), align_corners, True, input_size, unpadded)
    request = Request(tuple(map(str, range(classes))), confidence=True)
    found = TASKS["segmentation"].finish(scores, size, None, request)

    # Two classes that differ by a rounding error may swap.
    chosen = np.take_along_axis(expected.numpy(), found.label_map[None], axis=0)[0]
    np.testing.assert_allclose(chosen, expected.amax(0), atol=5e-6, rtol=0)
    np.testing.assert_allclose(found.confidence, 255 * expected.softmax(0).amax(0), atol=0.501)
