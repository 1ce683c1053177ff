import gc
import json
import re
import signal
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


def write_clip(path, codec="mjpeg", damaged=(), sound=0, **container):
    """24 frames in 2.4 seconds. The packets whose numbers are in `damaged` hold zeros."""
    with av.open(path, "w", options=container) as video:
        stream = video.add_stream(codec, 10)
        stream.height, stream.width = 120, 160
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = sound and video.add_stream("aac", 8000, layout="mono")
        frames = (np.roll(scene(), 3 * step, axis=1) for step in range(24))
        frames = [*(av.VideoFrame.from_ndarray(each, format="rgb24") for each in frames), None]
        video.mux([packet for frame in frames for packet in stream.encode(frame)])
        if audio:
            silence = np.zeros((1, 8000 * sound), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            video.mux([*audio.encode(frame), *audio.encode()])
    with av.open(path) as video, Path(path).open("r+b") as file:
        for number, packet in enumerate(list(video.demux(video=0))):
            if number in damaged:
                file.seek(Path(path).read_bytes().index(bytes(packet)))
                file.write(bytes(packet.size))


def summary():
    return json.loads(Path("out/predictions.json").read_bytes())


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "h264")])
def test_damaged_frames_are_skipped_and_listed(predict, name, codec):
    write_clip(name, codec, damaged=(8, 22))
    assert "is damaged" in predict(name, "--no-pictures", ok=False)
    skipped = [error["frame"] for error in summary()["errors"]]
    lines = lines_of("frames/a.jsonl")
    assert len(skipped) >= 2 and len(lines) >= 20 and (codec == "h264" or skipped == [8, 22])
    assert sorted(skipped + [line["frame"] for line in lines]) == list(range(24))
    assert all(line["time"] == pytest.approx(line["frame"] / 10) for line in lines)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv"])
def test_a_video_that_ends_early_is_an_error_and_longer_sound_is_not(predict, name):
    write_clip(
        name, sound=4 * (name != "a.avi"), **{"movflags": "faststart"} if "4" in name else {}
    )
    predict(name, "--no-pictures")
    assert summary()["videos"][0]["frames"] == 24
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    predict(name, "--no-pictures", ok=False)
    assert "is cut off" in summary()["errors"][-1]["error"]
    assert 5 < len(lines_of("frames/a.jsonl")) < 15


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.webm", "libvpx"), ("a.ts", "h264"), ("a.avi", "h264"), ("a.mpg", "mpeg2video")],
)
def test_a_sound_video_has_no_errors(tmp_path, name, codec):
    write_clip(str(tmp_path / name), codec)
    assert [frame.number for frame in frames_of(tmp_path / name)] == list(range(24))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_its_frames_and_labels(predict, perfect, monkeypatch, stop):
    write_clip("a.avi")
    run = perfect.run

    def stopping(*args):
        if len(perfect.batches) == 7:
            signal.raise_signal(stop)
        return run(*args)

    monkeypatch.setattr(perfect, "run", stopping)
    predict("a.avi", "--save-labels", "coco", ok=False)
    assert not summary()["complete"] and summary()["videos"][0]["frames"] == 7
    labels = json.loads(Path("out/annotations/instances_default.json").read_bytes())
    assert len(lines_of("frames/a.jsonl")) == len(labels["images"]) == 7
    with av.open("out/pictures/a.mp4") as drawn:
        assert len(list(drawn.decode())) == 7
    monkeypatch.setattr(perfect, "run", run)
    predict("a.avi", "--save-labels", "coco", "--score-thr", 1, "--no-pictures")  # it may go on


@pytest.mark.parametrize(
    ("transfer", "greys"),
    # BT.2408's signal levels for black, an 18% grey card, reference white, and the peak.
    [(16, (0, 0.38, 0.58, 0.75)), (18, (0, 0.38, 0.75, 1))],
    ids=["PQ", "HLG"],
)
def test_hdr_is_tone_mapped(tmp_path, transfer, greys):
    planes = np.full((3, 16, 64), 512, np.uint16)
    planes[0] = np.repeat(np.round(64 + 876 * np.array(greys)), 16)
    with av.open(tmp_path / "hdr.mkv", "w") as video:
        stream = video.add_stream("ffv1", 10, width=64, height=16, pix_fmt="yuv444p10le")
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9
        frame = av.VideoFrame(64, 16, "yuv444p10le")
        for plane, values in zip(frame.planes, planes, strict=True):
            plane.update(values.tobytes())
        video.mux([*stream.encode(frame), *stream.encode()])
    (frame,) = frames_of(tmp_path / "hdr.mkv")
    black, grey, white, peak = frame.pixels[8, 8::16].astype(int)
    assert black.max() <= 3 and np.ptp(white) <= 1
    assert 100 < grey[0] < 130 and 235 <= white[0] < peak[0]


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
