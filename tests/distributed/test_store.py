"""The store group: every rank gets the same values, or the same error."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from fiar.distributed.store import RanksMissing, StoreGroup
from fiar.errors import SetupError


def sit(function, ranks=(0, 1, 2), size=3, timeout_s=60, store=None):
    """What `function(store_group)` returns on each rank, or its SetupError."""
    store = store or dist.HashStore()

    def member(rank):
        try:
            return function(StoreGroup(store, rank, size, timeout_s))
        except SetupError as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, ranks))


def test_rounds_leave_no_keys_behind():
    store = dist.HashStore()
    seen = sit(
        lambda store_group: [store_group.all_gather((n, store_group.rank)) for n in range(20)],
        store=store,
    )
    assert seen == [[[(n, 0), (n, 1), (n, 2)] for n in range(20)]] * 3
    assert store.num_keys() <= 3 + 5  # a counter per rank, and one round if a reader was slow


def test_an_error_in_mid_step_reaches_all_and_leaves_them_in_step():
    def member(store_group):
        with pytest.raises(SetupError) as failure, store_group.propagating_errors("the allocation"):
            store_group.all_gather(None)
            if store_group.rank == 1:
                raise MemoryError("none left")
            store_group.all_gather(None)
            store_group.all_gather(None)
        return str(failure.value), store_group.all_gather(store_group.rank)

    assert sit(member) == [("rank 1: MemoryError: none left", [0, 1, 2])] * 3


def test_a_latecomer_gets_the_verdict_that_the_others_got():
    store, gather = dist.HashStore(), lambda store_group: store_group.all_gather(None, "the step")
    errors = sit(gather, [0], timeout_s=0.2, store=store) + sit(gather, [1, 2], store=store)
    assert {str(error) for error in errors} == {
        "ranks 1, 2 did not reach the step within 0.2 s. Read the log there, and restart every rank"
    }
    assert all(error.ranks == [1, 2] for error in errors)


def test_a_group_with_missing_ranks_does_not_wait_again():
    store_group = StoreGroup(dist.HashStore(), 1, 2, 0.1)
    with pytest.raises(RanksMissing) as first:
        store_group.all_gather(None)
    store_group.timeout_s = 1e6
    with pytest.raises(RanksMissing) as second:
        store_group.all_gather(None)
    assert second.value is first.value


def test_a_setting_that_only_some_ranks_know_is_a_disagreement():
    errors = sit(lambda c: c.require_agreement({"a": 1} | ({"b": 2} if c.rank == 2 else {})))
    assert set(map(str, errors)) == {"the ranks disagree on b: ranks 0, 1: unset; rank 2: 2"}
