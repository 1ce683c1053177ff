"""Training and testing from Python, all in this one process."""

import inspect
import json
import logging
import shutil
import signal
import sys

import pytest
import torch

import swin_dense as sd
from swin_dense.errors import CheckpointError, ConfigError, OutputError
from tests.support.tiny import RECIPES

QUICK = dict(batch_size=2, image_size=32, seed=0)


@pytest.fixture(autouse=True)
def _log_to_caplog(caplog):
    caplog.set_level(logging.INFO, "swin_dense")


@pytest.fixture(scope="module")
def segmentor(tiny_config):
    return tiny_config(RECIPES["segmentation"])


@pytest.fixture(scope="module")
def run(segmentor, shapes, tmp_path_factory):
    """Two epochs of two steps, each of two batches. Tests change only copies of it."""
    folder = tmp_path_factory.mktemp("api")
    data = shutil.copytree(shapes, folder / "data")
    settings = {"accumulate": 2, "model.decode_head.act_cfg": dict(type="GELU")}
    return sd.train(
        segmentor, data=data, work_dir=folder / "run", epochs=2, cfg_options=settings, **QUICK
    )


def stored(run):
    return torch.load(run.last, weights_only=True)


def process_state():
    logger = logging.getLogger("swin_dense")
    return dict(
        signals=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        logging=(logger.level, logger.propagate, [*logger.handlers], [*logging.root.handlers]),
    )


def test_a_model_learns_and_its_folder_stands_for_the_best_checkpoint(segmentor, shapes, tmp_path):
    """The rate leaps in the last step, which ruins the model."""
    before = process_state()
    leap = dict(type="MultiStepLR", milestones=[49], gamma=300, by_epoch=False)
    settings = dict(recipe="finetune", iters=50, lr=1e-3, batch_size=4, image_size=64, seed=0)
    overrides = {"param_scheduler": [leap], "train_cfg.val_interval": 49}
    run = sd.train(segmentor, data=shapes, work_dir=tmp_path, cfg_options=overrides, **settings)
    assert process_state() == before
    assert run.scores["mIoU"] > 45  # calling everything background scores 21
    assert list(run.per_class)[1:] == ["ball", "crate", "cone"]
    assert (run.checkpoint.name, run.last.name) == ("best_mIoU_iter_49.pth", "iter_50.pth")
    assert sd.evaluate(tmp_path).scores == run.scores != sd.evaluate(run.last).scores
    assert json.loads((tmp_path / "metrics.json").read_text()) == run.scores
    assert run.report == tmp_path / "report.html"


def test_a_dry_run_estimates_the_time_and_writes_nothing(segmentor, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = sd.train(segmentor, data=shapes, iters=5000, dry_run=True, **QUICK)
    assert run.plan.length.steps == 5000 and "5,000 steps of" in str(run)
    assert not [*tmp_path.iterdir()]


def test_a_run_that_failed_early_starts_again_without_its_lock_file(segmentor, shapes, tmp_path):
    with pytest.raises(sd.UserError, match="absent"):
        sd.train(
            segmentor, data=shapes, work_dir=tmp_path, iters=1, pretrained="absent.pth", **QUICK
        )
    (tmp_path / ".lock").unlink(missing_ok=True)  # as on Windows
    (tmp_path / "history.jsonl").touch()
    assert sd.train(segmentor, data=shapes, work_dir=tmp_path, iters=1, **QUICK).scores


def test_the_schedule_follows_accumulation_given_as_an_override(run):
    checkpoint = stored(run)
    assert checkpoint["meta"]["iter"] == 4
    assert checkpoint["optimizer"]["param_groups"][0]["lr"] == 0


def test_a_test_leaves_trainings_results_and_names_its_split(run, tmp_path):
    folder = shutil.copytree(run.work_dir, tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert sd.evaluate(folder).scores == run.scores
    on_train = sd.evaluate(folder, split="train")
    assert on_train.scores != run.scores and on_train.report.parent == folder / "test-train"
    assert "train" in on_train.report.read_text().partition("<body")[2][:600]
    assert before == {path: path.read_bytes() for path in before}


def test_the_checkpoints_model_is_the_one_tested(run, segmentor, tmp_path, caplog):
    assert sd.evaluate(run.checkpoint, config=segmentor, work_dir=tmp_path).scores == run.scores
    assert "not the model" not in caplog.text
    other = {"model.decode_head.act_cfg.type": "ReLU"}
    sd.evaluate(run.checkpoint, config=segmentor, work_dir=tmp_path, cfg_options=other)
    assert "act_cfg.type was 'GELU' and is now 'ReLU'" in caplog.text


@pytest.mark.parametrize("with_config", [False, True])
def test_a_checkpoint_cannot_make_a_test_import_code(run, segmentor, tmp_path, with_config):
    content = stored(run)
    config = content["swin_dense"]["config"]
    config["model"]["decode_head"]["type"] = "antigravity.fly"
    config["plan"]["overrides"] = {"model.decode_head.type": "antigravity.fly"}
    torch.save(content, tmp_path / "theirs.pth")
    config = segmentor if with_config else None
    with pytest.raises(CheckpointError, match=r"antigravity\.fly"):
        sd.evaluate(tmp_path / "theirs.pth", config=config, work_dir=tmp_path / "out")
    assert "antigravity" not in sys.modules


def test_a_final_config_is_refitted_to_another_batch_and_length(run, segmentor, tmp_path):
    again = sd.train(run.work_dir / segmentor.name, work_dir=tmp_path, batch_size=4, epochs=3)
    assert stored(again)["meta"]["iter"] == 3
    assert stored(again)["swin_dense"]["config"]["param_scheduler"][-1]["end"] == 3


def test_a_moved_run_resumes_where_it_lies_and_notices_edited_data(
    run, segmentor, tmp_path, caplog
):
    folder = shutil.copytree(run.work_dir, tmp_path / "renamed")
    resumed = sd.train(folder / segmentor.name, resume=True, epochs=3)
    assert resumed.last == folder / "epoch_3.pth"
    assert "after step 4" in caplog.text and "has changed" not in caplog.text

    data = shutil.copytree(run.work_dir.parent / "data", tmp_path / "edited")
    file = data / "annotations/instances_train.json"
    labels = json.loads(file.read_text())
    file.write_text(json.dumps(labels | dict(annotations=labels["annotations"][1:])))
    sd.train(folder / segmentor.name, resume=True, epochs=3, data=data)
    assert "has changed" in caplog.text


@pytest.mark.parametrize("name", ["metrics.json", "report.html", "history.jsonl"])
def test_a_users_file_in_the_work_folder_stays(segmentor, shapes, tmp_path, name):
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        with pytest.raises(OutputError, match=name):
            sd.train(segmentor, data=shapes, work_dir=tmp_path, iters=1)
    assert (tmp_path / name).read_text() == "mine"


def test_a_config_inherits_by_name_and_imports_a_module_beside_it(segmentor, shapes, tmp_path):
    (tmp_path / "my_own_hook.py").write_text(
        "from pathlib import Path\n"
        "from mmengine.hooks import Hook\n"
        "from mmengine.registry import HOOKS\n"
        "@HOOKS.register_module()\n"
        "class MyOwnHook(Hook):\n"
        "    def after_train(self, runner):\n"
        "        Path(runner.work_dir, 'lr').write_text(str(runner.optim_wrapper.defaults['lr']))\n"
    )
    slim = "embed_dims=8, depths=[1, 1, 1, 1], num_heads=[1, 1, 1, 1], init_cfg=None"
    (tmp_path / "mine.py").write_text(
        '_base_ = "swin_dense::upernet_swin_t_ade20k.py"\n'
        'custom_imports = dict(imports=["my_own_hook"])\n'
        'custom_hooks = [dict(type="MyOwnHook")]\n'
        f"model = dict(backbone=dict({slim}), auxiliary_head=None,\n"
        "    decode_head=dict(in_channels=[8, 16, 32, 64], channels=8))\n"
        "train_dataloader = val_dataloader = dict(num_workers=0, persistent_workers=False)\n"
    )
    (tmp_path / "run").mkdir()
    (tmp_path / "run/mine.py").write_text("# my notes")
    how = dict(recipe="paper", iters=1, auto_scale_lr=True, **QUICK)
    run = sd.train(tmp_path / "mine.py", data=shapes, work_dir=tmp_path / "run", **how)
    assert float((tmp_path / "run/lr").read_text()) == 6e-5 and str(tmp_path) not in sys.path
    assert stored(run)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(6e-5 / 8)
    assert (tmp_path / "run/mine.py").read_text() == "# my notes"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(epochs="12"), "`epochs` takes a whole number above 0, not '12'"),
        (dict(batch_size=True), "`batch_size` takes a whole number"),
        (dict(lr=float("nan")), "`lr` takes a number above 0"),
        (dict(no_flip="false"), "`no_flip` takes True or False"),
        (dict(data=3), "`data` takes a path"),
        (dict(cfg_options=["a=1"]), "`cfg_options` takes a dict"),
        (dict(epoch=3), "Did you mean `epochs`?"),
        (dict(iters=1, epochs=1), "`iters` or `epochs`"),
    ],
)
def test_mistakes_speak_of_keywords(keywords, message):
    with pytest.raises(ConfigError) as raised:
        sd.train("swin_t_imagenet", **keywords)
    assert message in str(raised.value) and "--" not in str(raised.value)


def test_help_lists_the_keywords():
    assert {"config", "data", "epochs"} <= inspect.signature(sd.train).parameters.keys()
    assert "split: the split to score" in sd.evaluate.__doc__


def test_named_images_and_labels_are_remembered(segmentor, shapes, tmp_path):
    where = dict(images=shapes / "train", labels=shapes / "annotations/instances_train.json")
    run = sd.train(segmentor, work_dir=tmp_path, iters=1, **where, **QUICK)
    assert sd.evaluate(tmp_path).scores == run.scores
    assert sd.check(**where).splits.keys() == {"train", "val"}
