"""Runs that are killed, signalled or damaged end with the weights of an unbroken one."""

import os
import shutil
import signal

import pytest
import torch

from tests.training.engine.runs import assert_identical, metrics, options, saved

DROP_PATH = "model.backbone.drop_path_rate=0.3"
WORKERS = ("train_dataloader.num_workers=2", "train_dataloader.persistent_workers=True")
EVERY_TWO = "default_hooks.checkpoint.interval=2"
KEEP_ALL = "default_hooks.checkpoint.max_keep_ckpts=-1"
STEPS = ["--iters", 6, "--batch-size", 2]


@pytest.fixture(scope="module")
def unbroken(cli, command, tmp_path_factory):
    """Six steps of UPerNet, with checkpoints after 2, 4 and 6."""
    folder = tmp_path_factory.mktemp("unbroken")
    train = command("segmentation", folder, *STEPS, "--resume")
    done = cli(*train, *options(DROP_PATH, EVERY_TWO, KEEP_ALL))
    assert "starting afresh" in done.output
    return folder


def test_killed_then_resumed_with_workers(cli, command, unbroken, tmp_path):
    train = command("segmentation", tmp_path, *STEPS)
    killed = cli(*train, *options(DROP_PATH, EVERY_TWO, *WORKERS, fault=("kill", [4])), ok=False)
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / "last_checkpoint").read_text() == str(tmp_path / "iter_2.pth")
    done = cli(*train, "--resume", "--val-loss", *options(DROP_PATH, EVERY_TWO, *WORKERS))
    assert "after step 2" in done.output
    assert_identical(tmp_path / "iter_6.pth", unbroken / "iter_6.pth")
    scores = metrics(tmp_path)
    assert scores.pop("val_loss") > 0 and scores == metrics(unbroken)


def test_signals_in_the_middle_of_an_epoch(cli, command, tmp_path):
    """The whole process group is signalled, as by a terminal or a scheduler."""
    epochs = ["--epochs", 2, "--batch-size", 3, "--val-loss"]
    cli(*command("detection", tmp_path / "whole", *epochs), *options(DROP_PATH))
    train = command("detection", tmp_path / "parts", *epochs, "--resume")
    for number, step, workers in [(signal.SIGINT, 2, WORKERS), (signal.SIGTERM, 4, ())]:
        run = cli.start(*train, *options(DROP_PATH, *workers, fault=("await_signal", [step])))
        run.wait_until("waiting in")
        os.killpg(run.pid, number)
        done = run.wait(ok=False)
        assert done.returncode == 128 + number and f"iter_{step}.pth" in done.stderr
    cli(*train, *options(DROP_PATH, *WORKERS))
    assert_identical(tmp_path / "parts/epoch_2.pth", tmp_path / "whole/epoch_2.pth")
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert len(list((tmp_path / "parts").glob("best_*.pth"))) == 1
    assert len(list((tmp_path / "parts").glob("[ei]*.pth"))) == 1


def test_damaged_checkpoints_are_named_and_passed_over(cli, command, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "moved")
    os.truncate(folder / "iter_6.pth", 5000)
    content = bytearray((folder / "iter_4.pth").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "iter_4.pth").write_bytes(content)
    done = cli(*command("segmentation", folder, *STEPS, "--resume"), *options(DROP_PATH))
    assert "iter_6.pth is damaged" in done.stderr and "iter_4.pth is damaged" in done.stderr
    assert_identical(folder / "iter_6.pth", unbroken / "iter_6.pth")


def test_a_full_disk_keeps_the_last_whole_checkpoint(cli, command, unbroken, tmp_path):
    train = command("segmentation", tmp_path, *STEPS)
    done = cli(*train, *options(DROP_PATH, EVERY_TWO, fault=("fill_disk", [3])), ok=False)
    assert "Cannot write" in done.stderr and "iter_4.pth" in done.stderr
    assert [path.name for path in tmp_path.glob("*iter_*")] == ["iter_2.pth"]
    assert_identical(tmp_path / "iter_2.pth", unbroken / "iter_2.pth")


def test_no_past_batch_is_loaded(cli, command, unbroken, tmp_path):
    late = saved(unbroken / "iter_2.pth")
    late["meta"]["iter"], late["schedule"]["steps"] = 100_000, 100_002
    late["schedule"]["schedulers"], late["param_schedulers"] = None, []
    torch.save(late, tmp_path / "iter_100000.pth")
    pipeline = [dict(type=t) for t in ("Announce", "LoadImage", "LoadLabelMap", "PackSegInputs")]
    settings = DROP_PATH, "param_scheduler=None", f"train_dataloader.dataset.pipeline={pipeline}"
    train = command("segmentation", tmp_path, "--iters", 100_002, "--batch-size", 2, "--resume")
    done = cli(*train, *options(*settings, fault=("crash", [])))
    assert done.stdout.count("loading an image") == 4


def test_a_longer_run_follows_the_longer_schedule(cli, command, unbroken, tmp_path):
    shutil.copy(unbroken / "iter_6.pth", tmp_path)
    train = command("segmentation", tmp_path, "--iters", 9, "--batch-size", 2, "--resume")
    every_step = options(DROP_PATH, "default_hooks.checkpoint.interval=1", KEEP_ALL)
    assert "new one" in cli(*train, *every_step).stderr
    rates = [
        saved(tmp_path / f"iter_{n}.pth")["optimizer"]["param_groups"][0]["lr"] for n in (7, 8)
    ]
    assert rates == pytest.approx([1e-3 / 8, 0])  # mmengine's linear decay ends a step early


def test_another_model_or_other_classes_are_refused(cli, command, unbroken, shapes, tmp_path):
    before = {path: path.read_bytes() for path in unbroken.glob("*.p[yt]*")}
    train = command("segmentation", unbroken, *STEPS, "--resume")
    refusal = cli(*train, *options(DROP_PATH, "model.decode_head.channels=16"), ok=False).stderr
    assert "model.decode_head.channels was 32 and is now 16" in refusal

    data = shutil.copytree(shapes, tmp_path / "renamed")
    for file in data.glob("annotations/*.json"):
        file.write_text(file.read_text().replace("crate", "box"))
    assert "box" in cli(*train, "--data", data, *options(DROP_PATH), ok=False).stderr
    assert "would overwrite" in cli(*train, unbroken / "iter_2.pth", ok=False).stderr
    assert before == {path: path.read_bytes() for path in unbroken.glob("*.p[yt]*")}


def test_running_out_of_memory_names_the_flags(cli, command, tmp_path):
    train = command("segmentation", tmp_path, *STEPS)
    message = cli(*train, *options(fault=("exhaust_memory", [1])), ok=False).stderr
    assert all(flag in message for flag in ("--batch-size", "--accumulate", "--amp", "with_cp"))
