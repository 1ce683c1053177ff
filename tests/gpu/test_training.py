"""Short mixed-precision runs of both models on a CUDA device."""

import json

import pytest
import torch

from tests.support.tiny import RECIPES

pytest.importorskip("mmengine")
pytestmark = pytest.mark.gpu


@pytest.fixture
def train(fresh_cli, shapes, tiny_config, tmp_path):
    def run(task, amp, backend, *more):
        flags = ["--iters", 60, "--batch-size", 2, "--image-size", 64, "--lr", 1e-3]
        flags += ["--amp", amp] if amp else []
        flags += ["--work-dir", tmp_path / "run", "--data", shapes, *more]
        flags += ["--cfg-options", f"model.backbone.backend={backend}"]
        env = dict(SWIN_DENSE_CACHE=str(tmp_path / "cache"))
        done = fresh_cli("train", tiny_config(RECIPES[task]), *flags, env=env)
        history = map(json.loads, (tmp_path / "run/history.jsonl").read_text().splitlines())
        losses = [entry["loss"] for entry in history if "loss" in entry]
        assert losses[-1] < 0.8 * losses[0]
        assert json.loads((tmp_path / "run/metrics.json").read_text())
        return done

    return run


@pytest.mark.parametrize(
    ("task", "amp", "backend"),
    [
        ("detection", "fp16", "triton"),
        ("detection", "bf16", "torch"),
        ("segmentation", "fp16", "torch"),
        ("segmentation", "bf16", "triton"),
    ],
)
def test_the_loss_falls(train, task, amp, backend):
    train(task, amp, backend)


def test_the_first_run_checks_the_backends(train):
    """On two GPUs where there are two: NCCL, SyncBN, and ranks that agree."""
    done = train("segmentation", None, "auto", "--nproc", min(2, torch.cuda.device_count()))
    assert "cuda" in done.output and ("bf16" in done.output or "fp16" in done.output)
    assert done.output.count("Backend: ") == 1 and " is wrong" not in done.output
