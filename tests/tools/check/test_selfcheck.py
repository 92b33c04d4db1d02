"""`fiar check` as the test of a rack: it finds the faults that are put in."""

import json
import logging
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

from fiar import AllReduce
from fiar.patterns.pattern import pattern_names
from fiar.tools.check.selfcheck import run_check
from tests.support.forks import run_fiar
from tests.support.ranks import run_ranks


def test_check_with_8_ranks():
    report = json.loads(run_fiar("check", "--nproc", 8, "--device", "cpu", "--json")[0])
    assert (report["ok"], report["world_size"], report["backend"]) == (True, 8, "host")
    assert {row["route"] for row in report["rows"]} == {"oneshot", "twoshot", "chunked"}


def test_check_alone():
    assert run_fiar("check", "--device", "cpu", "--dtype", "half")[0].endswith("OK\n")


def test_check_fails_on_a_backend_that_cannot_work():
    out, err = run_fiar("check", "--nproc=2", "--device=cpu", "--backend=mnnvl", "--json", status=1)
    assert json.loads(out)["ok"] is False
    assert "needs a GPU" in err and "Traceback" not in err


def check(group, device="cpu", backend="host", **options):
    options |= {"hidden": 128, "dtypes": ["bfloat16"], "max_workspace_bytes": None}
    device = torch.device(device, torch.cuda.current_device() if device == "cuda" else None)
    return run_check(group, device, backend=backend, timeout_s=200, **options)


def check_with_a_slow_rank(group, device):
    multiply, logger = torch.mm, logging.getLogger("fiar")

    def slowly(*matrices):
        time.sleep(0.1 * (group.rank() == 1))
        return multiply(*matrices)

    with (
        mock.patch("torch.mm", slowly),
        mock.patch("fiar.tools.check.selfcheck.most_ranks_on_a_gpu", return_value=1),
    ):
        report = check(group, device, "host" if device == "cpu" else "cuda")
    assert (logger.level, logger.filters) == (logging.NOTSET, [])
    return report["slowest"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_slowest_rank_is_named_and_the_logger_is_left_alone(device):
    first, *others = run_ranks(3, check_with_a_slow_rank, device, device=device)
    assert others == [first, first]
    assert (first["rank"], first["host"]) == (1, socket.gethostname())
    assert first["lag_us"] > 50_000


def soak_with_a_bad_quantiser(group):
    original = AllReduce.all_reduce_rmsnorm_quant

    def faulty(ar, x, weight, quantiser, *args, **options):
        result = original(ar, x, weight, quantiser, *args, **options)
        if quantiser.name == "mxfp8" and len(result.values) > 56 and group.rank() == 1:
            result.values.view(torch.uint8)[-1] ^= 0x80

    with mock.patch.object(AllReduce, "all_reduce_rmsnorm_quant", faulty):
        return check(group, soak_s=0)


def test_the_soak_names_the_patterns_and_sizes_that_are_wrong():
    report, _ = run_ranks(2, soak_with_a_bad_quantiser)
    assert not report["ok"]
    expected = {f"{name} 70x128" for name in pattern_names() if name.endswith("mxfp8")}
    assert set(report["soak"]["wrong_by_case"]) == expected


@pytest.mark.extended
def test_a_sound_group_passes_the_soak_in_chunks_too():
    line = "check --nproc 2 --device cpu --hidden 256 --dtype bf16 --soak 0 --max-workspace 128KiB"
    out, err = run_fiar(*line.split())
    assert "multicast off" in out and "Slowest: rank " in out and "Soak: " in out
    assert out.endswith("OK\n")
    assert "route" not in err


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "streams"), [("cuda", 2), ("trtllm", 1)])
def test_the_soak_on_a_gpu_has_graphs_and_streams(backend, streams):
    line = f"-m fiar check --nproc 2 --backend {backend} --dtype bf16 --soak 3 --timeout 90 --json"
    done = subprocess.run(
        [sys.executable, *line.split()], capture_output=True, text=True, check=False, timeout=240
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    soak = json.loads(done.stdout)["soak"]
    assert (soak["wrong"], soak["streams"]) == (0, streams)
    assert 0 < soak["replayed"] < soak["calls"]
