"""`fiar doctor`."""

import json
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from fiar.distributed.store import StepFailed
from fiar.tools import ranks
from fiar.tools.check import doctor
from fiar.tools.main import main
from tests.distributed.nvml import Card, driver, no_driver
from tests.distributed.test_setup import a_host_for_each_rank, failing_allocation
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu
from tests.support.forks import run_fiar
from tests.support.ranks import run_threads

BACKENDS = ["mnnvl", "trtllm", "cuda", "host", "collective"]


def test_with_no_gpu_it_says_what_works_and_what_to_do_about_the_rest():
    report = json.loads(run_fiar("doctor", "--json")[0])
    [rank] = report["ranks"]
    assert (rank["gpu"], rank["versions"]["torch"]) == (None, torch.__version__)
    assert [backend["name"] for backend in report["backends"]] == BACKENDS
    for backend in report["backends"]:
        assert backend["usable"] == (backend["name"] in ("host", "collective"))
        assert backend["usable"] or ("GPU" in backend["reason"] and "GPU" in backend["remedy"])
    assert report["auto"] == "host"
    [vllm] = (engine for engine in report["engines"] if engine["engine"] == "vLLM")
    assert (vllm["version"], vllm["problems"]) == (rank["versions"]["vllm"], [])
    assert vllm["is_tested"]


def test_it_fails_if_the_only_backend_asked_for_has_no_compiler(tmp_path):
    variables = {"CXX": "no-such-compiler", "FIAR_CACHE_DIR": str(tmp_path)}
    out, _ = run_fiar("doctor", "--nproc", 2, "--backend", "host", status=1, **variables)
    assert "host        not usable: no C++ compiler: 'no-such-compiler' was not found\n" in out
    assert "remedy: Install g++, or set CXX\n" in out


def diagnose(size):
    def rank(group):
        return doctor.diagnose(group, torch.device("cpu"), backends=["mnnvl"], timeout_s=120)

    first, *others = run_threads(size, rank)
    assert all(other == first for other in others)
    return first


def test_a_backend_is_usable_only_once_it_has_been_allocated():
    with mnnvl_on_cpu() as device, a_host_for_each_rank(nvlink_domain="rack/1", imex_channel=True):
        healthy = diagnose(2)
        assert len(device.allocations) == 1
        with failing_allocation(RuntimeError("CUDA_ERROR_NOT_PERMITTED"), 1):
            [refused] = diagnose(2)["backends"]
    assert (healthy["backends"][0]["usable"], healthy["auto"]) == (True, None)  # cuda is untried
    assert not refused["usable"]
    assert (healthy["backends"][0]["multicast"], refused["multicast"]) == (True, False)
    assert refused["reason"] == "rank 1: RuntimeError: CUDA_ERROR_NOT_PERMITTED"
    assert refused["remedy"].startswith("Check that nvidia-imex runs")


def test_the_table_marks_the_ranks_whose_versions_differ():
    versions = [doctor.installed_versions() | {"vllm": v} for v in ("0.35.0", None, "0.35.0")]
    with mnnvl_on_cpu(), a_host_for_each_rank(nvlink_domain="rack/1"):
        report = diagnose(3)
    report["disagreements"] = doctor.find_disagreements(versions)
    for rank, own in zip(report["ranks"], versions, strict=True):
        rank.update(versions=own, host="[bold]a\x1b[2J")
    with mock.patch.object(ranks, "run_on_ranks", return_value=(report, True)):
        result = CliRunner().invoke(main, ["doctor"])
    lines = result.output.splitlines()
    assert ["none *" in line for line in lines[2:5]] == [False, True, False]
    assert lines[5] == "* vLLM differs on rank 1"
    assert lines[6] == report["engines"][0]["summary"]
    assert "[bold]a\\x1b[2J" in lines[2]
    assert "rack/1 (no IMEX channel)" in lines[2]
    assert "remedy: Start nvidia-imex" in result.output


def test_the_drivers_version_comes_from_nvml():
    with driver(Card("GPU-0")):
        assert doctor.installed_versions()["driver"] == "580.65.06"
    with no_driver():
        assert doctor.installed_versions()["driver"] is None


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "Free memory"),
        ("mnnvl takes 2, 4, 8, 16, 32 or 64 ranks, not 12", "Run with a number of ranks"),
        ("compiling cuda.cu failed: nvcc fatal", "Check that the compilers"),
        ("KeyError: 3", "Use another backend"),
    ],
)
def test_a_reason_without_advice_is_kept_whole_and_given_some(text, remedy):
    explained = doctor.explain(StepFailed("", {1: text}), 2)
    assert explained["reason"] == f"rank 1: {text}"
    assert explained["remedy"].startswith(remedy)
