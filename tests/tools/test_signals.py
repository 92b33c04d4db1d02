"""Ctrl-C and other signals end a command and all its ranks."""

import json
import os
import signal
import sys

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import FIAR, LAUNCHERS, on_this_host

extended, release = pytest.mark.extended, pytest.mark.release


def running_ranks(job, count):
    """The job's processes that have mapped the host backend's memory, once all of them have."""

    def has_workspace(pid):
        try:
            with open(f"/proc/{pid}/maps") as maps:
                return "memfd:fiar-" in maps.read()
        except OSError:
            return False

    def look():
        assert job.poll() is None, job.communicate()
        found = [pid for pid in jobs.descendants(job.pid) if has_workspace(pid)]
        return sorted(found) if len(found) == count else None

    return jobs.wait_until(look)


LONG_CHECK = [*FIAR, "check", "--hidden", 131072]


@extended
@pytest.mark.parametrize(
    ("number", "to_group"),
    [
        (signal.SIGINT, True),  # as a terminal sends it
        pytest.param(signal.SIGINT, False, marks=release),
        pytest.param(signal.SIGTERM, False, marks=release),
        pytest.param(signal.SIGKILL, False, marks=release),
    ],
)
def test_ctrl_c_ends_check_and_all_its_ranks(number, to_group, tmp_path):
    variables = jobs.environment(TMPDIR=str(tmp_path))
    with jobs.started([*LONG_CHECK, "--nproc", 3], variables) as job:
        ranks = running_ranks(job, 3)
        if number != signal.SIGKILL:
            os.kill(ranks[1], signal.SIGSTOP)  # the others now wait inside the kernel
        (os.killpg if to_group else os.kill)(job.pid, number)
        out, err = jobs.finish(job, status=None, timeout_s=30)
    jobs.wait_until(lambda: not any(map(jobs.is_running, ranks)), 10)
    assert "OK" not in out
    assert "Traceback" not in err
    assert number == signal.SIGKILL or not list(tmp_path.glob("fiar-*"))


@release
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ctrl_c_under_a_launcher_ends_all_ranks(launcher, tmp_path):
    command, variables = on_this_host(launcher, 2, LONG_CHECK, tmp_path)
    with jobs.started(command, variables) as job:
        ranks = running_ranks(job, 2)
        os.killpg(job.pid, signal.SIGINT)
        out, _ = job.communicate(timeout=30)
    jobs.wait_until(lambda: not any(map(jobs.is_running, ranks)), 10)
    assert "OK" not in out.split()


@extended
def test_check_names_a_local_rank_that_is_killed():
    with jobs.started([*LONG_CHECK, "--nproc", 3, "--json"], jobs.environment()) as job:
        ranks = running_ranks(job, 3)
        os.kill(ranks[1], signal.SIGKILL)
        out, err = jobs.finish(job, status=1, timeout_s=30)
    assert json.loads(out)["ok"] is False
    assert "Error: rank 1 died" in err
    assert not any(map(jobs.is_running, ranks))


LONG_REPORT = """
import signal
from fiar.tools.ranks import run_on_ranks

run_on_ranks(lambda group, device: None, None, "cpu", 60)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
print("x" * 3_000_000)
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@release
def test_a_signal_does_not_cut_an_unbuffered_report_short(tmp_path):
    out, _ = jobs.run(*on_this_host("openmpi", 1, [sys.executable, "-uc", LONG_REPORT], tmp_path))
    assert out.count("x") == 3_000_000
