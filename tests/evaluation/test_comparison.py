"""`compare` on a trained run, and on copies of it whose plans and scores have been changed."""

import json
import re
import shutil

import pytest

from swin_dense.checkpoints import read_checkpoint, write_checkpoint
from swin_dense.errors import CheckpointError
from swin_dense.evaluation.comparison import compare


@pytest.fixture
def variant(trained, tmp_path):
    """`variant(name, scores, **plan)` is a work folder with those scores and those plan values."""
    source = trained("classification").work_dir

    def write(name, scores, split=None, **plan):
        saved, folder = read_checkpoint(source), tmp_path / name
        write_checkpoint(
            folder / "iter_6.pth",
            state_dict=saved.state_dict,
            classes=saved.classes,
            task=saved.task,
            config=saved.config | {"plan": saved.config["plan"] | plan},
        )
        shutil.copy(source / "split.json", folder)
        if split:
            (folder / "split.json").write_text(json.dumps(split))
        if scores:
            (folder / "metrics.json").write_text(json.dumps(scores))
        return folder

    return write


def test_scores_and_only_the_values_that_differ(cli, trained, variant):
    first = trained("classification").work_dir
    long = ["x" * 60 + end + "y" * 60 for end in "AB"]
    second = variant("run", {"accuracy/top1": 87.5}, lr=0.25, overrides={"a.b": long[0]})
    third = variant("третий", {}, overrides={"a.b": long[1]}, origins={})
    found = json.loads(cli("compare", first, second, third, "--json").stdout)
    top1 = json.loads((first / "metrics.json").read_text())["accuracy/top1"]
    assert found["scores"]["accuracy/top1"] == [top1, 87.5, None]
    assert found["differences"] == {"lr": [0.001, 0.25, 0.001], "overrides.a.b": [None, *long]}
    assert len(set(found["runs"])) == 3  # Two of the folders are called `run`.

    text = str(compare(first, second, third))
    rows = {row[0]: row[1:] for row in (re.split(r" {3,}", line) for line in text.splitlines())}
    assert rows["top-1"] == [f"{top1:.2f}", "87.50", "-"] and rows["lr"][1] == "0.25"
    cells = rows["overrides.a.b"]
    assert "xAy" in cells[1] and "xBy" in cells[2] and len(cells[1]) < 50
    assert "третий has no scores" in text and "may not compare" not in text


def test_scores_from_other_images_are_said_not_to_compare(variant):
    scores = {"accuracy/top1": 50}
    first, same = variant("first", scores), variant("same", scores)
    assert compare([first, same]).notes == ["The plans are the same."]
    split = json.loads((first / "split.json").read_text())
    resplit = variant("resplit", scores, split | dict(train=split["val"], val=split["train"]))
    for other in (resplit, variant("relabelled", scores, fingerprint="0")):
        assert "may not compare" in compare(first, other).notes[0]


def test_a_test_has_its_runs_plan_and_other_folders_are_refused(variant, tmp_path):
    first, second = variant("first", {"mine": 1}), variant("second", {"mine": 2}, seed=7)
    (test := second / "test-val").mkdir()
    (test / "metrics.json").write_text('{"mine": 3}')
    found = compare(first, test)
    assert (found.runs, found.scores) == (["first", "second/test-val"], {"mine": [1, 3]})
    assert found.differences == {"seed": [0, 7]}
    (test / "metrics.json").write_text("[")
    faults = {test: "damaged", tmp_path: "holds no run", first / "iter_6.pth": "is a file"}
    for path, cause in faults.items():
        with pytest.raises(CheckpointError, match=cause):
            compare(first, path)
