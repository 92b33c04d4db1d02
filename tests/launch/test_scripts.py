"""The scripts in launch/. Other tests run them under the real launchers."""

import os
import re
import shutil

import pytest

from tests.distributed import jobs

LAUNCH = jobs.ROOT / "launch"
SCRIPTS = [*LAUNCH.glob("*.sh"), *LAUNCH.glob("*.sbatch")]


@pytest.mark.parametrize("name", sorted(path.name for path in SCRIPTS))
def test_each_is_executable_and_shellcheck_clean(name):
    assert os.access(LAUNCH / name, os.X_OK)
    jobs.run(["shellcheck", "--severity=style", LAUNCH / name], jobs.environment())


@pytest.mark.parametrize("name", ["torchrun.sh", "mpirun.sh"])
@pytest.mark.parametrize(
    "arguments", [[], ["--help"], ["a,b"], ["a,b", "0"], ["a,,b", "4"], ["a b", "4"], ["a", "fiar"]]
)
def test_bad_arguments_get_the_usage(name, arguments):
    assert "usage:" in jobs.run([LAUNCH / name, *arguments], jobs.environment(), 2)[1]


def test_torchrun_on_a_host_that_is_not_listed_says_so():
    command = [LAUNCH / "torchrun.sh", "a.invalid,b.invalid", 4]
    assert "is not in the list. Set NODE_RANK" in jobs.run(command, jobs.environment(), 2)[1]


def test_the_batch_script_run_by_hand_says_to_use_sbatch():
    assert "usage: sbatch" in jobs.run([LAUNCH / "slurm.sbatch"], jobs.environment(), 2)[1]


def test_the_batch_script_asks_for_cores_and_hands_them_on_to_srun(tmp_path):
    (tmp_path / "srun").symlink_to(shutil.which("echo"))
    script = LAUNCH / "slurm.sbatch"
    [cores] = re.findall(r"(?m)^#SBATCH --cpus-per-task=(\d+)$", script.read_text())
    job = {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": cores}
    path = f"{tmp_path}:{os.environ['PATH']}"
    output = jobs.run([script], jobs.environment() | job | {"PATH": path})[0]
    assert output.split()[1:] == [f"--cpus-per-task={cores}", "fiar", "check"]
