import json
import logging
from functools import cache

import numpy as np
import pytest
from PIL import Image

from swin_dense.config import source
from swin_dense.config.files import load_config
from swin_dense.options import TrainOptions
from swin_dense.plan.advice import advise
from swin_dense.plan.building import build_config
from swin_dense.plan.planning import plan_training

_loaded = cache(load_config)


@pytest.fixture
def planned(shapes, tmp_path, caplog, monkeypatch):
    """`planned(config, **keywords)` gives a run's plan and final config. No model is built."""
    caplog.set_level(logging.INFO, "swin_dense")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(
        source, "load_config", lambda n: _loaded(n) if str(n).isidentifier() else load_config(n)
    )

    def plan(config, resumed=None, data=shapes, **keywords):
        given, options = (
            source.read_source(config),
            TrainOptions(config=config, data=data, **keywords),
        )
        plan, prepared = plan_training(given, options, tmp_path / "run", resumed)
        cfg = build_config(given, plan, prepared, tmp_path / "run")
        advise(plan, given.cfg, cfg, prepared)
        return plan, cfg

    return plan


@pytest.fixture
def inheriting(tmp_path):
    """`inheriting(name, *lines)` writes a config that inherits a shipped one."""

    def write(name, *lines):
        path = tmp_path / f"mine{len([*tmp_path.glob('mine*.py')])}.py"
        path.write_text("\n".join([f'_base_ = "swin_dense::{name}.py"', *lines]))
        return path

    return write


@pytest.fixture
def boxes(tmp_path):
    """`boxes(image_size, box_size, count)` writes ten images that hold such boxes."""

    def write(image_size, box_size, count, names=("thing",)):
        root, random = tmp_path / "boxes", np.random.default_rng(0)
        root.mkdir()
        images, objects = [], []
        for number in range(1, 11):
            blotches = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
            blotches.resize(image_size, Image.Resampling.NEAREST).save(
                root / f"{'abcdefghijk'[number]}.jpg"
            )
            width, height = image_size
            images.append(
                dict(
                    id=number, file_name=f"{'abcdefghijk'[number]}.jpg", width=width, height=height
                )
            )
            for index in range(count):
                corner = random.uniform(0, np.subtract(image_size, box_size)).tolist()
                ids = dict(id=len(objects) + 1, image_id=number, category_id=index % len(names) + 1)
                objects.append(ids | dict(bbox=[*corner, *box_size]))
        categories = [dict(id=i + 1, name=name) for i, name in enumerate(names)]
        (root / "labels.json").write_text(
            json.dumps(dict(images=images, annotations=objects, categories=categories))
        )
        return root

    return write
