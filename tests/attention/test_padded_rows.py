import numpy as np
import pytest
import torch

from fiar import UsageError
from fiar.attention import Batch, Dispatcher, fill_padded_rows

STALE = 99
BATCH = Batch(tokens=8, requests=4, uniform=True, mode="FULL")
PADDED = {
    "query_start_loc": [0, 2, 4, 4, 4, STALE],
    "seq_lens": [20, 7, 0, 0, STALE],
    "block_table": [[3, 4], [5, 6], [0, 0], [0, 0], [STALE, STALE]],
    "slot_mapping": [66, 67, 85, 86, -1, -1, -1, -1, STALE],
    "kv_indptr": [0, 2, 3, 3, 3, STALE],
    "kv_last_page_len": [4, 7, 0, 0, STALE],
}
REAL_ROWS = dict.fromkeys(PADDED, 2) | {"query_start_loc": 3, "kv_indptr": 3, "slot_mapping": 4}


def stale_metadata(make):
    arrays = {name: make(rows) for name, rows in PADDED.items()}
    for name, array in arrays.items():
        array[REAL_ROWS[name] :] = STALE
    return arrays


def as_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


@pytest.mark.parametrize(
    "make", [torch.tensor, np.array, lambda rows: torch.tensor(rows, dtype=torch.int32)]
)
def test_only_the_padded_rows_change(make):
    arrays = stale_metadata(make)
    fill_padded_rows(BATCH, 2, 4, **arrays)
    assert as_lists(arrays) == PADDED


def test_piecewise_graphs_pad_tokens_alone():
    arrays = stale_metadata(torch.tensor)
    expected = as_lists(arrays) | {"slot_mapping": PADDED["slot_mapping"]}
    fill_padded_rows(Dispatcher(4, capture_sizes=[8]).dispatch(2, 4, 3), 2, 4, **arrays)
    assert as_lists(arrays) == expected


def test_an_idle_rank_is_all_padding():
    arrays = stale_metadata(torch.tensor)
    fill_padded_rows(BATCH, 0, 0, **arrays)
    assert arrays["query_start_loc"].tolist() == arrays["kv_indptr"].tolist() == [0] * 5 + [STALE]


def test_nothing_is_allocated():
    arrays = stale_metadata(torch.tensor)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fill_padded_rows(BATCH, 2, 4, **arrays)
    assert "aten::fill_" in {event.name for event in profile.function_events}
    assert not any(event.cpu_memory_usage for event in profile.function_events)


@pytest.mark.gpu
def test_on_a_gpu_nothing_is_allocated_or_waited_for(real_gpu):
    fill_padded_rows(BATCH, 2, 4, **stale_metadata(lambda rows: torch.tensor(rows).cuda()))
    arrays = stale_metadata(lambda rows: torch.tensor(rows).cuda())
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    still_queued = real_gpu.hold()
    fill_padded_rows(BATCH, 2, 4, **arrays)
    assert still_queued()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert as_lists(arrays) == PADDED


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"batch": (8, 4)}, "batch must be a Batch"),
        ({"requests": 5}, "5 requests of 4 tokens do not fit"),
        ({"tokens": -1}, "tokens must be an integer"),
        ({"kv_last_page_len": torch.zeros(3, dtype=torch.int32)}, "at least 4 rows"),
        ({"kv_indptr": torch.zeros(5)}, "kv_indptr must be an int32 or int64"),
        ({"kv_indptr": [0] * 5}, "not list"),
        ({"kv_indptr": np.zeros(5, np.int32)[::-1]}, "reversed"),
        ({"block_table": torch.zeros(4, dtype=torch.int32)}, "block_table must be 2-D"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, cause):
    arrays = stale_metadata(torch.tensor)
    before = as_lists(arrays)
    with pytest.raises(UsageError, match=cause):
        fill_padded_rows(**{"batch": BATCH, "requests": 2, "tokens": 4, **arrays, **change})
    assert as_lists(arrays) == before
