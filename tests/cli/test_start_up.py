import argparse

import pytest

from swin_dense.cli import _COMMANDS, flags
from tests.support.command import run_python


def test_help_imports_nothing_heavy():
    program = f"""
import contextlib, sys
from swin_dense.cli import main
for command in {list(_COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print("heavy:", [name for name in ("torch", "mmengine", "numpy") if name in sys.modules])
"""
    output = run_python("-c", program).stdout
    assert output.count("usage: swin-dense") == len(_COMMANDS)
    assert output.endswith("heavy: []\n")


@pytest.mark.parametrize("tool", ["train", "test"])
def test_tools_are_the_commands(tool, pytestconfig):
    usage = run_python(pytestconfig.rootpath / f"tools/{tool}.py", "--help").stdout
    assert usage.startswith(f"usage: swin-dense {tool}")


def test_env_names_the_ops_in_use(cli):
    assert "No problems found" in cli("info", "--env").stdout


def test_env_gives_the_remedy_for_a_broken_opencv(fresh_cli, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: no such file')")
    report = fresh_cli("info", "--env", ok=False, env={"PYTHONPATH": str(tmp_path)}).stdout
    assert "opencv-python-headless" in report and "libcudnn" in report


@pytest.mark.parametrize("command", ["predict model.onnx a.jpg --out out", "info swin_t_imagenet"])
def test_a_command_without_libgl_gives_the_one_line_that_fixes_it(fresh_cli, command, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    (tmp_path / "a.jpg").touch()
    done = fresh_cli(*command.split(), ok=False, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert "pip install --force-reinstall --no-deps opencv-python-headless" in done.stderr


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("true", True),
        ("None", None),
        ("1,2", [1, 2]),
        ("[(1333,800),(640,480)]", [(1333, 800), (640, 480)]),
        ("my photos/a.json", "my photos/a.json"),
        ("['traffic light', 'a,b']", ["traffic light", "a,b"]),
        ("{'type': 'BN'}", {"type": "BN"}),
    ],
)
def test_cfg_options_values(text, value):
    assert flags._value(text) == value


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "ten"])
def test_counts_are_positive(text):
    with pytest.raises(argparse.ArgumentTypeError):
        flags.positive_int(text)
