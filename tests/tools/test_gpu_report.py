import json

import psutil

from tools.gpu_report import Session, compare


def test_a_failure_and_a_hang_are_reported_and_leave_no_process():
    session = Session(600)
    assert not session.run(1, "-c", "print('fine')").failure and not session.failed
    failed = session.run(1, "-c", "raise SystemExit('the cause')")
    assert session.failed and failed.quoted(1).startswith("**It failed with exit status 1.**")
    assert "the cause" in failed.quoted(1)

    orphan = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)"
    pid = int(session.run(1, "-c", orphan).output)
    for process in (p for p in psutil.process_iter() if p.pid == pid):
        assert not psutil.wait_procs([process], 5)[1] or process.status() == "zombie"
    assert "cut off" in session.run(0.0002, "-c", "import time; time.sleep(600)").failure


def test_runs_are_compared_on_their_second_halves(tmp_path):
    for name, times in dict(ours=[9, 8, 1, 1], theirs=[1, 1, 2, 3]).items():
        logs = [dict(loss=4 - i, time=t, data_time=0, memory=t) for i, t in enumerate(times)]
        file = tmp_path / name / "20260101/vis_data/scalars.json"
        file.parent.mkdir(parents=True)
        file.write_text("\n".join(map(json.dumps, [*logs, dict(mIoU=1, time=99)])))
    table = compare(tmp_path / "ours", tmp_path / "theirs")
    assert "| swin-dense | 1.0000 | 0.0000 | 1 | 4.000 | 1.000 |" in table and "2.50x" in table
    assert "x upstream" not in compare(tmp_path / "ours", tmp_path / "missing")
