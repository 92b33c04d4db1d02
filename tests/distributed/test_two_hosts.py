"""Jobs across two network namespaces, two ranks in each."""

import json
import shlex
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.distributed import jobs
from tests.distributed.hosts import ADDRESSES, two_hosts

pytestmark = pytest.mark.extended

HOSTS = ",".join(ADDRESSES)
WHY_NOT_HOST = "the ranks are on several hosts (ranks 0, 1: node-a; ranks 2, 3: node-b)"
WARNING = f"fiar: using collective; not host: {WHY_NOT_HOST}"


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


def on(hosts, host, script, program):
    words = [jobs.ROOT / "launch" / script, HOSTS, 2, *program]
    return [hosts.enter, host, "exec " + shlex.join(map(str, words))]


@contextmanager
def torchrun_on_each(hosts, program):
    with ExitStack() as stack:
        commands = [on(hosts, host, "torchrun.sh", program) for host in ADDRESSES]
        yield [
            stack.enter_context(jobs.started(command, jobs.environment())) for command in commands
        ]


def mpirun(hosts, launcher, program, folder):
    variables = jobs.mpi_environment(launcher, folder) | {
        "OMPI_MCA_plm_rsh_agent": str(hosts.enter),
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_oob_tcp_if_include": "wire",
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": str(hosts.enter),
        "HYDRA_IFACE": "wire",
        "UCX_TLS": "self,tcp",
    }
    return on(hosts, "node-a", "mpirun.sh", program), jobs.environment(**variables)


def assert_right_by_the_fallback(folder):
    ranks = jobs.results(folder)
    assert [seen["host"] for seen in ranks] == ["node-a", "node-a", "node-b", "node-b"]
    assert [seen["launch"]["local_rank"] for seen in ranks] == [0, 1, 0, 1]
    assert ranks[0]["shared_memory"] != ranks[2]["shared_memory"]
    for seen in ranks:
        assert (seen["backend"], seen["wrong"]) == ("collective", 0)
        assert seen["members"] == seen["again"] == [0, 1, 2, 3]
        assert seen["passed_over"] == {"host": WHY_NOT_HOST}


@pytest.mark.release
def test_torchrun(hosts, tmp_path):
    with torchrun_on_each(hosts, jobs.scenario("world", tmp_path)) as agents:
        logs = [jobs.finish(agent)[1] for agent in agents]
    assert_right_by_the_fallback(tmp_path)
    assert WARNING in logs[0]


def test_open_mpi(hosts, tmp_path):
    _, log = jobs.run(*mpirun(hosts, "openmpi", jobs.scenario("world", tmp_path), tmp_path))
    assert_right_by_the_fallback(tmp_path)
    assert log.count(WARNING) == 2  # by rank 0 alone, for each of its two objects


@pytest.mark.release
def test_open_mpi_meets_at_a_given_address(hosts, tmp_path):
    command, variables = mpirun(hosts, "openmpi", jobs.scenario("world", tmp_path), tmp_path)
    address = {"MASTER_ADDR": ADDRESSES["node-a"], "MASTER_PORT": "29611"}
    as_ssh = {"OMPI_MCA_plm_rsh_agent": f"env -u MASTER_ADDR -u MASTER_PORT {hosts.enter}"}
    jobs.run(command, variables | address | as_ssh)
    assert_right_by_the_fallback(tmp_path)


@pytest.mark.release
def test_mpich(hosts, tmp_path):
    # Not run to its end: over UCX's TCP, MPICH 4.0 hangs in MPI_Finalize with or without fiar.
    with jobs.started(*mpirun(hosts, "mpich", jobs.scenario("world", tmp_path), tmp_path)) as job:
        jobs.wait_until(lambda: len(jobs.results(tmp_path)) == 4 or job.poll() is not None)
    assert_right_by_the_fallback(tmp_path)


@pytest.mark.release
def test_doctor_marks_the_host_with_another_compiler(hosts, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\n[ "$(uname -n)" = node-a ] && v=13 || v=9; echo "c++ $v.1.0"\n')
    compiler.chmod(0o755)
    program = ["env", f"CXX={compiler}", *jobs.FIAR, "doctor", "--json"]
    report = json.loads(jobs.run(*mpirun(hosts, "openmpi", program, tmp_path))[0])
    assert report["disagreements"] == {"cxx": [2, 3]}
    assert report["auto"] == "collective"
    [host] = [backend for backend in report["backends"] if backend["name"] == "host"]
    assert host["reason"] == WHY_NOT_HOST
    assert "one host" in host["remedy"]


def test_a_cut_link_ends_in_a_peer_error_on_every_rank(hosts, tmp_path):
    with torchrun_on_each(hosts, jobs.scenario("calls_until_failure", tmp_path)):
        jobs.wait_until(lambda: len(list(tmp_path.glob("running-*"))) == 4)
        hosts.cut_link()
        cut_s = time.monotonic()
        jobs.wait_until(lambda: len(jobs.results(tmp_path)) == 4, 60)
        waited_s = time.monotonic() - cut_s
    ranks = jobs.results(tmp_path)
    assert [seen["error"] for seen in ranks] == ["PeerError"] * 4
    # The far side has lost the store as well, and can only name where that is.
    assert [seen["ranks"] for seen in ranks] == [[2, 3], [2, 3], [0], [0]]
    assert waited_s < 8 + 10
