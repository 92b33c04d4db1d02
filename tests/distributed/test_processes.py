"""A rank is called dead only where that is certain."""

import os
import signal
import subprocess

import psutil
import pytest

from fiar.distributed.store import Process

HERE = Process.current()


@pytest.fixture
def child():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def test_a_process_is_dead_from_when_it_is_killed_whether_reaped_or_not(child):
    other = HERE._replace(pid=child.pid)
    child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)
    assert not HERE.sees_dead(other)
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert HERE.sees_dead(other)
    child.wait()
    assert HERE.sees_dead(other)


@pytest.mark.parametrize("elsewhere", ["boot_id", "pid_namespace"])
def test_a_pid_of_another_host_or_namespace_says_nothing(child, elsewhere):
    child.kill()
    child.wait()
    assert not HERE.sees_dead(HERE._replace(pid=child.pid, **{elsewhere: "other"}))


def test_a_process_that_proc_hides_is_not_dead(child, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert not HERE.sees_dead(HERE._replace(pid=child.pid))
