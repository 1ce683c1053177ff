import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from PIL import Image
from torchvision.ops import box_iou

from swin_dense import Predictor
from swin_dense.checkpoints import PUBLISHED
from swin_dense.config.files import load_config
from swin_dense.errors import CheckpointError, ConfigError, DataError
from swin_dense.inference.checkpoint_model import CheckpointModel
from swin_dense.tasks import TASKS
from tests.inference.models import CLASSES, build, photo, save, small_config
from tests.support.device import DEVICE, counting, on_device
from tests.support.tiny import RECIPES
from tests.weights.conftest import site  # noqa: F401


@pytest.mark.parametrize("task", RECIPES)
def test_results_equal_those_of_the_test_command(cli, trained, task, tmp_path):
    run = trained(task)
    flags = ["--work-dir", tmp_path, "--out", tmp_path / "out.pkl", "--batch-size", 1]
    keep_all = dict(score_thr=0.0) if task == "detection" else {}
    flags += ["--cfg-options", "model.test_cfg.rcnn.score_thr=0"] if keep_all else []
    cli("test", run.config, run.work_dir, *flags)
    predictor = Predictor(run.work_dir, **keep_all)
    for sample in pickle.loads((tmp_path / "out.pkl").read_bytes())[:2]:
        expected, path = (
            TASKS[task].openmmlab.result_of(sample, predictor.class_names),
            sample["img_path"],
        )
        for image in (path, Image.open(path), np.array(Image.open(path))):
            result = predictor(image)
            if task == "segmentation":
                assert np.array_equal(result.label_map, expected.label_map)
            else:
                assert len(result.scores) and np.allclose(result.scores, expected.scores, atol=1e-6)
            if task == "detection":
                assert np.allclose(result.boxes, expected.boxes) and result.masks == expected.masks
        assert result.draw().width >= result.width


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        task: save(small_config(name), folder / f"{task}.pth") for task, name in RECIPES.items()
    }


def test_a_detector_and_a_segmentor_in_one_process(checkpoints):
    detector = Predictor(checkpoints["detection"], max_dets=7, score_thr=0.0)
    segmentor = Predictor(checkpoints["segmentation"])
    for _ in range(2):
        found, regions = detector(photo()), segmentor(photo())
        assert len(found) == 7 and found.mask(0).shape == regions.label_map.shape == (50, 70)
        assert set(found.names) | set(regions.areas) <= set(CLASSES)
    threshold = float(found.scores[2])
    assert len(Predictor(checkpoints["detection"], score_thr=threshold)(photo())) == 3


@pytest.mark.parametrize("task", RECIPES)
def test_a_batch_gives_the_results_of_single_images(checkpoints, task):
    predictor = Predictor(
        checkpoints[task], **dict(max_dets=5, score_thr=0) if task == "detection" else {}
    )
    images = [photo(50, 70, 0), photo(70, 50, 1), photo(100, 140, 2), photo(50, 70, 3)]
    for image, batched in zip(images, predictor.predict(images, batch_size=3), strict=True):
        single = predictor(image)
        if task == "segmentation":
            assert (batched.label_map == single.label_map).mean() > 0.999
        else:
            assert len(single.scores) and np.allclose(batched.scores, single.scores, atol=1e-5)
        if task == "detection":
            assert np.allclose(batched.boxes, single.boxes, atol=1e-2)


def test_a_segmentors_tta_gives_the_labels_of_mmsegs(tmp_path):
    from mmseg.models import SegTTAModel

    cfg = small_config(RECIPES["segmentation"])
    del cfg.tta_pipeline[1].transforms[0][2:]
    model = build(cfg)
    wrapper = SegTTAModel(model)
    packed = CheckpointModel(wrapper, cfg, CLASSES).prepare(photo(), native_size=False).data
    with torch.no_grad():
        (expected,) = wrapper.test_step(pseudo_collate([packed]))
    path = save(cfg, tmp_path / "model.pth", model)
    labels = Predictor(path, tta=True)(photo()).label_map
    assert np.array_equal(labels, expected.pred_sem_seg.data[0])
    assert not np.array_equal(labels, Predictor(path)(photo()).label_map)


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_tta_and_tiles_keep_the_images_coordinates(checkpoints, task):
    for options in (dict(tta=True), dict(tile=48)):
        result = Predictor(checkpoints[task], score_thr=0.05, **options)(photo(60, 90))
        assert (result.mask(0) if task == "detection" else result.label_map).shape == (60, 90)


def test_pixels_of_another_kind_are_refused(checkpoints):
    predictor = Predictor(checkpoints["classification"])
    for image in (photo().astype(np.uint16), photo() / 255, np.zeros((9, 9, 5), np.uint8)):
        with pytest.raises(DataError):
            predictor(image)
    with pytest.raises(ConfigError, match="`tile`"):
        Predictor(checkpoints["classification"], tile=64)


@pytest.mark.parametrize("task", RECIPES)
def test_a_thin_image_is_predicted_and_drawn(checkpoints, task):
    predictor = Predictor(checkpoints[task])
    for size in ((1, 5000), (5000, 1)):
        result = predictor(photo(*size))
        assert (result.height, result.width) == size and result.draw().width >= size[1]


@pytest.mark.parametrize(
    "wrong",
    [
        dict(checkpoint=None),
        dict(config=3),
        dict(device=[0]),
        dict(score_thr="0.5"),
        dict(score_thr=50),
        dict(score_thr={"cat": 2}),
        dict(classes=[]),
        dict(nms_iou=-1),
        dict(amp="half"),
        dict(max_dets=2.5),
        dict(tta="no"),
        dict(tile=(64, 64)),
        dict(tile=True),
        dict(tile=8),
        dict(tile=64, tile_overlap=0.25),
    ],
    ids=str,
)
def test_a_wrong_keyword_is_named_as_a_keyword(wrong):
    with pytest.raises(ConfigError, match=f"^`?{list(wrong)[-1]}[`=]") as caught:
        Predictor(**{"checkpoint": "unread.pth", **wrong})
    assert "--" not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "refused"),
    [
        ("custom_imports", dict(imports=["planted"]), False),
        ("default_scope", "planted", False),
        ("model.neck._scope_", "planted", False),
        ("model.neck.type", "planted.Neck", True),
        ("model.test_cfg.rcnn.nms.type", "__import__('planted')", True),
        ("model.roi_head.mask_head.upsample_cfg", dict(type="planted.Layer"), True),
        (
            "test_dataloader.dataset.pipeline",
            [dict(type="LoadImage"), dict(type="planted.Step")],
            True,
        ),
    ],
)
def test_a_checkpoint_imports_nothing_that_it_names(tmp_path, monkeypatch, key, value, refused):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    cfg = small_config(RECIPES["detection"])
    model = build(cfg)
    cfg.merge_from_dict({key: value})
    path = save(cfg, tmp_path / "model.pth", model)
    if refused:
        with pytest.raises(CheckpointError, match="planted"):
            Predictor(path)
    else:
        assert len(Predictor(path, score_thr=0.05)(photo()))
    assert "planted" not in sys.modules


def test_another_programs_checkpoint_takes_a_config(tiny_config, tmp_path):
    cfg = small_config(RECIPES["segmentation"])
    content = dict(
        state_dict=build(cfg).state_dict(), meta=dict(dataset_meta=dict(classes=CLASSES))
    )
    torch.save(content, tmp_path / "theirs.pth")
    with pytest.raises(CheckpointError, match="`config`"):
        Predictor(tmp_path / "theirs.pth")
    predictor = Predictor(tmp_path / "theirs.pth", config=tiny_config(RECIPES["segmentation"]))
    assert predictor.class_names == CLASSES


def test_a_configs_name_fetches_its_published_weights(site, tiny_config, monkeypatch):  # noqa: F811
    (folder, address), name = site, RECIPES["classification"]
    cfg = load_config(tiny_config(name))
    torch.save(dict(state_dict=build(cfg).state_dict()), folder / "theirs.pth")
    served = replace(PUBLISHED[name], source=f"{address}/theirs.pth", sha256="")
    monkeypatch.setitem(PUBLISHED, name, served)
    shipped = {name: tiny_config(name)}
    monkeypatch.setattr("swin_dense.checkpoints.published.shipped_configs", lambda: shipped)
    monkeypatch.chdir(folder)
    expected = Predictor("theirs.pth", config=shipped[name])(photo())
    assert np.array_equal(Predictor(name)(photo()).scores, expected.scores)
    save(small_config(name), folder / name)  # what is on the disk wins
    assert Predictor(name).class_names == CLASSES


def test_a_checkpoint_remembers_its_tile_size_and_best_threshold(checkpoints, tmp_path):
    cfg = small_config(RECIPES["detection"])
    cfg.tile = 48
    scores = Predictor(checkpoints["detection"], tile=48, score_thr=0.05)(photo()).scores
    best = float(scores[2])
    path = save(cfg, tmp_path / "model.pth", validation=dict(score_thr=best))
    found = Predictor(path)(photo())
    assert np.array_equal(found.scores, scores[:3]) and found.threshold == best
    whole = Predictor(checkpoints["detection"])
    assert whole.score_thr == 0.3
    expected = whole(photo(), score_thr=0.05).scores
    assert not np.array_equal(expected, scores)
    for keywords in (dict(tile=0), dict(image_size=64)):
        assert np.array_equal(Predictor(path, score_thr=0.05, **keywords)(photo()).scores, expected)


def test_no_mask_is_computed_below_the_threshold(checkpoints):
    predictor, counts = Predictor(checkpoints["detection"]), []
    mask_head = predictor._model.model.roi_head.mask_head
    mask_head.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    scores = predictor(photo(), score_thr=0).scores
    kept = predictor(photo(), score_thr=float(scores[9:11].mean()))
    assert np.array_equal(kept.scores, scores[:10]) and counts == [100, 10]


def test_nms_iou_decides_how_much_boxes_may_overlap(checkpoints):
    def most_overlap(nms_iou):
        found = Predictor(checkpoints["detection"], score_thr=0, nms_iou=nms_iou)(photo())
        boxes = torch.tensor(found.filter(classes=found.names[0]).boxes)
        return box_iou(boxes, boxes).fill_diagonal_(0).max()

    assert most_overlap(0.1) <= 0.1 < most_overlap(None) <= 0.5


@pytest.mark.parametrize("task", RECIPES)
def test_mixed_precision_gives_nearly_the_same_in_fp32_arrays(checkpoints, task, monkeypatch):
    exact, mixed = (Predictor(checkpoints[task], amp=amp) for amp in (None, "bf16"))
    assert exact.description.endswith("fp32") and mixed.description.endswith("bf16")
    wanted, found = (each(photo(), score_thr=0) for each in (exact, mixed))
    if task == "segmentation":
        assert np.mean(found.label_map == wanted.label_map) > 0.9
    else:
        scores = torch.tensor(found.scores)
        assert scores.dtype == torch.float32 and not torch.equal(scores.bfloat16().float(), scores)
        assert 0 < abs(found.scores[:3] - wanted.scores[:3]).max() < 0.02
    if task == "classification":
        for has_bf16, precision in [(False, "fp32"), (True, "bf16")]:
            monkeypatch.setattr(torch.cpu, "get_capabilities", {"avx512_bf16": has_bf16}.copy)
            assert Predictor(checkpoints[task], amp=True).description.endswith(precision)


@on_device
def test_a_mask_rcnn_prediction_waits_for_the_device_at_most_eight_times(checkpoints):
    predictor = Predictor(checkpoints["detection"], device=DEVICE, score_thr=0)
    predictor(photo())  # which fills the caches
    with counting() as counts:
        found = predictor(photo(seed=1))
    assert len(found.masks) == 100 and counts.waits.total() <= 8, counts.waits
