"""srun and the sbatch script under a real one-node Slurm, in a network namespace of its own."""

import json
import os
import secrets
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.distributed import jobs
from tests.distributed.test_launchers import assert_command_works

pytestmark = pytest.mark.release

CONFIGURATION = """
ClusterName=fiar
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
ReturnToService=2
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES State=UP
"""

# Slurm needs some IPv4 address beside 127.0.0.1, or the resolver hides all of them.
DAEMONS = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \
  --pid-file=munge.pid --seed-file=munge.seed 2>munge.log &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D >/dev/null 2>&1 &
slurmd -D -N localhost >/dev/null 2>&1 &
wait
"""


@pytest.fixture(scope="module")
def slurm():
    """Runs a Slurm client command, and gives its (stdout, stderr)."""
    probe = subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False)
    if os.geteuid() != 0 or probe.returncode:
        pytest.skip("slurmd needs root, and the right to make a network namespace")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # short enough for a socket's path
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        variables = jobs.environment(SLURM_CONF=str(folder / "slurm.conf"), GLOO_SOCKET_IFNAME="lo")
        script = f"cd {shlex.quote(name)}\n{DAEMONS}"
        with jobs.started(["unshare", "--net", "sh", "-ec", script], variables) as daemons:

            def client(*words):
                return jobs.run(["nsenter", "--net", "--target", daemons.pid, *words], variables)

            jobs.wait_until((folder / "slurmd.pid").exists, 60)
            jobs.wait_until(lambda: client("sinfo", "-h", "-o", "%t")[0].strip() == "idle", 60)
            yield client


def sbatch(slurm, folder, *words):
    options = ["--wait", "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=2", "--gres=none"]
    slurm("sbatch", *options, f"--output={folder}/out", f"--error={folder}/err", *words)
    return (folder / "out").read_text()


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_init_finds_sruns_ranks(slurm, plugin, tmp_path):
    slurm("srun", "-n", 2, f"--mpi={plugin}", *jobs.scenario("world", tmp_path))
    ranks = jobs.results(tmp_path)
    assert [seen["launch"]["launcher"] for seen in ranks] == ["srun"] * 2
    assert [seen["launch"]["local_rank"] for seen in ranks] == [0, 1]
    assert [(seen["again"], seen["wrong"]) for seen in ranks] == [([0, 1], 0)] * 2


@pytest.mark.parametrize("name", ["check", "bench", "doctor"])
def test_the_sbatch_script_runs_each_command(slurm, name, tmp_path):
    script = jobs.ROOT / "launch/slurm.sbatch"
    assert_command_works(name, lambda program: sbatch(slurm, tmp_path, script, *program))


def test_a_batch_script_is_one_process_though_it_has_a_slurm_rank(slurm, tmp_path):
    program = shlex.join([*jobs.FIAR, "doctor", "--json", "--backend", "collective"])
    report = json.loads(sbatch(slurm, tmp_path, "--wrap", program))
    assert (report["launcher"], len(report["ranks"])) == (None, 1)


def test_torchrun_inside_srun_is_torchrun(slurm, tmp_path):
    script = jobs.ROOT / "launch/torchrun.sh"
    slurm("srun", "-n", 1, script, "127.0.0.1", 2, *jobs.scenario("world", tmp_path))
    assert [seen["launch"]["launcher"] for seen in jobs.results(tmp_path)] == ["torchrun"] * 2


def on_a_terminal(slurm, command, typed=None):
    terminal = shlex.join(["script", "-qec", shlex.join(map(str, command)), "/dev/null"])
    keys = shlex.join(["echo", f"{typed}; exit"]) if typed else "true"
    slurm("sh", "-c", f"{keys} | {terminal}")


@pytest.mark.parametrize(("options", "ranks"), [([], 1), (["--nproc", "3"], 3)])
def test_a_command_typed_at_sruns_shell_has_no_launcher(slurm, options, ranks, tmp_path):
    doctor = [*jobs.FIAR, "doctor", "--json", "--backend", "collective", "--timeout=20", *options]
    typed = f"{shlex.join(doctor)} >{tmp_path}/out"
    on_a_terminal(slurm, ["srun", "-n", 2, "--pty", "bash", "--norc"], typed)
    assert len(json.loads((tmp_path / "out").read_text())["ranks"]) == ranks


@pytest.mark.parametrize("started", ["with --pty", "from the shell of --pty"])
def test_a_step_keeps_its_ranks_though_there_is_a_terminal(slurm, started, tmp_path):
    program = [str(word) for word in jobs.scenario("world", tmp_path)]
    srun = ["srun", "-n", "2"]
    if started == "with --pty":
        on_a_terminal(slurm, [*srun, "--pty", "sh", "-c", f"{shlex.join(program)}; true"])
    else:
        typed = shlex.join([*srun, "--overlap", *program])
        on_a_terminal(slurm, [*srun, "--pty", "bash", "--norc"], typed)
    assert [seen["again"] for seen in jobs.results(tmp_path)] == [[0, 1]] * 2
