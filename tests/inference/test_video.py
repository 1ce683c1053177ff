import gc
import json
import re
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

from swin_dense import Predictor
from swin_dense.inference.video import frames_of
from tests.inference.perfect import scene, write_video


def lines_of(name):
    return [json.loads(line) for line in Path("out", name).read_text().splitlines()]


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_a_video_gives_a_video_and_a_line_for_each_frame(predict, perfect, task):
    perfect.task = task
    frames = [np.roll(scene(301, 401), 50 * step, axis=1) for step in range(4)]
    write_video("line.mp4", frames, ticks=[0, 1, 2, 7])  # its rate varies
    Image.fromarray(scene()).save("line.png")
    assert "1 image(s) and 4 frame(s)" in predict("line.mp4", "line.png", "--batch-size", 3)

    summary = json.loads(Path("out/predictions.json").read_bytes())
    (video,), (image,) = summary["videos"], summary["images"]
    assert (video["frames"], image["picture"]) == (4, "pictures/line.jpg")
    lines = lines_of(video["lines"])
    assert [(x["frame"], x["time"]) for x in lines] == [(0, 0), (1, 0.1), (2, 0.2), (3, 0.7)]
    with av.open(f"out/{video['picture']}") as drawn:
        assert [frame.time for frame in drawn.decode()] == pytest.approx([0, 0.1, 0.2, 0.7])
    player = cv2.VideoCapture(f"out/{video['picture']}")
    for frame, line in zip(frames, lines, strict=True):
        expected = Predictor("perfect")(frame)
        assert line.items() >= expected.to_dict().items()
        shown = player.read()[1][:301, :401, ::-1].astype(int)
        errors = [abs(shown - np.array(each)[:301]).mean() for each in (expected.draw(), frame)]
        assert errors[0] < min(4, errors[1])
        if task == "segmentation":
            assert np.array_equal(Image.open(f"out/{line['label_map']}"), expected.label_map)


def test_a_phones_video_is_turned_as_players_turn_it(perfect, tmp_path):
    write_video(tmp_path / "phone.mp4", [scene()], rotation=-90)
    (found,) = Predictor("perfect").predict(tmp_path / "phone.mp4")
    played = cv2.VideoCapture(str(tmp_path / "phone.mp4")).read()[1][..., ::-1]
    assert (found.height, found.width) == (160, 120) and np.array_equal(found.image, played)


@pytest.mark.parametrize("turns", range(4))
def test_a_mirrored_video_is_turned_and_then_mirrored(perfect, tmp_path, turns):
    write_video(tmp_path / "selfie.mov", [scene()] * 2, rotation=90 * turns, mirrored=True)
    _, found = Predictor("perfect").predict(tmp_path / "selfie.mov")
    assert np.array_equal(found.image, np.fliplr(np.rot90(scene(), turns)))


def test_a_camcorders_oblong_pixels_are_made_square(perfect, tmp_path):
    write_video(tmp_path / "00001.m2ts", [scene()[:, ::2].copy()] * 2, pixel_aspect=Fraction(2))
    _, found = Predictor("perfect").predict(tmp_path)
    assert abs(found.image.astype(int) - scene()).mean() < 3


def test_a_broken_video_is_reported_and_the_rest_finished(predict):
    Path("broken.mp4").write_text("not a video")
    write_video("good.mp4", [scene()])
    assert "broken.mp4 cannot be read" in predict("broken.mp4", "good.mp4", ok=False)
    assert len(lines_of("frames/good.jsonl")) == 1 and not Path("out/frames/broken.jsonl").exists()


def test_the_manuals_examples_run(predict, capsys):
    Path("photos").mkdir()
    for name in ("photo.jpg", "photos/a.jpg"):
        Image.fromarray(scene()).save(name, "PNG")
    frames = np.zeros((24, 160, 400, 3), np.uint8)
    for step, frame in enumerate(frames):  # two cross x=320 to the right, and one stays
        frame[5:45, 260 + 4 * step :][:, :40] = 250, 0, 0
        frame[55:95, 250 + 4 * step :][:, :40] = 240, 0, 0
        frame[105:145, 20:60] = 230, 0, 0
    write_video("line.mp4", frames)
    page = (Path(__file__).parents[2] / "docs/predict.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in examples:
        exec(example, {})
    assert "2 in, 0 out" in capsys.readouterr().out and Path("shown.jpg").is_file()
    assert len(examples[-1].splitlines()) <= 10


def test_no_thread_outlives_a_video(predict):
    """One that did would hang the loader's workers of a later training run, as they are forked."""
    write_video("line.mp4", [scene(301, 401)] * 3, pixel_aspect=Fraction(2))
    Image.fromarray(scene()).save("line.png")
    predict("line.png")  # libraries start their lasting threads
    process = psutil.Process()
    gc.collect()
    gc.disable()
    try:
        before = {thread.id for thread in process.threads()}
        predict("line.mp4")
        assert len(list(frames_of(Path("line.mp4")))) == 3
        for _ in range(500):  # a thread that Python has joined takes a moment to leave the system
            if left := {thread.id for thread in process.threads()} - before:
                time.sleep(0.01)
        assert not left
    finally:
        gc.enable()
