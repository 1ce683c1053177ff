"""Thresholds and classes, on a model whose answers are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swin_dense import Classification, Predictor
from swin_dense.errors import ConfigError, DataError
from swin_dense.tasks import TASKS
from swin_dense.tasks.base import Request
from tests.inference.perfect import CLASSES, scene

CAT, DOG, ODD = CLASSES  # the scene has DOG at 0.94, ODD at 0.78, CAT at 0.59 and DOG at 0.2
BEST = dict(score_thr=0.6123456, per_class={DOG: dict(score_thr=0.1), ODD: dict(score_thr=0.8)})


@pytest.mark.parametrize(
    ("keywords", "flags", "names", "lowest"),
    [
        ({}, [], [DOG, ODD], 0.6123456),
        (dict(score_thr=0.05), ["--score-thr", 0.05], [DOG, ODD, CAT, DOG], 0.05),
        (dict(score_thr="per-class"), ["--score-thr", "per-class"], [DOG, DOG], 0.1),
        (
            dict(score_thr={CAT: 0.5, DOG: 1}),
            ["--score-thr", f"{CAT}=0.5, {DOG}=1"],
            [ODD, CAT],
            0.5,
        ),
        (
            dict(score_thr={ODD: 0.7, DOG: 0}, classes=[CAT, ODD], max_dets=1),
            ["--score-thr", f"{ODD}=.7,{DOG}=0", "--classes", CAT, ODD, "--max-dets", 1],
            [ODD],
            0.6123456,
        ),
    ],
)
def test_python_json_and_pictures_hold_the_same(predict, perfect, keywords, flags, names, lowest):
    perfect.validation = BEST
    Image.fromarray(scene()).save("a.png")
    printed, found = predict("a.png", *flags), Predictor("perfect", **keywords)("a.png")
    written = json.loads(Path("out/predictions.json").read_bytes())
    assert found.names == names and found.draw() == found.draw(score_thr=0)
    assert written["images"][0]["detections"] == found.to_dict()["detections"]
    assert written["score_thr"] == found.threshold and str(lowest) in printed
    assert perfect.thresholds == pytest.approx([lowest] * 2, abs=1e-5)


def test_tiles_keep_the_weak_pieces_that_joining_needs(perfect):
    perfect.score_thr = 0.05
    assert Predictor("perfect", score_thr=0.7, tile=64)(scene()).names == [DOG, ODD]
    assert set(perfect.thresholds) == {0.05}


def test_a_name_that_is_no_class_is_refused(perfect):
    for keywords in (dict(classes="cats"), dict(score_thr={"cats": 0.5})):
        with pytest.raises(ConfigError, match="Did you mean 'cat'"):
            Predictor("perfect", **keywords)
    with pytest.raises(ConfigError, match="has none"):
        Predictor("perfect", score_thr="per-class")


@pytest.mark.parametrize("tile", [None, 64])
def test_a_segmentors_other_classes_are_left_blank(perfect, tile):
    perfect.task = "segmentation"
    regions = Predictor("perfect", classes=DOG, tile=tile)(scene())
    assert np.array_equal(regions.label_map, np.where(scene()[..., 1] == 100, 1, 255))


def test_a_classifier_chooses_among_the_classes():
    scores = np.float32([0.7, 0.3, 0])
    output = Classification(scores=scores, class_names=CLASSES, height=1, width=1)
    found = TASKS["classification"].finish(output, (1, 1), None, Request(CLASSES, [DOG, ODD]))
    assert [name for name, _ in found.top()] == [DOG, ODD] and found.score == scores[1]


def test_bytes_give_what_their_file_does(perfect, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(scene()).save(path := tmp_path / "a.png", exif=exif)
    predictor, failed = Predictor("perfect"), []
    sources = [path.read_bytes(), bytes(path), bytearray(path.read_bytes())]
    for found in predictor.predict(sources, on_error=lambda *fault: failed.append(fault)):
        assert found.to_dict() == predictor(path).to_dict() and found.height == 160
    ((_, error),) = failed  # a path's bytes are no path
    assert isinstance(error, DataError) and str(error).startswith("The image is damaged")
