import json
import pickle
import shlex
import shutil

import pytest
import torch

from tests.support.tiny import RECIPES

KEYS = {
    "detection": {"coco/bbox_mAP", "coco/segm_mAP"},
    "segmentation": {"mIoU"},
    "classification": {"accuracy/top1", "accuracy/top5"},
}
QUICK = ["--iters", 2, "--batch-size", 2, "--image-size", 64]


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize("task", RECIPES)
def test_a_checkpoint_scores_as_it_did_in_training(cli, trained, task, tmp_path):
    run = trained(task)
    assert KEYS[task] <= set(metrics(run.work_dir))
    assert "step 6/6" in run.output and "swin-dense predict" in run.output
    assert "System environment" not in run.output
    assert "System environment" in next(run.work_dir.glob("*/*.log")).read_text()

    extras = ["--show-dir", tmp_path / "shown", "--out", tmp_path / "out.pkl"]
    cli("test", run.work_dir, "--work-dir", tmp_path, *extras)
    assert metrics(tmp_path) == metrics(run.work_dir)
    predictions = pickle.loads((tmp_path / "out.pkl").read_bytes())
    assert len(predictions) == len(list((tmp_path / "shown").glob("*.jpg"))) >= 5
    assert "<h2>Training</h2>" in (tmp_path / "report.html").read_text()


def test_a_checkpoint_is_plain_data_with_the_datas_classes(trained):
    record = torch.load(trained("detection").work_dir / "iter_6.pth", weights_only=True)
    assert record["swin_dense"]["classes"] == ["ball", "crate", "cone"]
    assert record["state_dict"]["roi_head.bbox_head.fc_cls.bias"].shape == (4,)


def test_the_final_config_runs_again(cli, trained, tmp_path):
    run = trained("segmentation")
    cli("test", run.work_dir / run.config.name, run.work_dir, "--work-dir", tmp_path)
    assert [path.name[:9] for path in run.work_dir.glob("best_*.pth")] == ["best_mIoU"]
    assert metrics(tmp_path) == metrics(run.work_dir)


def test_epochs_overrides_and_tensorboard(cli, shapes, tiny_config, tmp_path):
    config = shutil.copy(tiny_config(RECIPES["segmentation"]), tmp_path / "mine.py")
    before = config.read_text()
    overrides = ["train_dataloader.batch_size=3", "model.decode_head.channels=16"]
    flags = ["--epochs", 2, "--image-size", 32, "--batch-size", 8, "--log-to", "tensorboard"]
    done = cli(
        "train",
        config,
        "--data",
        shapes,
        "--work-dir",
        tmp_path,
        *flags,
        "--cfg-options",
        *overrides,
    )
    assert "step 6/6" in done.output  # 8 images in batches of 3, twice
    assert (tmp_path / "epoch_2.pth").is_file()
    assert list(tmp_path.rglob("events.out.tfevents*"))
    assert config.read_text() == before
    done = cli("test", config, tmp_path, "--work-dir", tmp_path / "scored")
    assert "size 32 pixels" in done.output
    assert metrics(tmp_path / "scored") == metrics(tmp_path)


def test_without_flags_the_config_reads_its_own_dataset(cli, shapes, tiny_config, tmp_path):
    from mmdet.datasets import CocoDataset

    config = tiny_config(RECIPES["detection"])
    missing = cli("train", config, ok=False, cwd=tmp_path).stderr
    assert "data/coco/annotations/instances_train2017.json" in missing and "--data" in missing

    root = tmp_path / "data/coco"
    (root / "annotations").mkdir(parents=True)
    classes = CocoDataset.METAINFO["classes"]
    for split in ("train", "val"):
        (root / f"{split}2017").symlink_to(shapes / split)
        labels = json.loads((shapes / f"annotations/instances_{split}.json").read_text())
        labels["categories"] = [dict(id=i + 1, name=name) for i, name in enumerate(classes)]
        (root / f"annotations/instances_{split}2017.json").write_text(json.dumps(labels))
    cli("train", config, *QUICK, cwd=tmp_path)
    assert KEYS["detection"] <= set(metrics(tmp_path / "work_dirs" / config.stem))


def test_mistakes_end_in_a_short_message(cli, trained, tmp_path):
    detector, classifier = trained("detection"), trained("classification")
    (tmp_path / "broken.py").write_text("model = dict(")
    train = ["train", detector.config, *QUICK, "--data"]
    for arguments, expected in [
        (["train", "mask_rcnn_swin_t_cocoo"], "Did you mean mask_rcnn_swin_t_coco"),
        (["train", "broken.py"], "broken.py cannot be loaded"),
        ([*train, "nowhere"], "nowhere does not exist"),
        ([*train, classifier.data], "classification"),
        ([*train, detector.data, "--pretrained", "absent.pth"], "absent.pth"),
        ([*train, detector.data, "--cfg-options", "model.neck.type=Typo"], "Typo"),
        ([*train, detector.data, "--work-dir", detector.work_dir], "--resume"),
        (["test", detector.config, "absent.pth"], "absent.pth"),
        (["test", detector.config, classifier.work_dir], "is a classification model"),
    ]:
        message = cli(*arguments, ok=False, cwd=tmp_path).stderr.rpartition("error: ")[2]
        assert expected in message and message.count("\n") < 8, arguments


def test_users_text_stays_text(cli, shapes, tiny_config, tmp_path):
    names = ["<script>alert(1)</script>", "猫 'x' \"y\" $z^$", "{{ fileDirname }}\\n"]
    data = shutil.copytree(shapes, tmp_path / "my <b>data")
    for file in data.glob("annotations/*.json"):
        labels = json.loads(file.read_text())
        labels["categories"] = [dict(id=i + 1, name=name) for i, name in enumerate(names)]
        file.write_text(json.dumps(labels))
    config = tiny_config(RECIPES["segmentation"])
    cli("train", config, "--data", data, "--work-dir", tmp_path / "run", *QUICK)

    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "my &lt;b&gt;data" in page and "猫" in page
    assert "<script" not in page and 'src="http' not in page
    from mmengine.config import Config

    assert Config.fromfile(tmp_path / "run" / config.name).class_names[1:] == names


def test_the_printed_next_command_works_for_a_component_of_ones_own(
    cli, shapes, tiny_config, tmp_path
):
    (tmp_path / "my_head.py").write_text(
        "from mmseg.models import UPerHead\n"
        "from mmseg.registry import MODELS\n"
        "MODELS.register_module('MyHead', module=type('MyHead', (UPerHead,), {}))\n"
    )
    (tmp_path / "mine.py").write_text(
        f"_base_ = {str(tiny_config(RECIPES['segmentation']))!r}\n"
        "custom_imports = dict(imports=['my_head'])\n"
        "model = dict(decode_head=dict(type='MyHead'))\n"
    )
    done = cli("train", "mine.py", "--data", shapes, "--work-dir", "a run", *QUICK, cwd=tmp_path)
    command = shlex.split(done.stdout.rpartition("swin-dense ")[2])
    assert command[-2:] == ["--config", "mine.py"]
    cli(*(shapes / "val" if word == "IMAGES" else word for word in command), cwd=tmp_path)
    assert (tmp_path / "predictions/predictions.json").is_file()
