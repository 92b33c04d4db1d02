"""The examples in docs/launching.md and docs/troubleshooting.md."""

import re
import shlex
import sys

import pytest

from tests.distributed import jobs

pytestmark = pytest.mark.extended


def blocks(page, language):
    text = (jobs.ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.release
def test_the_first_program_runs_alone_and_under_a_launcher(tmp_path):
    program = [sys.executable, "-c", blocks("launching.md", "python")[0]]
    assert "rank 0: host gives 1" in jobs.run(program, jobs.environment())[0]
    out, _ = jobs.run(*jobs.on_this_host("torchrun", 2, program, tmp_path))
    assert all(f"rank {rank}: host gives 2" in out for rank in (0, 1))


@pytest.mark.release
def test_the_mpi_example(tmp_path):
    source = blocks("launching.md", "python")[1] + "assert group.size() == 2"
    jobs.run(*jobs.on_this_host("openmpi", 2, [sys.executable, "-c", source], tmp_path))


def test_doctor_prints_what_the_page_shows():
    [command], [shown] = blocks("troubleshooting.md", "sh"), blocks("troubleshooting.md", "text")
    out, _ = jobs.run(shlex.split(command), jobs.environment())
    assert all(part in out for part in shown.split("...\n"))
