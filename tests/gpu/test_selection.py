"""The selector on a real GPU. Ranks that share one are made to time their backends all the same."""

import time
from unittest import mock

import pytest
import torch

import fiar
from fiar.capacity.profile import Profile, Tuning, save_profile
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import describe_topology, read_topology
from fiar.runtime import startup as steps
from fiar.runtime import timing
from tests.support.ranks import run_ranks
from tests.support.reference import Problem

pytestmark = pytest.mark.gpu

HIDDEN = 1024
DEMAND = fiar.Demand(HIDDEN, 32)
SECOND_CYCLES = 2_000_000_000


def assert_sums(ar, *token_counts):
    for tokens in token_counts:
        x = torch.full((tokens, HIDDEN), ar.rank + 1.0, dtype=torch.bfloat16, device=ar.device)
        assert ar.all_reduce(x).unique().tolist() == [sum(range(ar.world_size + 1))]
    ar.check()


def timed(group):
    def slow_fallback(x):
        torch.cuda._sleep(SECOND_CYCLES // 50)
        torch.distributed.all_reduce(on_host := x.float().cpu(), group=group)
        x.copy_(on_host)

    with (
        mock.patch.object(timing, "is_meaningful", lambda context: True),
        fiar.AllReduce(group, DEMAND, fallback=slow_fallback, pdl=True, release_early=True) as ar,
    ):
        assert_sums(ar, 1, 32)
        x = torch.ones(4, HIDDEN, dtype=torch.bfloat16, device=ar.device)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = ar.all_reduce(x)
        graph.replay()
        ar.check()
        assert total.unique().tolist() == [2]
        return ar.routing_table.source, ar.routing_table.routes(), ar.passed_over


def test_timing_in_graphs_gives_every_rank_one_table():
    first, second = run_ranks(2, timed, device="cuda")
    source, routes, passed_over = first
    assert first == second and source == "timing"
    assert routes["fp8-group"] == [(128 << 20, "cuda")]
    assert {name for _, name in routes["norm"]} <= {"cuda", "mnnvl", "trtllm"}
    assert not {"cuda", "collective"} & passed_over.keys(), passed_over
    assert passed_over.get("trtllm") in (None, "it was no faster at any size")


def test_the_clock_sees_the_gpus_time_and_not_the_hosts():
    x = torch.ones(8, device="cuda")

    def slow_to_queue():
        time.sleep(0.001)
        x.add_(1)

    x.add_(1)
    assert min(timing._time_s(lambda: None, slow_to_queue, True) for _ in range(5)) < 0.0005


def two_backends(group, folder):
    device, path = torch.device("cuda", torch.cuda.current_device()), folder / str(group.rank())
    topology = describe_topology(StoreGroup.of(group, 60).all_gather(read_topology(device)))
    save_profile(Profile(topology, (Tuning("trtllm", None, 8 * 2 * HIDDEN), Tuning("cuda"))), path)
    with fiar.AllReduce(group, DEMAND, profile=path) as ar:
        asked = (8, "norm"), (9, "norm"), (8, "fp8"), (8, "fp8-group")
        served = [ar.route(n, HIDDEN, "bf16", name).backend for n, name in asked]
        assert_sums(ar, 8, 9)
        small, large = (torch.ones(n, HIDDEN, device=device).bfloat16() for n in (8, 9))
        for first, second in (small, large), (large, small):
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(SECOND_CYCLES // 4)
                ar.all_reduce(first)
                done = torch.cuda.current_stream().record_event()
            with torch.cuda.stream(torch.cuda.Stream()):
                ar.all_reduce(second)
                after = torch.cuda.current_stream().record_event()
            after.synchronize()
            assert done.query()
        ar.check()
        return ar.backend, served


def test_calls_on_two_backends_and_two_streams_stay_in_order(tmp_path):
    expected = "trtllm", ["trtllm", "cuda", "trtllm", "cuda"]
    assert run_ranks(2, two_backends, tmp_path, device="cuda") == [expected] * 2


def large_two_shot(group):
    demand = fiar.Demand(HIDDEN, 2048)
    with fiar.AllReduce(group, demand, backend="trtllm", oneshot_limit_bytes="1MiB") as ar:
        for tokens in 2048, 5, 2047:
            problem = Problem.make(4, tokens, HIDDEN, torch.bfloat16)
            problem.assert_sum(ar.all_reduce(problem.inputs[ar.rank].cuda()), exact=False)
        return ar.buffer_bytes, ar.route(2048, HIDDEN, "bf16").kind


def test_trtllms_two_shot_fits_a_buffer_of_twice_its_input():
    assert run_ranks(4, large_two_shot, device="cuda") == [(8 << 20, "twoshot")] * 4


def leaves_a_kernel_spinning(group):
    def self_test(backend, collective):
        torch.cuda._sleep(20 * SECOND_CYCLES)
        raise fiar.PeerError("its kernel is still waiting", [])

    with (
        mock.patch.multiple(steps, self_test=self_test, _DRAIN_S=1),
        pytest.raises(fiar.SetupError) as failure,
    ):
        fiar.AllReduce(group, DEMAND)
    return str(failure.value)


def test_a_kernel_that_outlasts_its_self_test_stops_every_rank():
    [message] = set(run_ranks(2, leaves_a_kernel_spinning, device="cuda"))
    assert message.startswith("the self-test of cuda failed (its kernel is still waiting) and left")


def fails_inside_the_exchange(group):
    with fiar.AllReduce(group, DEMAND, backend="cuda"):
        pass  # so that the short timeout need not cover the build
    if group.rank() == 1:
        torch.distributed._symmetric_memory.rendezvous = mock.Mock(side_effect=RuntimeError("no"))
    with fiar.AllReduce(group, DEMAND, backend=["cuda"], timeout_s=6) as ar:
        assert_sums(ar, 1)
        return ar.backend, ar.passed_over["cuda"]


def test_all_fall_back_when_one_rank_fails_inside_torchs_exchange():
    [(backend, why)] = set(run_ranks(2, fails_inside_the_exchange, device="cuda"))
    assert backend == "collective" and "rank 1: RuntimeError: no" in why
