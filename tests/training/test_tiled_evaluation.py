import json
import pickle

import numpy as np
import pytest

from swin_dense import Predictor
from tests.support.tiny import RECIPES


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_tiled_training_is_scored_on_what_predict_gives(cli, shapes, tiny_config, tmp_path, task):
    run, tested = tmp_path / "run", tmp_path / "tested"
    flags = ["--tile", 48, "--iters", 2, "--batch-size", 2, "--seed", 0, "--val-loss"]
    flags += ["--max-dets", 5] if task == "detection" else []
    cli("train", tiny_config(RECIPES[task]), "--data", shapes, "--work-dir", run, *flags)
    cli("test", run, "--work-dir", tested, "--out", tested / "out.pkl")
    scores = [json.loads((folder / "metrics.json").read_text()) for folder in (run, tested)]
    assert scores[0].pop("val_loss") > 0 and scores[0] == scores[1]

    sample = pickle.loads((tested / "out.pkl").read_bytes())[0]
    predicted = Predictor(run, tile=48, score_thr=0.05)(sample["img_path"])
    if task == "detection":
        assert len(predicted) > 5  # more than one tile gives
        assert np.array_equal(sample["pred_instances"]["bboxes"], predicted.boxes)
        masks = [mask["counts"].decode() for mask in sample["pred_instances"]["masks"]]
        assert masks == [mask["counts"] for mask in predicted.masks]
    else:
        assert len(predicted.areas) > 1
        assert np.array_equal(sample["pred_sem_seg"]["data"][0], predicted.label_map)
