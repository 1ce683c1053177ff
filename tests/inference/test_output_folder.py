import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image

from swin_dense.inference.output_folder import OutputFolder
from tests.inference.perfect import scene


@pytest.fixture(autouse=True)
def photos(predict, perfect):
    perfect.task = "segmentation"
    for name in "ab":
        Image.fromarray(scene()).save(f"{name}.png")


def files_in(folder):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in found}


def test_earlier_predictions_go_and_a_users_files_stay(predict):
    predict("a.png", "b.png")
    Path("out/pictures/notes.txt").write_text("mine")
    predict("b.png", "--no-pictures")
    assert files_in("out") == {"predictions.json", "labels/b.png", "pictures/notes.txt"}


@pytest.mark.parametrize("earlier", ["a.png", "b.png"])
def test_a_users_mask_is_never_replaced(predict, earlier):
    predict(earlier)
    Image.new("L", (160, 120), 1).save("out/labels/a.png")
    before = {name: Path("out", name).read_bytes() for name in files_in("out")}
    assert "labels/a.png would be replaced" in predict("a.png", "b.png", ok=False)
    assert before == {name: Path("out", name).read_bytes() for name in files_in("out")}


def test_a_folder_that_is_not_ours_is_refused(predict):
    Path("out/labels").mkdir(parents=True)
    shutil.copy("a.png", "out/labels/c.png")
    assert "is not from `swin-dense predict`" in predict("a.png", ok=False)
    assert "is an input" in predict("out/labels/c.png", ok=False)


def test_a_failed_write_leaves_whole_json_and_a_short_message(predict, perfect):
    perfect.task = "detection"
    predict("a.png", "--no-pictures")
    room = Path("out/predictions.json").stat().st_size + 100
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        printed = predict("a.png", "b.png", "--no-pictures", ok=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    found = json.loads(Path("out/predictions.json").read_bytes())
    assert "Cannot write out/predictions.json" in printed
    assert [entry["file"] for entry in found["images"]] == ["a.png"] and not found["complete"]
    predict("a.png", "b.png")


def test_earlier_results_stay_until_there_is_a_new_one(predict):
    Path("bad.png").write_text("no image")
    assert "out is as it was" in predict("bad.png", ok=False) and not Path("out").exists()
    predict("a.png")
    before = {name: Path("out", name).read_bytes() for name in files_in("out")}
    predict("bad.png", ok=False)
    predict("a.png", "--classes", "dog", ok=False)
    assert before == {name: Path("out", name).read_bytes() for name in files_in("out")}


def test_a_second_run_on_the_folder_is_refused(predict, perfect, monkeypatch):
    run, second = perfect.run, []

    def start_another(*args):
        if len(perfect.batches) == 1:
            monkeypatch.setattr(perfect, "run", run)
            second.append(predict("b.png", ok=False))
        return run(*args)

    monkeypatch.setattr(perfect, "run", start_another)
    predict("a.png", "b.png")
    found = json.loads(Path("out/predictions.json").read_bytes())
    assert "Another run is writing to out" in second[0]
    assert len(found["images"]) == 2 and found["complete"]


def test_a_killed_runs_folder_is_used_again(predict, perfect, monkeypatch):
    monkeypatch.setattr(OutputFolder, "_close", lambda *_: None)
    predict("a.png")
    assert not json.loads(Path("out/predictions.json").read_bytes())["complete"]
    predict("b.png", "--no-pictures")
    assert files_in("out") == {"predictions.json", "labels/b.png"}
