"""fiar's GPU kernel with truly concurrent ranks."""

import os
import random
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch

from fiar import PeerError
from fiar.backends.cuda_launcher import initialise
from fiar.backends.cuda_variants import load_launcher
from fiar.backends.streams import capture
from fiar.bench import cases
from fiar.bench.harness import replay_us
from fiar.bench.workspaces import bind_call
from tests.gpu.streams import Step, is_clean, launch_all, local_ranks, rank_streams, run
from tests.support.reference import DTYPES, PAYLOADS, Problem, as_bits

pytestmark = pytest.mark.gpu

STRATEGIES = ("oneshot", "twoshot")
BUFFER_BYTES = 32 << 20
SHAPES = [(1, 7168), (70, 7168), (2, 7168), (7, 1000), (8192, 64), (1, 8), (3, 7176), (9, 16384)]


@pytest.mark.parametrize("world_size", [2, 3, 8, 12])
def test_mixed_sequences_follow_the_recipe(world_size):
    local = local_ranks(world_size)
    steps = []
    for turn, dtype in enumerate(DTYPES):
        for seed, shape in enumerate(SHAPES):
            problem = Problem.make(world_size, *shape, dtype, seed, PAYLOADS[(seed + turn) % 3])
            steps += [
                Step(local, problem, strategy, fused) for strategy in STRATEGIES for fused in (1, 0)
            ]
    base = Problem.make(world_size, 5, 4096, torch.bfloat16, weight_dtype=torch.float32)
    too_wide = Problem.make(world_size, 3, 40008, torch.bfloat16)
    for strategy in STRATEGIES:
        steps.append(Step(local, replace(base, residual=None, weight_bias=1.0), strategy))
        steps.append(Step(local, too_wide, strategy, fused=False))
    random.Random(0).shuffle(steps)
    run(steps)
    for step in steps:
        step.assert_right()
    assert is_clean(local, BUFFER_BYTES)


@pytest.mark.parametrize("pdl", [False, True])
def test_a_row_has_the_same_bits_in_any_batch_and_strategy(pdl):
    local = local_ranks(2, pdl=pdl, shares_a_rank=3 if pdl else 1)
    whole = Problem.make(2, 600, 7168, torch.bfloat16)
    steps = [
        Step(local, Problem(whole.inputs[:, :n], whole.residual[:n], whole.weight), strategy)
        for n in (1, 9, 16, 30, 60, 600)  # each spreads a row over blocks in another way
        for strategy in STRATEGIES
    ]
    run(steps)
    steps[-1].assert_right()
    for step in steps:
        assert torch.equal(step.outs, steps[-1].outs[:, : step.outs.shape[1]])


def test_graph_replays_follow_their_inputs():
    local = local_ranks(8)
    shapes = [(7, "oneshot"), (56, "twoshot"), (2, "twoshot")]  # odd, so the buffers swap
    steps = [
        Step(local, Problem.make(8, n, 7168, torch.bfloat16), strategy) for n, strategy in shapes
    ]
    streams = rank_streams()[:8]
    torch.cuda.synchronize()
    graphs = [capture(partial(launch_all, steps, [r]), stream) for r, stream in enumerate(streams)]
    for seed in range(1, 4):
        for step in steps:
            fresh = Problem.make(*step.inputs.shape, torch.bfloat16, seed)
            step.problem = replace(step.problem, inputs=fresh.inputs)
            step.inputs.copy_(fresh.inputs)
        replay_us(graphs, streams)
        for step in steps:
            step.assert_right()


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_that_never_launches_is_named_and_the_gpu_stays_usable(strategy, replayed):
    local = local_ranks(8, timeout_s=0.3)
    problems = [Problem.make(8, 40, 7168, torch.bfloat16, seed) for seed in range(4)]
    first, *steps = (Step(local, problem, strategy) for problem in problems)
    streams, survivors = rank_streams(), [0, 1, 2, 3, 4, 6, 7]
    run([first])
    late = capture(partial(launch_all, steps, [5]), streams[5])
    if replayed:
        graphs = [capture(partial(launch_all, steps, [r]), streams[r]) for r in survivors]
        replay_us(graphs, [streams[r] for r in survivors])
    else:
        launch_all(steps, survivors)
        torch.cuda.synchronize()
    replay_us([late], [streams[5]])  # it must not sum what the others left, and call that a result
    for launcher in local.launchers:
        with pytest.raises(PeerError, match="rank 5 did not join") as failure:
            launcher.check()
        assert failure.value.ranks == [5]
    with pytest.raises(PeerError):
        first.launch(0)
    assert all(step.outs.isnan().all() and step.added.isnan().all() for step in steps)
    again = Step(local_ranks(8), problems[0], strategy)
    run([again])
    again.assert_right()


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("usual_strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype", "swaps_strategy"),
    [
        (9, 4096, torch.bfloat16, False),
        (1, 4096, torch.bfloat16, False),
        (300, 4096, torch.bfloat16, False),
        (16, 2048, torch.bfloat16, False),  # as many bytes, so all the data arrives
        (8, 4096, torch.float16, False),
        (8, 4096, torch.bfloat16, True),
    ],
)
def test_every_rank_names_the_first_call_that_differs(
    tokens, hidden, dtype, swaps_strategy, usual_strategy, replayed
):
    local, streams = local_ranks(3, timeout_s=20), rank_streams()[:3]
    before, usual, after = (
        Step(local, Problem.make(3, n, 4096, torch.bfloat16), usual_strategy) for n in (2, 8, 5)
    )
    strategy = STRATEGIES[STRATEGIES.index(usual_strategy) ^ swaps_strategy]
    odd = Step(local, Problem.make(3, tokens, hidden, dtype), strategy)
    calls = [partial(launch_all, [before, odd if r == 1 else usual, after], [r]) for r in range(3)]
    torch.cuda.synchronize()
    if replayed:
        replay_us(list(map(capture, calls, streams)), streams)
    else:
        for step in before, None, after:
            for rank in range(3):
                with suppress(PeerError):  # the last may find it already
                    (step or (odd if rank == 1 else usual)).launch(rank)
    torch.cuda.synchronize()
    before.assert_right()
    for launcher in local.launchers:
        with pytest.raises(PeerError, match="rank 1 made a different call") as failure:
            launcher.check()
        assert f"rank 1: {tokens}x{hidden} {str(dtype)[6:]}" in str(failure.value)
        assert "ranks 0, 2: 8x4096 bfloat16" in str(failure.value)
        assert (strategy in str(failure.value)) == swaps_strategy
    assert not replayed or after.outs.isnan().all()


def test_ranks_may_differ_in_what_follows_the_sum():
    local, problem = local_ranks(2), Problem.make(2, 8, 4096, torch.bfloat16)
    steps = [Step(local, problem, "oneshot", fused) for fused in (False, True)]
    torch.cuda.synchronize()
    for rank, step in enumerate(steps):
        step.launch(rank)
    local.launchers[0].check(wait=True)
    problem.assert_sum(steps[0].outs[0], exact=True)


def test_nothing_runs_behind_a_failed_call_that_is_held():
    local = local_ranks(2, timeout_s=0.1)
    step, launcher = (
        Step(local, Problem.make(2, 8, 4096, torch.bfloat16), "oneshot"),
        local.launchers[0],
    )
    launcher.hold_failed_calls(True)
    torch.cuda.synchronize()
    try:
        step.launch(0)
        behind = rank_streams()[0].record_event()
        with pytest.raises(PeerError, match="rank 1 did not join"):
            launcher.check(wait=True)
        assert not behind.query()
    finally:
        launcher.hold_failed_calls(False)
    behind.synchronize()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("lag_cycles", [8_000, 200_000])  # a sampled wait, and a long one
def test_a_rank_that_lags_in_every_call_is_counted_for_its_lag(strategy, lag_cycles):
    """It needs the GPU to itself: another process's turn would count as part of the lag."""
    local, streams, calls = local_ranks(3), rank_streams()[:3], 310
    step = Step(local, Problem.make(3, 2, 7168, torch.bfloat16), strategy)
    run([step])

    def lag():
        torch.cuda._sleep(lag_cycles)

    def make_calls(rank):
        for _ in range(calls):
            if rank == 1:
                lag()
            step.launch(rank)

    lags = capture(lambda: [lag() for _ in range(calls)], streams[1])
    graphs = [capture(partial(make_calls, r), stream) for r, stream in enumerate(streams)]
    upload(local, [lags, *graphs])
    lag_us = replay_us([lags], streams[1:2])
    replay_us(graphs, streams)
    counters = local.memory[0, 2 * BUFFER_BYTES + load_launcher().waits_offset_bytes() :]
    for_0, for_1, for_2 = (counters[:24].view(torch.int64) / 1e3 / lag_us).tolist()
    assert 0.4 < for_1 < 1.6 and max(for_0, for_2) < for_1 / 3


def upload(local, graphs):
    """A graph's first launch may wait for the GPU, so it is made while no kernel waits for it."""
    local.memory[:, 2 * BUFFER_BYTES] = 1  # Control.failed
    for graph in graphs:
        graph.replay()
    initialise(local.memory, BUFFER_BYTES)


def test_soak_with_random_delays():
    """FIAR_SOAK_CALLS sets its length."""
    calls, chance = int(os.environ.get("FIAR_SOAK_CALLS", "20000")), random.Random(1)
    local, streams = local_ranks(8, timeout_s=5, shares_a_rank=2), rank_streams()[:8]
    shapes = [
        (chance.choice([1, 1, 2, 3, 4, 7, 9, 16, 56]), chance.choice([8, 512, 1000, 4096, 7168]))
        for _ in range(251)
    ]
    gpu = torch.device("cuda")
    work = [
        cases.Case.random(8, *shape, torch.bfloat16, gpu, seed) for seed, shape in enumerate(shapes)
    ]
    inputs = [case.inputs.contiguous() for case in work]
    strategies = [chance.choice(STRATEGIES) for _ in shapes]
    kernels = [
        [
            bind_call(launcher, case.norm_pattern(case.residual), strategy)
            for launcher in local.launchers
        ]
        for strategy, case in zip(strategies, work, strict=True)
    ]
    sizes = [tokens * hidden for tokens, hidden in shapes]
    results = torch.empty(8, 2, sum(sizes), dtype=torch.bfloat16, device=gpu)
    outputs = results.split(sizes, -1)

    def all_calls(rank):
        for case, x, kernel, output in zip(work, inputs, kernels, outputs, strict=True):
            if chance.random() < 0.02:
                torch.cuda._sleep(chance.randrange(40_000))
            kernel[rank](
                case.norm_pattern(x[rank]), [tensor.view_as(x[0]) for tensor in output[rank]]
            )

    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    graphs = [[capture(partial(all_calls, r), streams[r]) for _ in range(4)] for r in range(8)]
    upload(local, [graph for of_rank in graphs for graph in of_rank])
    replay_us([of_rank[0] for of_rank in graphs], streams)
    local.launchers[0].check()
    for case, shape, output in zip(work, shapes, outputs, strict=True):
        assert case.wrong(output[0, 0].view(shape), output[0, 1].view(shape), exact=True) == 0
    expected, wrong = as_bits(results[0]).clone(), torch.zeros((), dtype=torch.bool, device=gpu)
    for _ in range(-(-calls // len(shapes))):
        results.fill_(torch.nan)
        replay_us([chance.choice(of_rank) for of_rank in graphs], streams)
        local.launchers[0].check()
        wrong |= (as_bits(results) != expected).any()
    assert not wrong
    assert is_clean(local, BUFFER_BYTES)
