"""EMA, early stopping, layer rates and loggers, each through a stop and a resume."""

import json
import logging
import multiprocessing
import os
import signal

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from torch import nn

from swin_dense import SwinDense
from swin_dense.config import addons
from swin_dense.errors import ConfigError, Stopped
from swin_dense.training.engine import loggers
from swin_dense.training.processes import join_process_group
from tests.training.engine.runs import assert_identical, free_port, saved
from tests.training.engine.toy import run, score, toy_config

SCRIPT = {2: 0.1, 4: 0.3, 6: 0.3, 8: 0.2, 10: 0.4, 12: 0.1}


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("swin_dense"), "propagate", True)
    caplog.set_level(logging.INFO, "swin_dense")
    return caplog


def with_ema(folder, **changes):
    cfg = toy_config(folder, **changes)
    cfg.default_hooks.checkpoint.update(interval=1, save_best="score", rule="greater")
    addons.use_ema(cfg)
    return cfg


def test_ema_is_the_stated_average_and_is_what_everyone_gets(tmp_path):
    cfg = with_ema(tmp_path)
    runner = run(cfg)
    files = [saved(tmp_path / f"iter_{step}.pth") for step in range(1, 13)]
    for name in ("layers.0.weight", "layers.1.running_mean"):
        raw = [file["ema_state_dict"][f"module.{name}"] for file in files]
        average = raw[0]
        for step, weights in enumerate(raw[1:], 1):
            average = average + 9 / (9 + step) * (weights - average)
        assert not torch.allclose(average, raw[-1])
        torch.testing.assert_close(files[-1]["state_dict"][name], average)
        torch.testing.assert_close(runner.model.state_dict()[name], average)
    assert score(cfg, tmp_path / "iter_12.pth") == runner.metrics["score"]
    best = saved(runner.best_checkpoint)
    assert score(cfg, runner.best_checkpoint) == best["meta"]["best"][1]
    assert "ema_state_dict" not in best


def test_ema_resumes_exactly_from_a_signal_in_validation(tmp_path, log):
    run(with_ema(tmp_path / "whole"))
    with pytest.raises(Stopped):
        run(with_ema(tmp_path / "parts", fault=("signal_in_validation", [6])))
    run(with_ema(tmp_path / "parts"), resume="iter_6.pth")
    assert_identical(tmp_path / "parts/iter_12.pth", tmp_path / "whole/iter_12.pth")

    run(toy_config(tmp_path / "parts"), resume="iter_6.pth")
    raw = saved(tmp_path / "whole/iter_12.pth")["ema_state_dict"]
    for name, tensor in saved(tmp_path / "parts/iter_12.pth")["state_dict"].items():
        assert torch.equal(tensor, raw[f"module.{name}"])
    assert "drops them" in log.text


def patient(folder, patience, **changes):
    cfg = toy_config(folder, script=SCRIPT, **changes)
    cfg.default_hooks.checkpoint.update(interval=6, save_best="mAP")
    addons.stop_early(cfg, patience, "mAP")
    return cfg


def test_patience_counts_each_validation_once_across_resumes(tmp_path, log):
    with pytest.raises(ZeroDivisionError):
        run(patient(tmp_path, 2, fault=("crash", [7])))
    for checkpoint in ("iter_6.pth", "iter_8.pth"):  # a stopped run stays stopped
        runner = run(patient(tmp_path, 2), resume=checkpoint)
        assert runner.iter == 8 and runner.metrics["mAP"] == 0.2
        assert runner.stopped_early in log.text
        assert "step 8 of 12: mAP has not risen above 0.3 in 2" in runner.stopped_early
        assert "best_mAP_iter_6.pth" in runner.stopped_early  # which ties with step 4
        assert (tmp_path / "last_checkpoint").read_text().endswith("iter_8.pth")
    assert "cannot shorten" not in log.text
    longer = run(patient(tmp_path, 5), resume="iter_8.pth")
    assert longer.iter == 12 and not longer.stopped_early and "cannot shorten" in log.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="forks, which CUDA does not survive")
def test_two_ranks_stop_together_and_log_once(tmp_path):
    def work(rank, port):
        place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, MASTER_PORT=port)
        os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR="127.0.0.1")
        cfg = patient(tmp_path, 2, log_to=["tensorboard"])
        addons.use_ema(cfg)
        with join_process_group("pytorch"):
            assert run(cfg).iter == 8

    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=work, args=(rank, port)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    assert (tmp_path / "iter_8.pth").exists() and len([*tmp_path.glob("tensorboard/*")]) == 1


def test_an_early_stop_between_epochs_saves_that_epoch(tmp_path):
    cfg = patient(tmp_path, 1, train_cfg=dict(by_epoch=True, max_epochs=5))
    cfg.default_hooks.checkpoint.by_epoch = True
    run(cfg)
    assert sorted(p.name for p in tmp_path.glob("*.pth")) == ["best_mAP_epoch_1.pth", "epoch_2.pth"]


def test_a_checkpoint_holds_the_thresholds_of_its_own_weights(tmp_path):
    cfg = patient(tmp_path, 9)
    cfg.default_hooks.checkpoint.interval = 3
    run(cfg)
    found = {p.name: saved(p)["swin_dense"].get("validation") for p in tmp_path.glob("*.pth")}
    assert found == {
        "iter_3.pth": None,
        "iter_6.pth": {"score_thr": 0.3},
        "iter_9.pth": None,
        "iter_12.pth": {"score_thr": 0.1},
        "best_mAP_iter_10.pth": {"score_thr": 0.4},
    }


def test_layer_rates_fall_toward_the_stem_and_keep_the_weight_decay():
    backbone = SwinDense(embed_dims=8, depths=(1, 2), num_heads=(1, 1))
    model = nn.ModuleDict(dict(backbone=backbone, head=nn.Linear(1, 1)))
    optimizer = dict(type="AdamW", lr=1.0, weight_decay=0.1)
    paramwise = dict(custom_keys=dict(norm=dict(decay_mult=0)))
    cfg = Config(dict(optim_wrapper=dict(optimizer=optimizer, paramwise_cfg=paramwise)))
    addons.decay_by_layer(cfg, 0.5)
    cfg.optim_wrapper.paramwise_cfg.backbone_lr_mult = 0.25
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    rates = {names[group["params"][0]]: (group["lr"], group["weight_decay"]) for group in groups}
    assert len(rates) == len(names)
    expected = {
        "head.weight": (1, 0.1),
        "backbone.norm0.weight": (1 / 4, 0),
        "backbone.stages.1.blocks.1.norm1.bias": (1 / 8, 0),
        "backbone.stages.1.blocks.0.attn.qkv.weight": (1 / 16, 0.1),
        "backbone.stages.0.downsample.reduction.weight": (1 / 32, 0.1),
        "backbone.stages.0.blocks.0.norm2.weight": (1 / 32, 0),
        "backbone.patch_embed.proj.weight": (1 / 64, 0.1),
    }
    assert {name: rates[name] for name in expected} == expected


def test_a_resumed_run_takes_changed_layer_rates(tmp_path, log):
    cfg = toy_config(tmp_path)
    run(cfg)
    cfg.optim_wrapper.paramwise_cfg.bias_lr_mult = 2
    groups = run(cfg, resume="iter_8.pth").optim_wrapper.param_groups
    assert {group["lr"] for group in groups} == {0.05, 0.1} and "new one" in log.text


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda cfg: addons.decay_by_layer(cfg, 1.5), "at most 1"),
        (lambda cfg: addons.decay_by_layer(cfg, 0.9), "own Theirs"),
        (lambda cfg: addons.log_to(cfg, ["comet"]), "none of tensorboard"),
        (lambda cfg: addons.stop_early(cfg, 3, "mIoU"), "needs validation"),
    ],
)
def test_what_cannot_be_honoured_is_refused(edit, text):
    with pytest.raises(ConfigError, match=text):
        edit(Config(dict(optim_wrapper=dict(constructor="Theirs"))))


def test_a_logger_that_fails_does_not_end_the_run(tmp_path, monkeypatch, log):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(loggers._MLflow, "_send", lambda *_: 1 / 0)
    assert run(toy_config(tmp_path, log_to=["mlflow"])).iter == 12
    assert log.text.count("No longer logging to mlflow") == 1


def test_each_logger_has_one_run_across_a_resume(tmp_path, monkeypatch):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "WANDB_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))

    def logged(**changes):
        cfg = toy_config(tmp_path, **changes)
        addons.log_to(cfg, addons.LOGGERS)
        return cfg

    with pytest.raises(Stopped) as stop:
        run(logged(fault=("signal_in_validation", [6])))
    assert stop.value.signal == signal.SIGTERM
    (meta,) = tmp_path.glob("mlruns/*/*/meta.yaml")
    assert "status: 5" in meta.read_text()  # killed
    last = run(logged(), resume="iter_6.pth").metrics["score"]
    score(logged(), tmp_path / "iter_12.pth")  # which starts no run
    steps = [2, 4, 6, 8, 10, 12]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("score")
    assert [event.step for event in events] == steps and events[-1].value == pytest.approx(last)

    assert [*tmp_path.glob("mlruns/*/*/meta.yaml")] == [meta] and "status: 3" in meta.read_text()
    rows = [line.split() for line in (meta.parent / "metrics/score").read_text().splitlines()]
    assert [int(row[2]) for row in rows] == steps and float(rows[-1][1]) == pytest.approx(last)

    parts = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({part.name for part in parts}) == 1
    assert json.dumps(last).encode()[:8] in parts[-1].read_bytes()
