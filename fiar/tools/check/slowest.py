"""Finds the rank that the others wait for, on any backend."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from fiar.allreduce import AllReduce
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import RankTopology

_ROUNDS = 21
_MATRIX_ROWS = {"cpu": 128, "cuda": 4096}  # on a GPU, more work than launching it takes


def find_slowest(
    ar: AllReduce, store_group: StoreGroup, topologies: Sequence[RankTopology], x: torch.Tensor
) -> dict[str, Any]:
    """All ranks do the same work and then sum `x`. The last to arrive is in the call the least."""
    on_gpu, rows = ar.device.type == "cuda", _MATRIX_ROWS[ar.device.type]
    matrix = torch.randn(rows, rows, device=ar.device).to(torch.bfloat16 if on_gpu else torch.float)

    def now() -> Any:
        if not on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(ar.device))
        return event

    spans = []
    for _ in range(_ROUNDS):
        torch.mm(matrix, matrix)
        start = now()
        ar.all_reduce(x)
        spans.append((start, now()))
    ar.check()
    if on_gpu:
        spans[-1][1].synchronize()  # check() leaves the collective to its own library
    own_us = [
        start.elapsed_time(end) * 1e3 if on_gpu else (end - start) * 1e6 for start, end in spans
    ]
    in_call_us = store_group.all_gather(statistics.median(own_us), "the timing")
    rank = in_call_us.index(least_us := min(in_call_us))
    lag_us = statistics.median(in_call_us[:rank] + in_call_us[rank + 1 :]) - least_us
    return {"rank": rank, "host": topologies[rank].host, "lag_us": round(lag_us, 1)}
