import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from tests.data.exports import write
from tests.inference.models import CLASSES, photo, save, small_config
from tests.support.tiny import RECIPES


def test_namesakes_rotation_and_an_unreadable_image(cli, tmp_path):
    checkpoint = save(small_config(RECIPES["segmentation"]), tmp_path / "model.pth")
    for seed, name in enumerate(["a/1.png", "b/1.png", "b/1.bmp"]):
        write(tmp_path / "in" / name, photo(seed=seed))
    write(tmp_path / "in/a/0.jpg", "not an image")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(photo()).save(tmp_path / "in/phone.jpg", exif=exif)

    done = cli("predict", checkpoint, tmp_path / "in", "--out", tmp_path / "out", ok=False)
    found = json.loads((tmp_path / "out/predictions.json").read_bytes())
    assert "0.jpg" in done.stderr and len(found["errors"]) == 1
    assert len(list((tmp_path / "out/labels").rglob("*.png"))) == len(found["images"]) == 4
    for entry in found["images"]:
        labels = np.array(Image.open(tmp_path / "out" / entry["label_map"]))
        assert labels.shape == ((70, 50) if "phone" in entry["file"] else (50, 70))
        assert {r["class"] for r in entry["regions"]} == {CLASSES[i] for i in np.unique(labels)}
        assert (tmp_path / "out" / entry["picture"]).is_file()


def test_detections_and_a_folder_that_is_not_ours(cli, tmp_path):
    checkpoint = save(small_config(RECIPES["detection"]), tmp_path / "model.pth")
    image = write(tmp_path / "data/labels/a.png", photo(200, 300))
    assert (
        "another folder"
        in cli("predict", checkpoint, image, "--out", image.parents[1], ok=False).stderr
    )
    cli("predict", checkpoint, image, "--out", tmp_path / "out", "--max-dets", 3, "--score-thr", 0)
    (entry,) = json.loads((tmp_path / "out/predictions.json").read_bytes())["images"]
    assert len(entry["detections"]) == 3
    for found in entry["detections"]:
        assert found["class"] in CLASSES and 0 <= found["box"][0] <= found["box"][2] <= 300
        assert coco_mask.decode(found["mask"]).shape == (200, 300)
