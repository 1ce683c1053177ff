import shutil

import pytest
from mmengine import hooks
from torch.utils.data import DataLoader

from swin_dense.errors import CheckpointError, ConfigError
from tests.training.engine.toy import run, score, toy_config


def best_by(key, folder, **changes):
    cfg = toy_config(folder, **changes)
    cfg["default_hooks"]["checkpoint"].update(save_best=key, rule="greater")
    return cfg


@pytest.mark.parametrize(
    "hook",
    [
        dict(type="EMAHook", momentum=0.3),
        dict(type="EarlyStoppingHook", monitor="score", rule="greater", patience=99),
    ],
    ids=lambda hook: hook["type"],
)
def test_a_test_scores_what_training_scored_with_mmengines_hooks(tmp_path, hook):
    cfg = toy_config(tmp_path, custom_hooks=[hook])
    trained = run(cfg).metrics["score"]
    assert score(cfg, tmp_path / "iter_12.pth") == trained


def test_the_best_checkpoint_goes_by_this_runs_key_and_spares_other_files(tmp_path):
    script = {2: 0.1, 4: 0.2, 6: 0.0, 8: 0.5, 10: 0.7, 12: 0.6}
    short = dict(type="IterBasedTrainLoop", max_iters=4, val_interval=2)
    run(best_by("score", tmp_path, script=script, train_cfg=short))
    run(best_by("mAP", tmp_path, script=script, train_cfg=short), resume="iter_4.pth")
    shutil.copy(tmp_path / "best_mAP_iter_4.pth", tmp_path / "best_so_far.pth")
    runner = run(best_by("mAP", tmp_path, script=script), resume="iter_4.pth")
    assert runner.best_checkpoint == tmp_path / "best_mAP_iter_10.pth"
    names = sorted(path.name for path in tmp_path.glob("best_*"))
    assert names == ["best_mAP_iter_10.pth", "best_score_iter_4.pth", "best_so_far.pth"]


def test_resuming_with_another_optimizer_is_refused(tmp_path):
    cfg = toy_config(tmp_path)
    run(cfg)
    cfg.optim_wrapper.optimizer.type = "SGD"
    with pytest.raises(CheckpointError, match="its optimizer is AdamW, not SGD"):
        run(cfg, resume="iter_4.pth")


def test_a_best_key_that_is_no_score_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="'mIoU' is none of the scores, which are score"):
        run(best_by("mIoU", tmp_path))


def test_the_private_names_that_the_engine_uses_exist(tmp_path):
    """An override of a name that mmengine has dropped would otherwise never be called."""
    runner = run(toy_config(tmp_path))
    for owner, names in [
        (runner.train_loop, "_iter _epoch _decide_current_val_interval"),
        (runner.optim_wrapper, "_accumulative_counts"),
        (runner.model, "_run_forward"),
        (DataLoader([0]), "_iterator"),
        (hooks.CheckpointHook, "_save_checkpoint_with_step _save_best_checkpoint _init_rule"),
        (hooks.EMAHook, "_swap_ema_parameters"),
        (hooks.EarlyStoppingHook, "_check_stop_condition"),
    ]:
        assert all(hasattr(owner, name) for name in names.split()), owner
