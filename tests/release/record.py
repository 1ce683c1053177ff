"""Records what a release writes, for `test_stored_runs.py`. Run it with that release installed:

    python tests/release/record.py tests/release/format_N_COMMIT

Each task's archive holds a dataset without a stated split, a config, a work folder that SIGTERM
interrupted, and what the release then made of that folder.
"""

import json
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from swin_dense.config.files import load_config, save_config
from swin_dense.config.slim import slim
from swin_dense.config.walk import nodes
from swin_dense.demo.shapes import write_shapes

RUNS = {
    "detection": ("mask_rcnn_swin_t_coco", ["--epochs", "26", "--lr", "4e-3"]),
    "segmentation": (
        "upernet_swin_t_ade20k",
        ["--iters", "80", "--lr", "1e-2", "--recipe", "finetune", "--no-flip"],
    ),
    "classification": ("swin_t_imagenet", ["--iters", "80", "--lr", "3e-3"]),
}
SHARED_FLAGS = ["--data", "data", "--batch-size", "2", "--image-size", "64", "--seed", "0"]
COMMAND = [sys.executable, "-m", "swin_dense"]


def write_config(name, path):
    cfg = load_config(name)
    slim(cfg)
    cfg.model.backbone.update(embed_dims=4, depths=[1, 1, 1, 1], num_heads=[1, 1, 1, 1])
    cfg.model.backbone.update(mlp_ratio=1)
    for part in nodes([value for key, value in cfg.model.items() if key != "backbone"]):
        for key, value in part.items():
            if key.endswith("channels"):
                part[key] = [4, 8, 16, 32] if isinstance(value, list) else 6
    for head, width in (("auxiliary_head", 16), ("head", 32)):
        if head in cfg.model:
            cfg.model[head].in_channels = width
    if "roi_head" in cfg.model:
        cfg.model.roi_head.bbox_head.fc_out_channels = 12
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    save_config(cfg, path)


def write_data(task, root):
    if task != "classification":
        write_shapes(root, train=10, val=1, side=40)
        shutil.rmtree(root / "val")
        (root / "annotations/instances_val.json").unlink()
        return
    random = np.random.default_rng(0)
    for name, colour in {"blue": (60, 60, 160), "red": (160, 60, 60)}.items():
        (root / name).mkdir(parents=True)
        for number in range(6):
            pixels = random.normal(colour, 30, (10, 12, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")


def record(task, folder):
    def run(*args):
        subprocess.run([*COMMAND, *args], cwd=folder, check=True)

    def read(name):
        return (folder / name).read_text()

    name, length = RUNS[task]
    write_config(name, folder / "config.py")
    write_data(task, folder / "data")
    flags = [*length, *SHARED_FLAGS]
    training = subprocess.Popen(
        [*COMMAND, "train", "config.py", "--work-dir", "run", *flags], cwd=folder
    )
    while not any(folder.glob("run/epoch_21.pth")) and not any(folder.glob("run/iter_60.pth")):
        assert training.poll() is None
        time.sleep(0.01)
    training.send_signal(signal.SIGTERM)
    assert training.wait() == 128 + signal.SIGTERM
    latest = Path(read("run/last_checkpoint")).name
    for path in (folder / "run").iterdir():
        if path.suffix == ".pth" and path.name != latest:
            path.unlink()
        elif path.name[0].isdigit():  # logs, which describe the machine
            shutil.rmtree(path)

    image = str(min(folder.glob("data/*/*.png")).relative_to(folder))
    run("test", "config.py", "run", "--work-dir", "tested")
    run("predict", "run", image, "--out", "predicted")
    shutil.copytree(folder / "run", folder / "resumed")
    run("train", "config.py", "--work-dir", "resumed", "--resume", *flags)
    expected = dict(
        flags=flags,
        image=image,
        tested=json.loads(read("tested/metrics.json")),
        predicted=json.loads(read("predicted/predictions.json")),
        resumed=json.loads(read("resumed/metrics.json")),
        history=[json.loads(line) for line in read("resumed/history.jsonl").splitlines()],
    )
    (folder / "expected.json").write_text(json.dumps(expected))
    run("export", "run", "--out", "model.onnx")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    for task in sys.argv[2:] or RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            record(task, Path(scratch))
            with tarfile.open(out / f"{task}.tar.xz", "w:xz") as archive:
                for name in (
                    "config.py",
                    "data",
                    "run",
                    "expected.json",
                    "model.onnx",
                    "predicted",
                ):
                    archive.add(Path(scratch, name), name)
