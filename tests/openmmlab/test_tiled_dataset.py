"""Each pixel's colour is its place, so a tile tells where it came from and at what scale."""

import json

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image

import swin_dense.images
import swin_dense.openmmlab
from swin_dense.config.files import load_config
from swin_dense.config.tiling import use_tiles
from swin_dense.errors import ConfigError

HEIGHT, WIDTH, TILE = 200, 250, 64
BOXES = [(10, 10, 30, 40), (40, 30, 70, 60), (225, 180, 250, 200)]


def write_image(path, blue=0):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH].astype(np.uint8)
    Image.fromarray(np.dstack([rows, columns, np.full_like(rows, blue)])).save(path)


def tiled(name, folder, dataset):
    cfg = load_config(name)
    steps = cfg.train_dataloader.dataset.pipeline
    steps = [step for step in steps if step.type not in ("RandomFlip", "PhotoMetricDistortion")]
    cfg.train_dataloader.dataset, cfg.work_dir = dict(dataset, pipeline=steps), str(folder / "run")
    use_tiles(cfg, TILE)
    return cfg


def build(cfg):
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return DATASETS.build(cfg.to_dict()["train_dataloader"]["dataset"])


def window_of(sample):
    _, columns, rows = sample["inputs"].numpy()
    top, left = int(rows[0, 0]), int(columns[0, 0])
    assert np.array_equal([rows, columns], np.mgrid[top : top + TILE, left : left + TILE])
    return slice(top, top + TILE), slice(left, left + TILE)


@pytest.fixture
def detector(tmp_path):
    write_image(tmp_path / "a.png")
    annotations = [
        dict(id=i, image_id=1, category_id=1, iscrowd=0, bbox=[x, y, r - x, b - y])
        | dict(segmentation=[[x, y, r, y, r, b, x, b]])
        for i, (x, y, r, b) in enumerate(BOXES)
    ]
    images = [dict(id=1, file_name=str(tmp_path / "a.png"), height=HEIGHT, width=WIDTH)]
    coco = dict(images=images, annotations=annotations, categories=[dict(id=1, name="box")])
    (tmp_path / "a.json").write_text(json.dumps(coco))
    dataset = dict(type="PreparedDataset", ann_file=str(tmp_path / "a.json"))
    return tiled("mask_rcnn_swin_t_coco", tmp_path, dataset)


def test_tiles_hold_their_objects_at_native_size(detector):
    dataset, truth = build(detector), np.zeros((HEIGHT, WIDTH), int)
    assert len(dataset) == 5 + 3  # of 30 cells, five touch an object
    for x, y, right, bottom in BOXES:
        truth[y:bottom, x:right] = 1
    np.random.seed(0)
    for _ in range(5):
        seen = np.zeros_like(truth)
        for sample in map(dataset.__getitem__, range(len(dataset))):
            window, labels = window_of(sample), sample["data_samples"]
            seen[window] = 1
            parts = labels.gt_instances.masks, labels.ignored_instances.masks
            assert np.array_equal(sum(part.masks.sum(0) for part in parts), truth[window])
            fitted = labels.gt_instances.masks.get_bboxes("hbox").tensor
            assert labels.gt_instances.bboxes.tensor.tolist() == fitted.tolist()
        assert seen[truth == 1].all()


def test_a_tile_depends_only_on_the_seed(detector):
    def window(dataset, seed):
        np.random.seed(seed)
        return window_of(dataset[len(dataset) - 1])

    first, second = build(detector), build(detector)
    windows = [window(first, seed) for seed in range(4)]
    assert windows == [window(second, seed) for seed in (3, 2, 1, 0)][::-1]
    assert windows[0] != windows[1]


def test_an_image_is_decoded_once_until_it_changes(detector, tmp_path, monkeypatch):
    opened, original = [], swin_dense.images.read_image
    monkeypatch.setattr(
        swin_dense.images, "read_image", lambda *args: opened.append(args) or original(*args)
    )
    for dataset in (build(detector), build(detector)):
        assert not any(dataset[i]["inputs"][0].any() for i in range(len(dataset)))
    assert len(opened) == 1
    write_image(tmp_path / "a.png", blue=9)
    assert (build(detector)[0]["inputs"][0] == 9).all()


def test_label_maps_are_cut_alike_and_background_does_not_swamp(tmp_path):
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    labels[:40, :83], labels[50:60, 10:20], labels[160:] = 2, 1, 255
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    write_image(tmp_path / "images/a.png")
    Image.fromarray(labels).save(tmp_path / "labels/a.png")
    own = dict(type="BaseSegDataset", data_root=str(tmp_path), img_suffix=".png")
    own.update(data_prefix=dict(img_path="images", seg_map_path="labels"))
    cfg = tiled("upernet_swin_t_ade20k", tmp_path, dict(own, metainfo=dict(classes=[*"abc"])))
    dataset = build(cfg)
    assert len(dataset) == 3 + 2 and cfg.model.data_preprocessor.size == (TILE, TILE)
    for sample in map(dataset.__getitem__, range(len(dataset))):
        assert np.array_equal(sample["data_samples"].gt_sem_seg.data[0], labels[window_of(sample)])


def test_a_tiled_config_can_be_tiled_again_and_repeated(detector):
    before = detector.to_dict()
    use_tiles(detector, 128)
    use_tiles(detector, TILE)
    assert detector.to_dict() == before
    plain = before["train_dataloader"]["dataset"]["dataset"]
    detector.train_dataloader.dataset = dict(type="RepeatDataset", times=2, dataset=plain)
    use_tiles(detector, TILE)
    assert len(build(detector)) == 16


def test_a_dataset_that_mixes_images_is_refused():
    mixing = dict(type="MultiImageMixDataset", dataset={}, pipeline=[dict(type="Mosaic")])
    with pytest.raises(ConfigError, match="MultiImageMixDataset"):
        use_tiles(Config(dict(train_dataloader=dict(dataset=mixing))), TILE)
