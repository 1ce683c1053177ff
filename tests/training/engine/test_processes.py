"""Real processes over gloo on the loopback interface."""

import json
import pickle
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock

from tests.support.command import as_installed
from tests.training.engine.runs import (
    ADDONS,
    assert_identical,
    free_port,
    metrics,
    options,
    run_processes,
    saved,
    start_processes,
)

ROOT = Path(__file__).parents[3]
SLURM = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")
# No randomness and no batch statistics. Without momentum or scaling, an update is a gradient.
PLAIN = (
    "model.decode_head.norm_cfg={'type': 'GN', 'num_groups': 2}",
    "model.decode_head.dropout_ratio=0",
    "model.auxiliary_head=None",
    "optim_wrapper.optimizer={'_delete_': True, 'type': 'SGD', 'lr': 0.1, 'weight_decay': 0}",
    "param_scheduler=None",
)


def start_script(name, *args, **variables):
    environment = as_installed(dict(PYTHON=sys.executable, PYTHONPATH=str(ROOT), **variables))
    return subprocess.Popen(
        [ROOT / "tools" / name, *map(str, args)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_two_processes_and_accumulation_give_one_processs_update(cli, command, tmp_path):
    def train(name, *flags):
        return [*command("segmentation", tmp_path / name, "--iters", 2, *flags), *options(*PLAIN)]

    cli(*train("one", "--batch-size", 2))
    cli(*train("accumulated", "--batch-size", 1, "--accumulate", 2))
    first, second = run_processes(cli, 2, *train("two", "--batch-size", 1))
    assert "2 = 2 process(es)" in first.output and not second.output
    cli(*train("half", "--batch-size", 1))

    def weights(name):
        return saved(tmp_path / name / "iter_2.pth")["state_dict"]

    for name in ("accumulated", "two"):
        torch.testing.assert_close(weights(name), weights("one"), rtol=1e-4, atol=1e-5)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(weights("half"), weights("one"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("task", "count"), [("detection", 2), ("segmentation", 3)])
def test_scores_do_not_depend_on_the_number_of_processes(cli, trained, tmp_path, task, count):
    """Five images divide by neither. Slurm's variables start the processes."""
    run = trained(task)
    test = ["test", run.config, run.work_dir, "--work-dir", tmp_path, "--out", tmp_path / "out.pkl"]
    run_processes(cli, count, *test, "--launcher", "slurm", variables=SLURM)
    assert metrics(tmp_path) == metrics(run.work_dir)
    paths = [sample["img_path"] for sample in pickle.loads((tmp_path / "out.pkl").read_bytes())]
    assert len(paths) == len(set(paths)) == 5


@pytest.mark.parametrize("name", ["mask_rcnn_swin_t_coco", "htc_swin_t_coco"])
def test_every_parameter_is_accounted_for(cli, tiny_config, shapes, tmp_path, name):
    """Frozen stages, `with_cp`, an unused last stage, and images without objects, together."""
    data = shutil.copytree(shapes, tmp_path / "data")
    file = data / "annotations/instances_train.json"
    labels = json.loads(file.read_text())
    labels["annotations"] = [each for each in labels["annotations"] if each["image_id"] <= 3]
    file.write_text(json.dumps(labels))
    settings = options(
        "model.backbone.frozen_stages=1",
        "model.backbone.with_cp=True",
        "model.backbone.out_indices=[0,1,2]",
        "model.neck.in_channels=[32,64,128]",
    )
    flags = ["--epochs", 1, "--batch-size", 1, "--image-size", 64, "--work-dir", tmp_path / "run"]
    flags += ["--unlabelled", "background"]
    first, _ = run_processes(cli, 2, "train", tiny_config(name), "--data", data, *flags, *settings)
    assert "requires_grad" not in first.output  # mmengine's warning for each frozen tensor
    assert saved(tmp_path / "run/epoch_1.pth")["meta"]["iter"] == 4


def test_a_signal_to_one_process_saves_and_two_nodes_resume_exactly(cli, command, tmp_path):
    """UPerNet, with one image on each process, EMA and layer rates."""
    flags = ["--iters", 4, "--batch-size", 1, *options(*ADDONS)]
    run_processes(cli, 2, *command("segmentation", tmp_path / "whole", *flags))
    train = command("segmentation", tmp_path / "parts", *flags, "--resume")
    first, second = start_processes(cli, 2, *train, *options(fault=("await_signal", [2], 1)))
    second.wait_until("waiting in")
    second.send_signal(signal.SIGTERM)
    assert [process.wait(ok=False).returncode for process in (first, second)] == [143, 143]

    shared = dict(NNODES="2", PORT=str(free_port()))
    nodes = [
        start_script("dist_train.sh", train[1], 1, *train[2:], NODE_RANK=str(rank), **shared)
        for rank in range(2)
    ]
    outputs = [node.communicate(timeout=600)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    # The ranks read each other's signals a step late, so that no step waits for them.
    assert "after step 3" in outputs[0] and "Scores:" not in outputs[1]
    assert_identical(tmp_path / "parts/iter_4.pth", tmp_path / "whole/iter_4.pth")
    cli("test", tmp_path / "parts", "--work-dir", tmp_path / "scored")
    assert metrics(tmp_path / "scored") == metrics(tmp_path / "parts")


def test_a_loss_that_stays_non_finite_stops_every_process(cli, command, tmp_path):
    train = command("segmentation", tmp_path, "--iters", 30, "--batch-size", 1)
    settings = options("default_hooks.checkpoint.interval=2", fault=("nan", [*range(3, 31)], 1))
    first, _ = run_processes(cli, 2, *train, *settings, ok=False)
    assert re.search(r"since step 3, on \S+train_00\d.png\.\n.*iter_2.pth", first.stderr)
    assert [path.name for path in tmp_path.glob("*.pth")] == ["iter_2.pth"]


def test_ctrl_c_ends_the_ranks_that_wait_for_rank_zero(cli, command, tmp_path):
    """Rank 0 is frozen while it waits for the work folder's lock."""
    with FileLock(tmp_path / ".lock"):
        first, second = start_processes(cli, 2, *command("segmentation", tmp_path))
        status = Path(f"/proc/{second.pid}/status")

        def takes_the_default_action():
            caught = re.search(r"SigCgt:\s*(\w+)", status.read_text())[1]
            return not int(caught, 16) & 1 << signal.SIGINT - 1

        second.wait_until(lambda: is_connected(second) and takes_the_default_action())
        first.send_signal(signal.SIGSTOP)
        second.send_signal(signal.SIGINT)
        assert second.wait(ok=False).returncode == -signal.SIGINT
        first.send_signal(signal.SIGKILL)


def is_connected(process):
    return psutil.Process(process.pid).net_connections("tcp")


def test_when_one_process_fails_the_job_ends_with_its_error(command, tmp_path):
    train = command("segmentation", tmp_path, "--iters", 1000, "--batch-size", 1)
    settings = options("train_dataloader.num_workers=1", fault=("crash", [2], 1))
    job = start_script("dist_train.sh", train[1], 2, *train[2:], *settings)
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 1 and "ZeroDivisionError: the planted fault" in output
    assert "step 1000" not in output
    left = [
        p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in (p.info["cmdline"] or ())
    ]
    assert not psutil.wait_procs(left, timeout=30)[1]
