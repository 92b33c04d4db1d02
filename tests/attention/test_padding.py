import numpy as np
import pytest

from fiar import UsageError
from fiar.attention import Batch, Dispatcher, padding


@pytest.mark.parametrize(
    ("rules", "capability", "batch"),
    [
        ("0.35", "10.0", Batch(30, 5, True, "FULL")),
        ("0.35", "9.0", Batch(36, 6, True, "FULL")),
        ("0.27-v1", "10.0", Batch(36, 6, True, "FULL")),
        ("0.27-v2", "10.0", Batch(32, 5, False, "PIECEWISE")),
    ],
)
def test_five_requests_with_five_draft_tokens(rules, capability, batch):
    assert Dispatcher(256, 5, rules=rules, capability=capability).dispatch(5, 30, 6) == batch


def test_each_pass_has_its_own_rows_per_request():
    lengths = {role: Dispatcher(8, 5, role=role).query_len for role in padding.ROLES}
    assert lengths == {
        "target": 6,
        "eagle": 6,
        "dflash": 6,
        "dspark": 5,
        "standalone": 7,
        "draft_step": 1,
    }


def test_ranks_pad_to_the_largest_or_all_run_eager():
    dispatcher = Dispatcher(64, 3, capability="9.0")
    assert dispatcher.agree([(1, 4, 4), (5, 20, 4)]) == [Batch(24, 6, True, "FULL")] * 2
    assert dispatcher.agree([(1, 4, 4), (2, 21, 17)]) == [
        Batch(24, 1, False, "PIECEWISE"),
        Batch(24, 2, False, "PIECEWISE"),
    ]
    assert dispatcher.agree([(3, 12, 4), (1, 900, 900)]) == [
        Batch(12, 3, False, "EAGER"),
        Batch(900, 1, False, "EAGER"),
    ]


def test_gathered_arrays_are_read_as_they_are():
    agreed = Dispatcher(np.int64(64), 3).agree(np.array([[1, 4, 4], [5, 20, 4]]))
    assert agreed == [Batch(20, 5, True, "FULL")] * 2
    assert type(agreed[0].tokens) is int


@pytest.mark.parametrize("capability", ["10.0", "10.3", "sm_100a", "SM103", 10, 10.0, (10, 0)])
def test_capabilities_as_people_write_them(capability):
    assert Dispatcher(8, capability=capability).graph_tokens[-1] == 8192


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(padding, "_MAX_CACHED_SHAPES", 10)
    dispatcher = Dispatcher(1, capture_sizes=[64])
    assert {dispatcher.dispatch(1, n, n).tokens for n in range(2, 60)} == {64}
    assert len(dispatcher._cache) <= 10


def test_the_largest_limits_are_answered():
    limit = padding.MAX_COUNT
    dispatcher = Dispatcher(limit, 7, role="draft_step", max_num_batched_tokens=limit)
    assert dispatcher.dispatch(limit, limit, 1) == Batch(limit, limit, False, "EAGER")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer of at least 1"),
        ({"max_num_seqs": 1 << 40}, "max_num_seqs must be at most"),
        ({"num_speculative_tokens": 1.5}, "num_speculative_tokens must be"),
        ({"rules": "0.27"}, "rules must be one of 0.35, 0.27-v1, 0.27-v2"),
        ({"role": "dspark"}, "needs num_speculative_tokens"),
        ({"cudagraph_mode": "SOME"}, "cudagraph_mode must be one of"),
        ({"capability": 90}, "capability must look like"),
        ({"capture_sizes": "1,2"}, "capture_sizes must be a list"),
        ({"capture_sizes": [1, 0]}, "each of capture_sizes"),
        ({"capture_sizes": [1], "decode_request_sizes": [1]}, "take the place of"),
        ({"rules": "0.27-v1", "prefill_token_sizes": [1]}, "need rules '0.35'"),
        (
            {"rules": "0.27-v1", "num_speculative_tokens": 7, "capture_sizes": [4]},
            "no capture size holds a request of 8 tokens",
        ),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(UsageError, match=cause):
        Dispatcher(**{"max_num_seqs": 8, **settings})


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ((9, 9, 1), "9 requests exceed max_num_seqs, 8"),
        ((2, 9, 4), "cannot add up to 9 tokens"),
        ((3, 5, 4), "cannot add up to 5 tokens"),
        ((0, 1, 1), "cannot add up to 1 tokens"),
        ((2, [2], 1), "tokens must be an integer"),
    ],
)
def test_impossible_batches_are_named(batch, cause):
    with pytest.raises(UsageError, match=cause):
        Dispatcher(8).dispatch(*batch)
    with pytest.raises(UsageError, match=cause):
        Dispatcher(8).agree([(1, 1, 1), batch])


def test_a_rank_with_too_few_numbers_is_named():
    with pytest.raises(UsageError, match="rank 1 must give"):
        Dispatcher(8).agree([(1, 1, 1), (1, 1)])
