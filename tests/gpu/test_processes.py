"""The real set-up path, with processes that take turns on the GPU if there is only one."""

import json
import subprocess
import sys

import pytest
import torch

import fiar
from tests.allreduce import contract, test_hazards
from tests.patterns import contract as epilogue_contract
from tests.patterns import test_calls
from tests.patterns.inputs import assert_same_bits, hard_pattern, quantisers
from tests.support.ranks import run_ranks
from tests.support.reference import DTYPES, EPS, Problem

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["cuda", "trtllm"])
def test_check_with_8_ranks(backend):
    command = [sys.executable, "-m", "fiar", "check", "--nproc=8", f"--backend={backend}", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert (report["ok"], report["world_size"], report["backend"]) == (True, 8, backend)
    assert {row["route"] for row in report["rows"]} == {"oneshot", "twoshot", "chunked"}


def whole_contract(group, backend):
    digests, _ = contract.numerics(group, "cuda", backend, oneshot_limit_bytes="0.5MiB")
    stats = contract.forms(group, "cuda", backend)
    if backend == "cuda":
        assert len(contract.invariance(group, "cuda", backend)[0]) == 1
    return digests, stats


@pytest.mark.parametrize(("backend", "world_size"), [("cuda", 3), ("trtllm", 2), ("collective", 1)])
def test_contract(backend, world_size):
    results = run_ranks(world_size, whole_contract, backend, device="cuda")
    assert all(result == results[0] for result in results)
    assert bool(results[0][1]["chunked"]) == (backend != "collective")


def patterns_and_hazards(group):
    with fiar.AllReduce(group, fiar.Demand(64, 4, "float32"), backend="cuda") as ar:
        test_hazards.shared_memory(ar)
        plans = [("moe+fp8-group", quantisers("cuda")[6]), ("nvfp4", None), ("hyper", None)]
        test_calls.compiles_whole(ar, "inductor", plans)
        for name, quantiser in plans:
            pattern = hard_pattern(name, (3, 640), torch.bfloat16, "cuda", ar.rank, quantiser)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = epilogue_contract.call(ar, pattern)
            graph.replay()
            for actual, expected in zip(replayed, epilogue_contract.call(ar, pattern), strict=True):
                assert_same_bits(actual, expected)
    return epilogue_contract.every_pattern(group, "cuda", "cuda", [(3, 640), (1, 419, 640)])


def test_patterns_eager_compiled_and_replayed():
    first, second = run_ranks(2, patterns_and_hazards, device="cuda")
    assert first == second
    assert first[1]["oneshot"]


def graphs_and_streams(group, backend):
    problem = Problem.make(2, 5, 7168, torch.bfloat16)
    own, residual, weight = (
        tensor.cuda() for tensor in (problem.inputs[group.rank()], problem.residual, problem.weight)
    )
    exact, x = backend == "cuda", torch.zeros_like(own)
    huge = own.new_zeros(600, 7168)
    options = {"dtypes": DTYPES[:1], "cutoff_bytes": "4MiB"}
    with contract.open_allreduce(group, "cuda", backend, **options) as ar:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = ar.all_reduce_rmsnorm(x, weight, residual, EPS)
            with pytest.raises(fiar.UsageError, match="created during graph capture"):
                contract.open_allreduce(group, "cuda", backend)
            if torch.cuda.device_count() == 1:  # else the group has NCCL, which can be captured
                with pytest.raises(fiar.UsageError, match="gloo cannot run during graph capture"):
                    ar.all_reduce(huge)
        with pytest.raises(fiar.UsageError, match="x is on device cpu"):
            ar.all_reduce(own.cpu())
        x.copy_(own)
        for _ in range(3):
            outputs[0].zero_()
            graph.replay()
            ar.check()
            problem.assert_fused(*outputs, exact)

        # The first stream is held up, so unordered calls would reach the workspace out of turn.
        streams, inputs = [torch.cuda.Stream(), torch.cuda.Stream()], [own, own * 2]
        totals = [torch.empty_like(own) for _ in streams]
        torch.cuda.synchronize()
        for stream, operand, total in zip(streams, inputs, totals, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000_000 if operand is own and group.rank() == 0 else 1)
                ar.all_reduce(operand, out=total)
        ar.check()
        problem.assert_sum(totals[0], exact)
        problem.assert_sum(totals[1] / 2, exact)
    return ar.passed_over


@pytest.mark.parametrize("backend", ["cuda", "trtllm"])
def test_graphs_and_two_streams(backend):
    assert run_ranks(2, graphs_and_streams, backend, device="cuda") == [{}, {}]


def skip_a_replay(group):
    with fiar.AllReduce(group, [fiar.Demand(7168, 8)], device="cuda", timeout_s=120):
        pass  # so that the short timeout below does not have to cover the build
    ar = fiar.AllReduce(group, [fiar.Demand(7168, 8)], device="cuda", backend="cuda", timeout_s=4)
    x, graph = torch.ones(4, 7168, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = ar.all_reduce(x)
    named = None
    if group.rank() != 1:
        graph.replay()
        with pytest.raises(fiar.PeerError) as failure:
            ar.check()
        named = failure.value.ranks
        assert total.isnan().all()
        with pytest.raises(fiar.PeerError, match="an earlier call failed"):
            ar.all_reduce(x)
    torch.distributed.all_reduce(torch.zeros(1), group=group)
    ar.close()
    return named, int((x + x).sum(dtype=torch.int64))


def test_a_process_that_skips_a_replay_is_named():
    doubled = 2 * 4 * 7168
    assert run_ranks(3, skip_a_replay, device="cuda") == [
        ([1], doubled),
        (None, doubled),
        ([1], doubled),
    ]
