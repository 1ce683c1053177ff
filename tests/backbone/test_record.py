"""What `auto` takes on an accelerator, for which `meta` stands."""

from dataclasses import replace

import pytest
import torch

from swin_dense import SwinDense
from swin_dense.backbone import record
from swin_dense.backbone.record import Choice, Key, Workload

KEY = Key(torch.device("meta"), torch.float32, Workload("v1", 7, 16))
NET = dict(embed_dims=16, depths=(1,), num_heads=(1,))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIN_DENSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(record, "_in_force", {})


def taken_in_a_new_process(device="meta", **options):
    record._in_force.clear()
    attention = SwinDense(**{**NET, **options}).stages[0].blocks[0].attn
    (backend,) = {attention.backend_for(torch.empty(1, device=device)) for _ in range(3)}
    return backend


def test_auto_takes_the_record_and_torch_without_one(caplog):
    assert taken_in_a_new_process() == "torch"
    record.write(KEY, Choice("triton", "2.1x"))
    assert taken_in_a_new_process() == "triton"
    assert record.read(KEY) == Choice("triton", "2.1x")
    assert not caplog.records


@pytest.mark.parametrize(
    "other",
    [
        dict(window_size=8),
        dict(embed_dims=32),
        dict(variant="v2"),
        dict(attn_drop_rate=0.1),
        dict(backend="torch"),
        dict(device="cpu"),
    ],
    ids=str,
)
def test_a_record_holds_for_what_was_proved_alone(other):
    record.write(KEY, Choice("triton"))
    assert taken_in_a_new_process(**other) == "torch"


@pytest.mark.parametrize("changed", ["_triton_version", "_source_digest"])
def test_another_dtype_triton_or_kernel_is_unproved(changed, monkeypatch):
    record.write(KEY, Choice("triton"))
    assert record.read(replace(KEY, dtype=torch.bfloat16)) is None
    monkeypatch.setattr(record, changed, lambda: "other")
    assert record.read(KEY) is None


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:30], lambda text: b"[]", lambda text: b"\xff\x00\xfe", bytes.swapcase],
)
def test_a_damaged_record_ends_in_torch_and_one_line(damage, caplog):
    record.write(KEY, Choice("triton"))
    KEY.path.write_bytes(damage(KEY.path.read_bytes()))
    assert taken_in_a_new_process() == "torch"
    assert len(caplog.records) == 1 and str(KEY.path) in caplog.text


def test_an_unwritable_cache_ends_in_torch_and_one_line(tmp_path, caplog):
    (tmp_path / "cache").touch()  # permissions would not stop root
    assert record.write(KEY, Choice("triton")).backend == record.backend_for(KEY) == "torch"
    assert taken_in_a_new_process() == "torch"
    assert len(caplog.records) == 1 and "SWIN_DENSE_CACHE" in caplog.text


def test_a_choice_in_memory_overrides_the_record():
    record.write(KEY, Choice("triton"))
    record.use(KEY, "torch")
    assert record.backend_for(KEY) == "torch"
    assert record.read(KEY).backend == "triton"
