"""The numerical recipe, in real processes on the CPU."""

from functools import partial

import pytest

from tests.allreduce import contract
from tests.support.ranks import run_ranks
from tests.support.reference import DTYPES, Problem, check_call


@pytest.mark.parametrize("world_size", [1, 2, 3, 8, pytest.param(12, marks=pytest.mark.extended)])
def test_host_follows_the_recipe_and_all_ranks_hold_the_same_bits(world_size):
    results = run_ranks(world_size, contract.numerics, "cpu", "host")
    digests, stats = results[0]
    assert all(result == (digests, stats) for result in results)
    assert stats["oneshot"] and stats["empty"] and not stats["collective"]
    assert bool(stats["twoshot"]) == (world_size > 2)


@pytest.mark.parametrize(
    "world_size", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.release) for n in (8, 12))]
)
def test_collective_is_within_its_tolerance(world_size):
    _, stats = run_ranks(world_size, contract.numerics, "cpu", "collective")[0]
    assert sum(stats.values()) == stats["collective"]


def test_batch_invariant_collective_is_bit_exact():
    numerics = partial(contract.numerics, batch_invariant=True)
    results = run_ranks(3, numerics, "cpu", "collective")
    assert all(result == results[0] for result in results)


def test_every_form_of_call_on_every_route():
    stats = run_ranks(3, contract.forms, "cpu", "host")[0]
    assert stats["oneshot"] and stats["chunked"] and stats["collective"]


def every_form_in_several_steps(group):
    with contract.open_allreduce(group, "cpu", "host") as ar:
        for tokens, hidden in (18, 7168), (22, 7173):  # the last step is full, and short
            contract.variants(ar, tokens, hidden)
            contract.layouts(ar, tokens, hidden)
        return ar.stats()


def test_a_pair_sends_the_next_step_while_it_sums():
    stats = run_ranks(2, every_form_in_several_steps)[0]
    assert sum(stats.values()) == stats["oneshot"]


def calls_that_outgrow_the_cache(group):
    with contract.open_allreduce(group, "cpu", "host", max_tokens=450) as ar:
        for dtype in DTYPES:
            for hidden in 7168, 7172:  # only rows of whole cache lines are streamed
                problem = Problem.make(ar.world_size, 900 // dtype.itemsize - 2, hidden, dtype)
                check_call(ar, problem, exact=True)
        return ar.stats()


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.extended)])
def test_a_large_output_is_written_past_the_cache(world_size):
    stats = run_ranks(world_size, calls_that_outgrow_the_cache)[0]
    assert stats["oneshot" if world_size == 2 else "twoshot"] == sum(stats.values())


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_row_does_not_depend_on_batch_strategy_or_chunking(world_size):
    results = run_ranks(world_size, contract.invariance, "cpu", "host")
    digests, kinds = results[0]
    assert kinds == {"oneshot", "twoshot", "chunked"}
    assert len(digests) == 1
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("backend", ["host", "collective"])
def test_batch_invariant_ignores_the_cutoff_and_the_chunk_limit(backend):
    options = {"batch_invariant": True, "cutoff_bytes": 50_000, "max_workspace_bytes": 65536}
    digests, kinds = run_ranks(3, partial(contract.invariance, **options), "cpu", backend)[0]
    assert len(digests) == 1
    assert ("collective" in kinds) == (backend == "collective")
