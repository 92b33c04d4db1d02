"""Starts real jobs under real launchers."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
FIAR = [sys.executable, "-m", "fiar"]
LAUNCHERS = ("torchrun", "openmpi", "mpich")
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "PMI", "OMPI_", "GLOO_")


def environment(**extra):
    """No launcher's variables, no GPU, and this interpreter's programs first."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
    return kept | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), kept["PATH"], "/usr/sbin:/sbin"]),
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        **extra,
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def mpi_environment(launcher, folder):
    if launcher == "openmpi":
        return {
            "MPIRUN": "mpirun.openmpi",
            "MPI4PY_MPIABI": "openmpi",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader",
            "OMPI_MCA_btl_vader_backing_directory": str(folder),
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_mpi_yield_when_idle": "1",
        }
    # mpi4py's wheel asks for libmpi.so.12, which Debian calls libmpich.so.12.
    alias = folder / "libmpi.so.12"
    if not alias.exists():
        alias.symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {
        "MPIRUN": "mpirun.mpich",
        "MPI4PY_MPIABI": "mpich",
        "LD_LIBRARY_PATH": os.pathsep.join([str(folder), os.environ.get("LD_LIBRARY_PATH", "/")]),
        "UCX_TLS": "self,sysv",
        "UCX_LOG_LEVEL": "error",
        "HYDRA_IFACE": "lo",
    }


def on_this_host(launcher, ranks, program, folder, **extra):
    """(command, environment) that run `program` through the launcher's script in launch/."""
    if launcher == "torchrun":
        script, host, variables = "torchrun.sh", "127.0.0.1", {"MASTER_PORT": str(free_port())}
    else:
        script, host, variables = "mpirun.sh", "localhost", mpi_environment(launcher, folder)
    command = [ROOT / "launch" / script, host, ranks, *program]
    return command, environment(GLOO_SOCKET_IFNAME="lo", **(variables | extra))


def scenario(name, folder):
    """The program that runs a function of scenarios.py on each rank."""
    return [sys.executable, "-m", "tests.distributed.scenarios", name, folder]


def results(folder):
    paths = sorted(folder.glob("result-*"), key=lambda path: int(path.name.partition("-")[2]))
    return [json.loads(path.read_text()) for path in paths]


@contextmanager
def started(command, variables):
    """A job in a session of its own, of which nothing is left afterwards."""
    job = subprocess.Popen(
        # A test run in the background has SIGINT ignored, and its children would inherit that.
        ["env", "--default-signal=INT", *map(str, command)],
        env=variables,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for pid in [*descendants(job.pid), job.pid]:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def finish(job, status=0, timeout_s=400):
    """The job's (stdout, stderr). `status` None stands for any failure."""
    out, err = job.communicate(timeout=timeout_s)
    as_expected = job.returncode != 0 if status is None else job.returncode == status
    assert as_expected, f"exit status {job.returncode}\n{out}\n{err}"
    return out, err


def run(command, variables, status=0, timeout_s=400):
    with started(command, variables) as job:
        return finish(job, status, timeout_s)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def wait_until(condition, timeout_s=300):
    deadline_s = time.monotonic() + timeout_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline_s, f"still waiting after {timeout_s} s"
        time.sleep(0.02)
    return outcome
