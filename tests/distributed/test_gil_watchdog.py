"""The watchdog process kills a process that is frozen, and no other."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from fiar.distributed import gil_watchdog
from fiar.distributed.deadline import poll

# Loads the one file, to be spared the import of torch.
PROGRAM = """
import ctypes, os, runpy, signal, time
watched = runpy.run_path({file!r})["watched"]
watched.__wrapped__.__globals__["_KILL_GRACE_S"] = 0.7
with watched({path!r}, 0, 0.1, "last words"):
    {body}
"""
FREEZE = "ctypes.PyDLL(None).sleep(60)"


@contextmanager
def running(body, folder):
    program = PROGRAM.format(file=gil_watchdog.__file__, path=f"{folder}/none", body=body)
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("body", "status", "log"),
    [
        (FREEZE, -signal.SIGKILL, b"last words\n"),
        ("time.sleep(1.5)", 0, b""),
        ("os._exit(3)", 3, b""),
    ],
    ids=["frozen", "Python runs", "ends abruptly"],
)
def test_only_a_frozen_process_is_killed_and_no_watchdog_is_left(tmp_path, body, status, log):
    with running(body, tmp_path) as process:
        _, written = process.communicate(
            timeout=30
        )  # which waits for the gil_watchdog's stderr too
    assert (process.returncode, written) == (status, log)


@pytest.mark.extended
def test_a_log_that_nobody_reads_does_not_save_a_frozen_process(tmp_path):
    with running("ctypes.PyDLL(None).write(2, bytes(1 << 22), 1 << 22)", tmp_path) as process:
        assert process.wait(30) == -signal.SIGKILL


@pytest.mark.extended
def test_a_suspended_process_is_not_taken_for_frozen(tmp_path):
    with running("os.kill(os.getpid(), signal.SIGSTOP)", tmp_path) as process:
        assert any(psutil.Process(process.pid).status() == psutil.STATUS_STOPPED for _ in poll(30))
        time.sleep(2)
        os.kill(process.pid, signal.SIGCONT)
        assert process.wait(30) == 0


@pytest.mark.parametrize(("name", "value"), [("executable", None), ("frozen", True)])
def test_a_program_with_no_interpreter_goes_on_with_a_warning(monkeypatch, caplog, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    with gil_watchdog.watched("unused", 600, 600, ""):
        assert "has no deadline: cannot start Python" in caplog.text
