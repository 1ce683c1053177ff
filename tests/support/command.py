"""Runs the real command line in a process of its own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

# Importing torch and OpenMMLab takes longer than most commands under test, so commands are
# forked from a server that has done it once.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])
_PATIENCE = 900
_UNINSTALLED = Path(__file__).with_name("uninstalled")


def as_installed(env=None):
    """The environment of a command: that of a user, who lacks the tests' oracles.

    OpenMMLab imports those wherever it finds them, which doubles the start of each interpreter.
    """
    environment = {**os.environ, **(env or {})}
    paths = filter(None, [environment.get("PYTHONPATH"), str(_UNINSTALLED)])
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


@dataclass
class Finished:
    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def expect(self, ok):
        """`ok=True`: success. `ok=False`: a short refusal, without a traceback. None: anything."""
        if ok is not None:
            assert (self.returncode == 0) == ok, self.output
            assert "Traceback" not in self.output, self.output
        return self


def _run_main(argv, cwd, env, logs):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    from swin_dense.cli import main
    from tests.support import device

    if ("--device", device.DEVICE) in pairwise(argv):
        device.install()
    sys.exit(main(argv))


class Running:
    """A command in its own process group, whose id is `pid`."""

    def __init__(self, args, cwd, env, scratch):
        self._logs = Path(tempfile.mkdtemp(dir=scratch))
        for name in ("stdout", "stderr"):
            (self._logs / name).touch()
        environment = as_installed(env)
        self._process = _FORKS.Process(
            target=_run_main, args=([str(a) for a in args], cwd or scratch, environment, self._logs)
        )
        self._process.start()
        self.pid = self._process.pid

    def so_far(self):
        stdout, stderr = ((self._logs / name).read_text() for name in ("stdout", "stderr"))
        return Finished(self._process.exitcode, stdout, stderr)

    def wait_until(self, condition):
        """Wait for a text to be printed, or for a function to return true."""
        met = condition if callable(condition) else lambda: condition in self.so_far().output
        deadline = time.monotonic() + _PATIENCE
        while True:
            alive = self._process.is_alive()
            if met():
                return
            assert alive and time.monotonic() < deadline, self.so_far().output
            time.sleep(0.02)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, ok=None):
        self._process.join(_PATIENCE)
        if self._process.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
            raise AssertionError(f"the command hangs:\n{self.so_far().output}")
        return self.so_far().expect(ok)


class ForkedCommandLine:
    def __init__(self, scratch):
        self._scratch = scratch

    def start(self, *args, cwd=None, env=None):
        return Running(args, cwd, env, self._scratch)

    def __call__(self, *args, ok=True, cwd=None, env=None):
        return self.start(*args, cwd=cwd, env=env).wait(ok)


def run_python(*args, ok=True, cwd=None, env=None):
    """Run a new interpreter, which pays for every import."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=as_installed(env),
        capture_output=True,
        text=True,
        timeout=_PATIENCE,
    )
    return Finished(done.returncode, done.stdout, done.stderr).expect(ok)
