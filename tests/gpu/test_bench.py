"""The benchmark's methods give checked rows, and a long call takes no memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fiar
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu

SOLO = "flashinfer-mnnvl flashinfer-trtllm sglang-push"
ON_RANKS = "flashinfer-trtllm sglang-push-oneshot sglang-push-twoshot"
NORM_ON_RANKS = f"{ON_RANKS} torch-symm-oneshot+norm torch-symm-twoshot+norm"


@pytest.mark.parametrize(
    ("options", "baselines"),
    [
        ("--method solo --pdl", SOLO),
        ("--method solo --gemm", SOLO),
        ("--method solo --pattern sum", SOLO),
        ("--method solo --pattern fp8", "flashinfer-mnnvl flashinfer-trtllm"),
        ("--method solo --pattern moe+fp8-group", "flashinfer-mnnvl+torch"),
        ("--method solo --pattern all_gather", "sglang-push"),
        ("--method solo --pattern all_gather_last", "sglang-push"),
        ("--method solo --pattern reduce_scatter", "sglang-push"),
        ("--method solo --pattern reduce_scatter+norm", "sglang-push+torch"),
        ("--nproc 2 --pattern all_gather_last", ""),
        ("--method layer --model deepseek-v3 --pdl", SOLO),
        ("--method layer --model deepseek-v3 --nproc 2 --backend cuda", NORM_ON_RANKS),
        ("--nproc 2 --backend cuda", NORM_ON_RANKS),
        ("--nproc 2 --pattern sum", f"{ON_RANKS} torch-symm-oneshot torch-symm-twoshot"),
        ("--method concurrent --tp 2", "flashinfer-trtllm"),
    ],
)
def test_fiar_and_its_baselines_are_all_right(options, baselines, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.prefix, "sglang")), prepend=os.pathsep)
    line = f"-m fiar bench {options} --tokens 1 16 --repeats 2 --json"
    report = json.loads(subprocess.check_output([sys.executable, *line.split()]))
    timed = {row["implementation"] for row in report["rows"]}
    assert {"fiar-cuda", *baselines.split()} <= timed, report["skipped"]
    assert not any(row["wrong"] for row in report["rows"])


def extra_bytes_for_2000_tokens(group):
    x, residual, out, added = torch.randn(4, 2000, 7168, dtype=torch.bfloat16, device="cuda")
    with fiar.AllReduce(group, [fiar.Demand(7168, 2000)], backend="cuda") as ar:
        torch.cuda.reset_peak_memory_stats()
        before_bytes = torch.cuda.memory_allocated()
        ar.all_reduce_rmsnorm(x, x[0], residual, out=out, residual_out=added)
        ar.check()
        return torch.cuda.max_memory_allocated() - before_bytes


def test_a_call_takes_no_memory_beyond_the_workspace_and_the_outputs():
    assert run_ranks(2, extra_bytes_for_2000_tokens, device="cuda") == [0, 0]
