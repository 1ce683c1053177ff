"""The manual's examples, run as they are written, on slimmed models and for a step or two."""

import json
import re
import shlex
import shutil
import sys
import textwrap
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from swin_dense.cli import main
from swin_dense.config import source
from swin_dense.config.files import load_config
from swin_dense.config.slim import slim
from swin_dense.demo.shapes import write_shapes
from swin_dense.plan import planning
from swin_dense.training import runs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUN = ["tutorial.md", "python.md"]
RUN += sorted(f"how-to/{page.name}" for page in ROOT.glob("docs/how-to/*.md"))
BLOCK = re.compile(r"(?:Save this as `(?P<file>\S+)`:\s+)?```(?P<kind>\w+)\n(?P<code>.*?)```", re.S)


@pytest.fixture
def quick(shapes, tmp_path, monkeypatch):
    """A folder with the datasets that the manual names, in which every run is tiny and offline."""
    from mmdet.datasets import CocoDataset

    def slimmed(name):
        cfg = load_config(name)
        slim(cfg)
        return cfg

    def short(given, options, *others):
        size = 64 if options.recipe == "paper" or not options.names_data else None
        options = replace(options, iters=1, pretrained="none", image_size=size)
        return planning.plan_training(given, options, *others)

    monkeypatch.setattr(source, "load_config", slimmed)
    monkeypatch.setattr(runs, "plan_training", short)
    monkeypatch.chdir(tmp_path)
    for name in ("my_dataset", "round1"):
        shutil.copytree(shapes, name)
    write_shapes(tmp_path / "more", train=11, val=1, side=72)
    shutil.copytree("more/train", "new_photos")
    coco = shutil.copytree(shapes, tmp_path / "data/coco")
    for split in ("train", "val"):
        (coco / split).rename(coco / f"{split}2017")
        labels = json.loads((coco / f"annotations/instances_{split}.json").read_text())
        labels["categories"] = [
            dict(id=i + 1, name=n) for i, n in enumerate(CocoDataset.METAINFO["classes"])
        ]
        (coco / f"annotations/instances_{split}2017.json").write_text(json.dumps(labels))
    yield
    sys.modules.pop("my_parts", None)


@pytest.mark.parametrize("page", RUN)
def test_the_examples_run(page, quick):
    blocks = [*BLOCK.finditer((ROOT / "docs" / page).read_text())]
    assert blocks
    for block in blocks:
        code = textwrap.dedent(block["code"]).strip()
        if block["file"]:
            Path(block["file"]).write_text(code)
        elif block["kind"] == "python":
            exec(code, {})
        elif block["kind"] == "sh":
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program != "labelme" and "--nproc" not in arguments:  # a window, and 8 GPUs
                    assert program == "swin-dense" and main(arguments) == 0, arguments


@cache
def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


def test_nothing_installs_this_project_by_a_name_that_is_not_on_pypi():
    files = [*PAGES, *ROOT.glob("swin_dense/**/*.py")]
    by_name = re.compile(r"swin-dense\[|install\s+(--\S+\s+)*['\"]?swin[-_]dense")
    assert [file.name for file in files if by_name.search(file.read_text())] == []
