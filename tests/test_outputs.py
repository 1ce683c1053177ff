import errno

import pytest

from swin_dense.errors import OutputError
from swin_dense.outputs import OwnFiles, atomic_file


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OutputError, match="Cannot write"), atomic_file(tmp_path / "a") as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_only_our_own_unedited_output_of_the_same_kind_is_replaced(tmp_path):
    for name in ("kept", "edited", "kept"):
        with OwnFiles(tmp_path, "predict").writing(name) as file:
            file.write_text("ours")
    (tmp_path / "edited").write_text("mine")
    (tmp_path / "theirs").write_text("ours")
    for kind, name in [("predict", "edited"), ("predict", "theirs"), ("test", "kept")]:
        with pytest.raises(OutputError, match=name):
            OwnFiles(tmp_path, kind).require_free([name])
    OwnFiles(tmp_path, "predict").remove_all()
    assert {path.name for path in tmp_path.iterdir()} == {"edited", "theirs"}
