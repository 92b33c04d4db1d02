"""Real jobs under torchrun, Open MPI and MPICH, started through the scripts in launch/."""

import itertools
import json
from contextlib import ExitStack

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import FIAR, LAUNCHERS, on_this_host, results, run, scenario
from tests.support.forks import run_fiar

extended, release = pytest.mark.extended, pytest.mark.release
# Each MPI takes a turn in CI.
OPEN_MPI_FIRST = ["openmpi", pytest.param("mpich", marks=release)]
MPICH_FIRST = ["mpich", pytest.param("openmpi", marks=release)]


@pytest.mark.parametrize("launcher", ["torchrun", *OPEN_MPI_FIRST])
def test_init_finds_the_launchers_ranks(launcher, tmp_path):
    run(*on_this_host(launcher, 2, scenario("world", tmp_path), tmp_path))
    ranks = results(tmp_path)
    assert len(ranks) == 2
    for rank, seen in enumerate(ranks):
        assert seen["launch"] == {
            "launcher": launcher,
            "rank": rank,
            "size": 2,
            "local_rank": rank,
            "on_one_host": True,
        }
        assert (seen["rank"], seen["backend"], seen["wrong"]) == (rank, "host", 0)
        assert seen["members"] == seen["again"] == [0, 1]
        assert seen["reused"]


def assert_command_works(name, launch):
    """`launch(program)` gives the job's standard output, which must be one JSON document."""
    options = {"check": ["--hidden", 512], "bench": ["--hidden", 512, "--tokens", 1, 8]}
    report = json.loads(launch([*FIAR, name, "--json", *options.get(name, [])]))
    if name == "check":
        assert (report["ok"], report["world_size"], report["backend"]) == (True, 2, "host")
    elif name == "bench":
        assert {row["tokens"] for row in report["rows"]} == {1, 8}
        assert not any(row["wrong"] for row in report["rows"])
    else:
        assert [entry["rank"] for entry in report["ranks"]] == [0, 1]
        assert report["auto"] == "host"


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        pytest.param(*job, marks=extended if job == ("mpich", "check") else release)
        for job in itertools.product(LAUNCHERS, ("check", "doctor", "bench"))
    ],
)
def test_commands_run_under_each_launcher(launcher, name, tmp_path):
    assert_command_works(name, lambda words: run(*on_this_host(launcher, 2, words, tmp_path))[0])


@extended
@pytest.mark.parametrize("launcher", OPEN_MPI_FIRST)
def test_each_communicator_gives_a_group_of_its_own_ranks(launcher, tmp_path):
    run(*on_this_host(launcher, 4, scenario("communicators", tmp_path), tmp_path))
    ranks = results(tmp_path)
    assert len(ranks) == 4
    for rank, seen in enumerate(ranks):
        expected = {
            "pair": ([0, 1] if rank < 2 else [2, 3], rank % 2),
            "crossed": ([0, 3] if rank in (0, 3) else [1, 2], rank // 2),
            "reversed": ([0, 1, 2, 3], 3 - rank),
            "world": ([0, 1, 2, 3], rank),
            "alone": ([rank], 0),
        }
        assert {name: (seen[name]["members"], seen[name]["rank"]) for name in expected} == expected
        assert not any(seen[name]["wrong"] for name in expected)
        assert seen["pair_reused"]
        assert seen["null"]["error"] == "UsageError"


@release
def test_a_sub_communicator_after_the_world(tmp_path):
    run(*on_this_host("mpich", 4, scenario("world_then_pair", tmp_path), tmp_path))
    ranks = results(tmp_path)
    assert [seen["pair"]["members"] for seen in ranks] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert all(seen["reused"] and seen["world"]["members"] == [0, 1, 2, 3] for seen in ranks)


@extended
@pytest.mark.parametrize("launcher", MPICH_FIRST)
def test_a_rank_of_the_communicator_that_skips_init_is_named(launcher, tmp_path):
    run(*on_this_host(launcher, 3, scenario("rank_1_skips_init", tmp_path), tmp_path))
    first, _, last = results(tmp_path)
    assert first == last
    assert first["error"] == "SetupError"
    assert (
        first["message"]
        == "rank 1 did not reach fiar.init() within 3 s. Read the log there, and restart every rank"
    )


@extended
@pytest.mark.parametrize("launcher", MPICH_FIRST)
def test_mpi_init_has_a_deadline(launcher, tmp_path):
    job = on_this_host(launcher, 2, scenario("rank_1_never_starts", tmp_path), tmp_path)
    assert "rank 0 waited 3 s in MPI_Init" in run(*job, status=None)[1]


@extended
@pytest.mark.parametrize("launcher", OPEN_MPI_FIRST)
def test_an_uncaught_error_ends_the_job_instead_of_waiting_in_mpi_finalize(launcher, tmp_path):
    job = on_this_host(launcher, 2, scenario("rank_1_raises", tmp_path), tmp_path)
    assert "a bug on rank 1" in run(*job, status=None)[1]


@release
def test_the_other_mpis_library_is_refused(tmp_path):
    mpich = jobs.mpi_environment("mpich", tmp_path) | {"MPIRUN": "mpirun.openmpi"}
    _, err = run(*on_this_host("openmpi", 2, [*FIAR, "check"], tmp_path, **mpich), status=None)
    assert "openmpi started 2 ranks, but mpi4py has loaded MPICH, which sees 1" in err


@release
def test_mpirun_needs_no_mpi4py_given_an_address(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('not installed')")
    hidden = {"PYTHONPATH": f"{tmp_path}:{jobs.ROOT}"}
    _, err = run(*on_this_host("openmpi", 2, [*FIAR, "check"], tmp_path, **hidden), status=1)
    assert "Install fiar's mpi extra" in err
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    run(*on_this_host("openmpi", 2, scenario("world", tmp_path), tmp_path, **hidden, **address))
    assert [seen["members"] for seen in results(tmp_path)] == [[0, 1]] * 2


@release
def test_a_restart_by_torchrun_is_not_misled_by_the_first_attempt(tmp_path):
    program = scenario("fails_once", tmp_path)
    run(*on_this_host("torchrun", 2, program, tmp_path, PET_MAX_RESTARTS="1"))
    assert [(seen["attempt"], seen["members"]) for seen in results(tmp_path)] == [("1", [0, 1])] * 2


@release
def test_ranks_started_by_hand(tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                jobs.started(
                    scenario("world", tmp_path),
                    jobs.environment(RANK=rank, GLOO_SOCKET_IFNAME="lo", **shared),
                )
            )
            for rank in "10"
        ]
        for rank in ranks:
            jobs.finish(rank)
    assert [seen["again"] for seen in results(tmp_path)] == [[0, 1]] * 2


def test_nproc_under_a_launcher_is_bad_input():
    _, err = run_fiar("check", "--nproc", 2, status=2, RANK="0", WORLD_SIZE="2")
    assert "Leave it out under a launcher" in err
