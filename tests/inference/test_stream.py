"""`Predictor.predict`: order, batches, sources and memory, on a model whose answers are known."""

import threading
import tracemalloc
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from swin_dense import Predictor
from swin_dense.errors import ConfigError, DataError
from swin_dense.inference.stream import LOOK_AHEAD, in_batches
from tests.inference.perfect import scene, write_video


def square(score, height=40, width=50):
    """An image of one object, whose score is `score` / 255."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[5:20, 10:30, 0] = score
    return pixels


def scores_of(results):
    return [round(255 * found.scores.item()) for found in results]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(keys=st.lists(st.integers(0, 5), max_size=60), size=st.integers(1, 4))
def test_batches_keep_order_mix_no_keys_and_hold_back_few_items(keys, size):
    given_out = []

    def items():
        for number, key in enumerate(keys):
            assert number - len(given_out) <= LOOK_AHEAD * size
            yield number, key

    def run(batch):
        assert len(batch) <= size and len({key for _, key in batch}) == 1
        return batch

    for item in in_batches(run, items(), lambda item: item[1], size):
        given_out.append(item)
    assert given_out == list(enumerate(keys))


def test_every_kind_of_source_comes_out_in_order(perfect, tmp_path):
    (tmp_path / "folder/inner").mkdir(parents=True)
    for score, name in [(1, "one.png"), (2, "folder/a.png"), (5, "folder/inner/c.bmp")]:
        Image.fromarray(square(score)).save(tmp_path / name)
    write_video(tmp_path / "folder/b.mp4", [square(3), square(4)])
    tensors = [torch.tensor(square(score)).permute(2, 0, 1) for score in range(8, 12)]
    sources = [
        *(str(tmp_path / "one.png"), tmp_path / "folder", square(6), Image.fromarray(square(7))),
        *(tensors[0], tensors[1] / 255, torch.stack(tensors[2:])),
    ]
    results = list(Predictor("perfect", score_thr=0).predict(sources, batch_size=4))
    assert scores_of(results) == list(range(1, 12))
    assert list(map(len, perfect.batches)) == [4, 4, 3]
    assert [(found.source.name, found.frame) for found in results[1:5]] == [
        *[("a.png", None), ("b.mp4", 0), ("b.mp4", 1), ("c.bmp", None)]
    ]
    assert all(found.boxes.tolist() == [[10, 5, 30, 20]] and found.draw() for found in results)
    with pytest.raises(DataError, match="without normalising"):
        Predictor("perfect", score_thr=0)(tensors[0] / 255 - 0.5)
    with pytest.raises(DataError, match=r"predictor\.predict"):
        Predictor("perfect", score_thr=0)(tmp_path / "folder/b.mp4")


def test_only_like_sizes_share_a_batch(perfect):
    images = [square(n, *((40, 50) if n % 2 else (50, 40))) for n in range(1, 9)]
    assert scores_of(Predictor("perfect", score_thr=0).predict(images, batch_size=4)) == list(
        range(1, 9)
    )
    assert perfect.batches == [[(40, 50)] * 4, [(50, 40)] * 4]
    with pytest.raises(ConfigError, match="`batch_size`"):
        Predictor("perfect", score_thr=0).predict(images, batch_size=0)


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_tiles_are_batched(perfect, task):
    perfect.task, shown = task, []
    whole = Predictor("perfect", score_thr=0)(scene())
    predictor = Predictor("perfect", score_thr=0, tile=64)
    (tiled,) = predictor.predict(scene(), batch_size=4, on_tile=lambda *step: shown.append(step))
    assert tiled.to_dict() == whole.to_dict()
    assert list(map(len, perfect.batches)) == [1, 4, 4, 1]
    assert shown == [(done, 9) for done in range(1, 10)]


@pytest.mark.parametrize("tile", [None, 32])
def test_a_bad_input_fails_in_its_turn_or_is_skipped(perfect, tile):
    predictor, sources = (
        Predictor("perfect", score_thr=0, tile=tile),
        [square(1), "missing.png", square(2)],
    )
    results = predictor.predict(sources, batch_size=2)
    assert scores_of([next(results)]) == [1]
    with pytest.raises(DataError, match=r"missing\.png"):
        next(results)
    failed = []
    results = predictor.predict(sources, on_error=lambda name, _: failed.append(name))
    assert scores_of(results) == [1, 2] and failed == ["missing.png"]


def test_the_next_image_is_decoded_while_the_model_runs(perfect, monkeypatch):
    running, overlapped, run, prepare = threading.Event(), [], perfect.run, perfect.prepare

    def waiting(pixels, **options):
        if pixels.max() == 2:
            overlapped.append(running.wait(20))
        return prepare(pixels, **options)

    monkeypatch.setattr(perfect, "prepare", waiting)
    monkeypatch.setattr(perfect, "run", lambda *args: running.set() or run(*args))
    assert scores_of(Predictor("perfect", score_thr=0).predict([square(1), square(2)])) == [1, 2]
    assert overlapped == [True]


def test_an_endless_camera_with_one_buffer_runs_in_flat_memory(perfect):
    def camera(buffer):
        for number in count():
            buffer[:] = square(number % 200 + 1, 100, 100)
            yield buffer

    results = Predictor("perfect", score_thr=0).predict(camera(square(0, 100, 100)), batch_size=2)
    assert scores_of(islice(results, 20)) == list(range(1, 21))
    tracemalloc.start()
    assert scores_of(islice(results, 150)) == list(range(21, 171))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * square(0, 100, 100).nbytes
