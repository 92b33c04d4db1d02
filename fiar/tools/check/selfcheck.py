"""The job behind `fiar check`: every route on this group, checked, and the usual sizes timed."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fiar.allreduce import AllReduce
from fiar.bench.cases import EPS, Case, is_exact, without_warnings
from fiar.capacity import Demand
from fiar.capacity.layouts import DEFAULT_ONESHOT_LIMIT_BYTES
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import RankTopology, most_ranks_on_a_gpu, read_topology
from fiar.tools.check.soak import run_soak
from fiar.tools.check.trial import HalvesTrial

_DECLARED_TOKENS = 64
_TOKENS = (1, 7, 56, 3, _DECLARED_TOKENS)  # small after large finds words that were not cleared
_ODD_HIDDEN = 100  # never declared, and no multiple of 16 bytes in 16 bits
_TIMED_CALLS = 20
_MATRIX_ROWS = {"cpu": 128, "cuda": 4096}  # on a GPU, more work than launching it takes


@without_warnings()
def run_check(
    group: dist.ProcessGroup,
    device: torch.device,
    *,
    backend: str,
    hidden: int,
    dtypes: Sequence[str],
    max_workspace_bytes: int | None,
    timeout_s: float,
    soak_s: float | None = None,
) -> dict[str, Any]:
    """The same report on every rank."""
    store_group = StoreGroup.of(group, timeout_s)
    topologies = store_group.all_gather(read_topology(device, timeout_s))
    # Ranks that take turns on one GPU say nothing about speed.
    timed = most_ranks_on_a_gpu(topologies) <= 1
    with AllReduce(
        group,
        [Demand(hidden, _DECLARED_TOKENS, dtype) for dtype in dtypes],
        device=device,
        backend=backend,
        max_workspace_bytes=max_workspace_bytes,
        timeout_s=timeout_s,
        oneshot_limit_bytes=DEFAULT_ONESHOT_LIMIT_BYTES,  # so that every backend shows both
    ) as ar:
        shapes = [(tokens, hidden, dtype, timed) for dtype in dtypes for tokens in _TOKENS]
        past_capacity = min(ar.usable_tokens(hidden, dtypes[0]), 512) + 1
        shapes += [(past_capacity, hidden, dtypes[0], False), (5, _ODD_HIDDEN, dtypes[0], False)]
        rows = [_check_shape(ar, store_group, seed, *shape) for seed, shape in enumerate(shapes)]
        report: dict[str, Any] = {
            "ok": not any(row["wrong"] for row in rows),
            "world_size": ar.world_size,
            "backend": ar.backend,
            "device": topologies[0].gpu.name if topologies[0].gpu else "cpu",
            "passed_over": ar.passed_over,
            "allocation_bytes": ar.allocation_bytes,
            "buffer_bytes": ar.buffer_bytes,
            "multicast": ar.multicast,
            "rows": rows,
            "slowest": None,
            "soak": None,
        }
        if timed and store_group.size > 1:
            x = torch.ones(1, hidden, dtype=getattr(torch, dtypes[0]), device=device)
            report["slowest"] = _find_slowest(ar, store_group, topologies, x)
    if soak_s is not None:
        report["soak"] = run_soak(
            group,
            device,
            backend=backend,
            hidden=hidden,
            duration_s=soak_s,
            timeout_s=timeout_s,
            max_workspace_bytes=max_workspace_bytes,
        )
        report["ok"] &= not report["soak"]["wrong"]
    return report


def _check_shape(
    ar: AllReduce,
    store_group: StoreGroup,
    seed: int,
    tokens: int,
    hidden: int,
    dtype: str,
    timed: bool,
) -> dict[str, Any]:
    case = Case.random(ar.world_size, tokens, hidden, getattr(torch, dtype), ar.device, seed)
    route = ar.route(tokens, hidden, dtype)
    x = case.input_of(ar.rank)
    exact = is_exact(ar, route)
    total = ar.all_reduce(x)
    out, residual_out = ar.all_reduce_rmsnorm(x, case.weight, case.residual, EPS)
    halves = HalvesTrial(ar, -(-tokens // ar.world_size), hidden, x.dtype, seed)
    halves.run()
    ar.check()
    time_us = 0.0
    if timed:
        store_group.all_gather(None, "the timing")
        start_s = time.perf_counter()
        for _ in range(_TIMED_CALLS):
            ar.all_reduce_rmsnorm(
                x, case.weight, case.residual, EPS, out=out, residual_out=residual_out
            )
        ar.check()
        time_us = (time.perf_counter() - start_s) * 1e6 / _TIMED_CALLS
        store_group.all_gather(
            None, "the timing"
        )  # checking would take cores from ranks still timed
    wrong = case.wrong_sums(total, exact=exact) + case.wrong(out, residual_out, exact=exact)
    wrong += halves.count_wrong()
    counts, times_us = zip(*store_group.all_gather((wrong, time_us), "the check"), strict=True)
    return {
        "tokens": tokens,
        "hidden": hidden,
        "dtype": dtype,
        "route": route.kind,
        "time_us": round(max(times_us), 1) if timed else None,
        "wrong": sum(counts),
    }


def _find_slowest(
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
    for _ in range(_TIMED_CALLS):
        torch.mm(matrix, matrix)
        start = now()
        ar.all_reduce(x)
        spans.append((start, now()))
    ar.check()
    if on_gpu:
        spans[-1][1].synchronize()  # check() does not wait for the NCCL fallback
    own_us = [
        start.elapsed_time(end) * 1e3 if on_gpu else (end - start) * 1e6 for start, end in spans
    ]
    in_call_us = store_group.all_gather(statistics.median(own_us), "the timing")
    rank = in_call_us.index(least_us := min(in_call_us))
    lag_us = statistics.median(in_call_us[:rank] + in_call_us[rank + 1 :]) - least_us
    return {"rank": rank, "host": topologies[rank].host, "lag_us": round(lag_us, 1)}
