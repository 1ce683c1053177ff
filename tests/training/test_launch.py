import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from swin_dense.errors import DataError, Stopped, TrainingError
from swin_dense.messages import options_as_flags
from swin_dense.training import launch
from swin_dense.training.launch import call_in_processes
from tests.training import jobs


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_TO_FOLLOW", 0.5)


def test_it_returns_rank_zeros_result_also_in_a_thread():
    before = dict(os.environ)
    with ThreadPoolExecutor() as pool, options_as_flags():
        result = pool.submit(call_in_processes, 3, jobs.place, "$HOME").result()
    assert result == ("$HOME", 0, "3", "--nproc 3") and os.environ == before


@pytest.mark.parametrize(
    ("how", "kind", "text"),
    [
        ("mistake", DataError, "^the cause$"),
        ("bug", ZeroDivisionError, "^the cause$"),
        ("unpicklable", RuntimeError, "^Local: the cause$"),
        ("killed", TrainingError, "^Rank 2 was ended by SIGKILL. If memory"),
        ("exits", TrainingError, "^Rank 2 exited with status 7"),
    ],
)
def test_the_first_failure_is_raised_and_blocked_ranks_are_ended(tmp_path, how, kind, text):
    with pytest.raises(kind, match=text) as caught:
        call_in_processes(3, jobs.fail, how, tmp_path)
    if kind is not TrainingError:
        assert "in rank 2" in str(caught.value.__cause__)
        assert "jobs.py" in str(caught.value.__cause__)
    (blocked,) = tmp_path.glob("pid *")
    assert not psutil.pid_exists(int(blocked.name.split()[1]))


def test_rank_zero_gets_the_time_to_explain_a_shared_error():
    with pytest.raises(DataError, match="the cause"):
        call_in_processes(2, jobs.refuse_late)


def test_a_signal_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Stopped, match="saved") as caught:
        call_in_processes(2, jobs.stop_in_good_order)
    assert caught.value.signal == signal.SIGTERM and signal.getsignal(signal.SIGTERM) == before
