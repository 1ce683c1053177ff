"""A panoptic model through the real command line."""

import json
import shutil

import numpy as np
import pytest
from mmengine.hub import get_config
from PIL import Image

import swin_dense as sd
from swin_dense.config.files import save_config
from swin_dense.config.slim import slim
from swin_dense.data import prepare
from swin_dense.data.segments import paint_segments
from swin_dense.serving import schemas
from tests.support.scenes import STUFF, THINGS, write_scenes

NAME = "mask2former_swin_t_coco_panoptic"
# An untrained model is sure of nothing, and would give no segments.
KEEP_ALL = {"object_mask_thr": 0.0, "iou_thr": 0.0, "filter_low_score": False}
KEYS = {f"coco_panoptic/{k}{part}" for k in ("PQ", "SQ", "RQ") for part in ("", "_th", "_st")}


def read(file):
    return json.loads(file.read_bytes())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), dict(train=4, val=2))


@pytest.fixture(scope="module")
def run(cli, tiny_config, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("panoptic") / "run"
    flags = ["--data", data, "--work-dir", folder, "--image-size", 64, "--seed", 0, "--val-loss"]
    flags += ["--augment", "rot90", "rotate", "mosaic", "copy-paste", "--class-weights"]
    options = [f"model.test_cfg.{key}={value}" for key, value in KEEP_ALL.items()]
    cli("train", tiny_config(NAME), *flags, "--iters", 2, "--cfg-options", *options)
    cli("train", tiny_config(NAME), "--work-dir", folder, "--resume", "--iters", 3)
    return folder


def test_training_reports_what_a_test_repeats(cli, run, tmp_path):
    scores = read(run / "metrics.json")
    assert scores.keys() >= KEYS and (run / "iter_3.pth").is_file()
    header, *rows = (run / "per_class.csv").read_text("utf-8-sig").splitlines()
    assert header == "class,PQ,SQ,RQ,found,missed,false" and len(rows) == 5
    assert (run / "report.html").read_text().count('alt="labels and prediction"') == 2
    cli("test", run, "--show-dir", tmp_path, "--out", tmp_path / "all.pkl")
    assert read(run / "test-val/metrics.json") == {key: scores[key] for key in KEYS}
    assert len([*tmp_path.glob("*.jpg")]) == 2


def test_predictions_are_cocos_files_and_stay_out_of_val(cli, run, data, tmp_path):
    photos, out = write_scenes(tmp_path / "new", dict(a=0, b=0, c=2), side=40) / "c", tmp_path / "o"
    cli("predict", run, photos, "--out", out, "--save-labels", "coco")
    coco = read(out / "annotations/panoptic_default.json")
    assert [each["isthing"] for each in coco["categories"]] == [1, 1, 0, 0, 0]
    annotation, entry = coco["annotations"][0], read(out / "predictions.json")["images"][0]
    schemas.Panoptic.model_validate({k: v for k, v in entry.items() if k != "image"})
    found = sd.Predictor(run)(photos / coco["images"][0]["file_name"])
    colours = Image.open(out / "annotations/panoptic_default" / annotation["file_name"])
    ids = np.array(colours) @ [1, 256, 256**2]
    assert len(found) == len(annotation["segments_info"]) > 0
    for index, segment in enumerate(annotation["segments_info"]):
        assert (found.mask(index) == (ids == segment["id"])).all()
        assert found.labels[index] + 1 == segment["category_id"]
    assert (paint_segments(entry["segments"], 40, 50) == found.segment_map).all()

    merged = sd.check([data, out], task="panoptic")
    assert merged.ok and [merged.splits[name].images for name in ("train", "val")] == [6, 2]
    assert "unedited labels" in str(sd.check(out, task="panoptic"))


def test_what_does_not_apply_is_refused_by_name(cli, run, tiny_config, data, tmp_path):
    def train(**flags):
        sd.train(tiny_config(NAME), data=data, work_dir=tmp_path / "run", **flags)

    for word, call in {
        "`tile` is not for a panoptic": lambda: train(tile=64),
        "`max_dets` is not for a panoptic": lambda: train(max_dets=5),
        "`tta` is not for a panoptic": lambda: sd.evaluate(run, tta=True),
        "`tile` is not for panoptic": lambda: sd.Predictor(run, tile=64),
        "a panoptic Mask2Former": lambda: sd.export(run, tmp_path / "model.onnx"),
        "cannot be reviewed": lambda: sd.check(data, model=run, out=tmp_path / "review"),
    }.items():
        with pytest.raises(sd.UserError, match=word):
            call()
    refused = cli(
        "predict", run, data / "val", "--out", tmp_path / "o", "--save-labels", "yolo", ok=False
    )
    assert "is not for a panoptic model" in refused.stderr
    assert not [*tmp_path.glob("**/*.json"), *tmp_path.glob("*.onnx")]


def test_a_class_cannot_be_both_a_thing_and_stuff(data, tmp_path):
    other = write_scenes(tmp_path, dict(train=1), things=("cone", "sky"), stuff=("a", "b", "road"))
    checked = sd.check([data, other], task="panoptic")
    assert not checked.ok and "that are stuff in another dataset: sky" in str(checked)
    assert checked.classes == ["ball", "crate", "cone", *STUFF, "a", "b"]


def test_objects_with_semantic_masks_give_the_same_segments(cli, run, tiny_config, data, tmp_path):
    """The semantic masks show grass under each object."""
    root = tmp_path / "data"
    original = prepare(data, "panoptic", tmp_path / "original")
    for split, prepared in original.splits.items():
        shutil.copytree(data / split, root / "images" / split)
        (root / "masks" / split).mkdir(parents=True)
        images, objects = [], []
        for number, sample in enumerate(read(prepared.file)["samples"]):
            name, segments = sample["image"].rpartition("/")[2], sample["segments"]
            images.append(dict(id=number, file_name=name))
            values = [255, *(max(each["label"], 2) - 2 + (each["label"] < 2) for each in segments)]
            mask = np.array(values, np.uint8)[paint_segments(segments, 48, 60)]
            Image.fromarray(mask).save((root / "masks" / split / name).with_suffix(".png"))
            objects += [
                dict(image_id=number, category_id=each["label"], segmentation=each["mask"])
                for each in segments
                if each["label"] < 2
            ]
        kinds = [dict(id=label, name=name) for label, name in enumerate(THINGS)]
        content = dict(images=images, annotations=objects, categories=kinds)
        (root / f"instances_{split}.json").write_text(json.dumps(content))
    (root / "classes.txt").write_text("".join(f"{n} {name}\n" for n, name in enumerate(STUFF)))

    both = original, prepare(root, "panoptic", tmp_path / "joined")
    assert {(tuple(each.classes), each.stuff_classes) for each in both} == {((*THINGS, *STUFF), 3)}
    for pair in zip(*(read(each.splits["train"].file)["samples"] for each in both), strict=True):
        labels = [[255, *(each["label"] for each in sample["segments"])] for sample in pair]
        maps = [paint_segments(sample["segments"], 48, 60) for sample in pair]
        assert np.array_equal(*map(np.take, labels, maps))
    checked = cli("check", root, "--task", "panoptic", "--show-dir", tmp_path / "shown")
    assert "Stuff:   sky, grass, road" in checked.stdout
    assert len([*tmp_path.glob("shown/*/*.jpg")]) == 6


def test_fine_tuning_keeps_the_classes_that_stay(cli, run, tiny_config, tmp_path):
    names = dict(things=("crate", "cone", "ball"), stuff=("sky", "sand", "road"))
    other = write_scenes(tmp_path / "data", dict(train=2, val=1), **names)
    flags = ["--data", other, "--load-from", run, "--iters", 1, "--work-dir", tmp_path / "run"]
    done = cli("train", tiny_config(NAME), *flags)
    assert "crate, ball, sky, road. These start fresh: cone, sand" in done.output
    assert sd.Predictor(tmp_path / "run")(min(other.glob("val/*"))).things == 3


@pytest.mark.parametrize(
    ("name", "gives_data"),
    [
        ("mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco-panoptic", False),
        ("maskformer/maskformer_swin-l-p4-w12_64xb1-ms-300e_coco", True),
    ],
)
def test_upstreams_configs_train_and_test(name, gives_data, data, tmp_path, monkeypatch):
    from mmdet.datasets import CocoPanopticDataset

    cfg = get_config(f"mmdet::{name}.py")
    slim(cfg)
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    save_config(cfg, tmp_path / "theirs.py")
    names = {
        kind: CocoPanopticDataset.METAINFO[f"{kind.rstrip('s')}_classes"]
        for kind in ("things", "stuff")
    }
    write_scenes(tmp_path / "data/coco", dict(train2017=2, val2017=1), **names)
    monkeypatch.chdir(tmp_path)
    trained = sd.train("theirs.py", data=data if gives_data else None, iters=1, image_size=64)
    assert len(trained.plan.classes) == (5 if gives_data else 133)
    assert trained.scores.keys() == KEYS
    assert sd.evaluate(trained.work_dir).scores == trained.scores
