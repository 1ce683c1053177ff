"""mmengine's own loader opens what mmengine saves. The repair reads its private `_schemes`."""

import pickle

import pytest
import torch
from mmengine.runner import checkpoint as upstream

import swin_dense.openmmlab  # noqa: F401
from swin_dense.checkpoints.unpickling import TORCH_RESTRICTS_LOADING
from tests.weights.foreign import save_as_mmengine


@pytest.mark.skipif(not TORCH_RESTRICTS_LOADING, reason="this torch opens any pickle")
def test_a_runners_checkpoint_opens_with_its_log_history(tmp_path):
    path = str(save_as_mmengine({"weight": torch.ones(2)}, tmp_path / "epoch_12.pth"))
    with pytest.raises(pickle.UnpicklingError):
        upstream.load_from_local(path, "cpu")
    content = upstream.CheckpointLoader.load_checkpoint(path)
    assert content["message_hub"]["log_scalars"]["train/loss"].mean() == 2
    assert content["state_dict"]["weight"].tolist() == [1, 1]
