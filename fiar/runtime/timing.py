"""Times a backend, or the fallback, on the real group at start-up, as each would serve."""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from time import perf_counter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fiar.backends.base import Backend, BackendContext
from fiar.backends.collective import Collective, Fallback
from fiar.backends.streams import capture
from fiar.capacity import Demand, Router
from fiar.capacity.backend_order import LARGEST_TIMED_BYTES
from fiar.distributed.deadline import TRIAL_TIMEOUT_S, poll
from fiar.distributed.topology import most_ranks_on_a_gpu
from fiar.errors import SetupError
from fiar.patterns.halves import Joined, Shard, Shares
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input, Sum
from fiar.patterns.rmsnorm import RmsNorm
from fiar.runtime.call import PreparedCall
from fiar.runtime.halves import route_half
from fiar.runtime.routing_table import Times

_SIZES = 6
_REPEATS = 5
_MOST_CALLS, _REPEAT_S = 10, 0.002  # in one repeat
# The GPU idles for about 4 ms while the host queues a repeat, so the host's time does not count.
_HEAD_START_CYCLES = 8_000_000
_WAIT_S = TRIAL_TIMEOUT_S + 5  # a kernel with a deadline of its own ends first, and names the rank

FAILED_CALL = "a call failed while it was timed"

Run = Callable[[], object]
Result = TypeVar("Result")
AddRmsNorm = Callable[[Tensor, Tensor, Tensor, float], object]


class EngineHalves(NamedTuple):
    """An engine's own gather and reduce-scatter. Both take (x, dim)."""

    all_gather: Callable[[Tensor, int], object]
    reduce_scatter: Callable[[Tensor, int], object]


@dataclass(frozen=True)
class EngineFallback:
    """A `fallback` that also says what its caller runs without fiar."""

    all_reduce: Fallback
    add_rms_norm: AddRmsNorm | None = None  # (x, residual, weight, eps), in place
    # The context in which its calls may be captured, given the input if that is an all-reduce's.
    graph_capture: Callable[[Tensor | None], AbstractContextManager[object]] | None = None
    halves: EngineHalves | None = None  # if it would hand those to fiar

    def __call__(self, x: Tensor) -> Tensor | None:
        return self.all_reduce(x)

    def run(self, x: Tensor, norm: RmsNorm | None) -> None:
        total = self.all_reduce(x)
        if norm is not None and norm.residual is not None:
            add_rms_norm = self.add_rms_norm or _add_only
            add_rms_norm(x if total is None else total, norm.residual, norm.weight, norm.eps)


def halves_of(collective: Collective) -> EngineHalves | None:
    return getattr(collective.given_fallback, "halves", None)


def _add_only(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """Stands for a norm kernel that is not known: one launch, and one pass over the rows."""
    residual.add_(x)


class _Candidate(NamedTuple):
    call: Run
    graph_capture: Callable[[], AbstractContextManager[object]] | None  # None: not capturable


def is_meaningful(context: BackendContext) -> bool:
    """Not where ranks take turns on a GPU or a core. All ranks call this together."""
    if most_ranks_on_a_gpu(context.topologies) > 1:
        return False
    affinities = context.store_group.all_gather(os.sched_getaffinity(0))
    machines = [place.machine for place in context.topologies]
    cores = {(m, core) for m, own in zip(machines, affinities, strict=True) for core in own}
    owners = [machine for machine, _ in cores]
    return all(owners.count(machine) >= machines.count(machine) for machine in set(machines))


def measure(
    context: BackendContext,
    backend: Backend | None,
    collective: Collective,
    halves: Sequence[str] = (),
) -> Times:
    """The slowest rank's times, at the sizes that `backend` takes. None is the fallback.

    They are those of the sum and the norm, unless `halves` names others.
    What `backend` itself raises starts with FAILED_CALL. Other errors say nothing against it.
    """
    on_gpu = context.device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream(context.device)) if on_gpu else nullcontext():
        calls = partial(_half_calls, halves) if halves else _calls
        candidates = dict(calls(context, backend, collective))
        if backend is None and on_gpu:
            # Its first calls may compile or connect, for longer than a timed one may wait.
            for call, _ in candidates.values():
                call()
            torch.cuda.synchronize(context.device)
        # Some kernels wait for their peers without limit, so the ranks enter them together.
        context.store_group.all_gather(None, "the timing")
        rough_s = _slowest(
            context, [_time_s(call, call, on_gpu) for call, _ in candidates.values()]
        )
        times_s = []
        for (call, graph_capture), call_s in zip(candidates.values(), rough_s, strict=True):
            count = max(min(int(_REPEAT_S / call_s), _MOST_CALLS), 1)
            run: Run = partial(_repeat, call, count)
            if on_gpu and graph_capture:
                with graph_capture():
                    run = capture(run, torch.cuda.current_stream()).replay
            repeats_s = [_time_s(call, run, on_gpu) for _ in range(_REPEATS)]
            times_s.append(statistics.median(repeats_s) / count)
        if backend:
            _blaming(partial(backend.check, wait=True))
    return dict(zip(candidates, _slowest(context, times_s), strict=True))


def _calls(
    context: BackendContext, backend: Backend | None, collective: Collective
) -> Iterator[tuple[tuple[str, int], _Candidate]]:
    """From one token of the largest demand to all of it, in equal ratios."""
    demand = _largest_demand(context)
    hidden, dtype = demand.hidden, getattr(torch, demand.dtype)
    row_bytes = hidden * dtype.itemsize
    most = min(demand.max_tokens, largest_timed_bytes(context) // row_bytes)
    # Zeros stay finite, however often they are summed in place.
    operands = torch.zeros(3, max(most, 1), hidden, dtype=dtype, device=context.device)
    weight = operands.new_ones(hidden)
    router = Router(
        backend.capacity(dtype) if backend else None, context.settings.cutoff_or_default_bytes
    )
    for tokens in _token_counts(most):
        route = router.route(tokens, hidden, dtype)
        if backend and not route.launches:
            continue
        residual, *outputs = operands[:, :tokens]
        x = torch.zeros_like(residual)  # apart, since an engine may register it with its peers
        for norm, written in (RmsNorm(weight, residual), outputs), (None, outputs[:1]):
            pattern = Pattern(Input(x), norm or Sum())
            call = _blaming(partial(PreparedCall, pattern, route, backend, collective, False))
            run = partial(call.run, pattern, written)
            if backend:
                candidate = _Candidate(partial(_blaming, run), nullcontext)
            elif collective.fallback and pattern.name in context.settings.own_patterns:
                candidate = _without_fiar(collective.fallback, x, norm)
            else:
                candidate = _Candidate(run, nullcontext if collective.is_nccl else None)
            yield (pattern.name, tokens * row_bytes), candidate


def _half_calls(
    names: Sequence[str], context: BackendContext, backend: Backend | None, collective: Collective
) -> Iterator[tuple[tuple[str, int], _Candidate]]:
    """From two rows per rank, since one is never strided. No demand bounds the logits' size."""
    demand, ranks = _largest_demand(context), context.store_group.size
    engine = collective.given_fallback
    assert isinstance(engine, EngineFallback) and engine.halves
    hidden, dtype = demand.hidden, getattr(torch, demand.dtype)
    most = largest_timed_bytes(context) // (ranks * hidden * dtype.itemsize)
    inputs, output = torch.zeros(2, ranks * most, hidden, dtype=dtype, device=context.device)
    graph_capture = partial(engine.graph_capture, None) if engine.graph_capture else None
    for tokens, name in product([2 * pairs for pairs in _token_counts(most // 2)], names):
        whole, x = inputs[: ranks * tokens], inputs[:tokens]
        if name == "reduce_scatter":
            own = partial(engine.halves.reduce_scatter, whole, 0)
            pattern, written = Pattern(Shares(whole, ranks), Sum()), output[:tokens]
        else:
            dim = int(name == "all_gather_strided")
            own, rows = partial(engine.halves.all_gather, x, dim), tokens if dim else 1
            pattern = Pattern(Shard(x.view(rows, -1)), Joined(ranks))
            written = output[: ranks * tokens].view(rows, -1)
        if backend is None:
            yield (name, whole.nbytes), _Candidate(own, graph_capture)
        elif (route := route_half(pattern, [backend], context.settings)).launches:
            call = _blaming(partial(PreparedCall, pattern, route, backend, collective, False))
            run = partial(_blaming, partial(call.run, pattern, [written]))
            yield (name, whole.nbytes), _Candidate(run, nullcontext)


def largest_timed_bytes(context: BackendContext) -> int:
    return min(context.settings.cutoff_or_default_bytes, LARGEST_TIMED_BYTES)


def _largest_demand(context: BackendContext) -> Demand:
    return max(context.settings.demands, key=lambda demand: demand.hidden * demand.max_tokens)


def _token_counts(most: int) -> list[int]:
    return sorted({round(most ** (step / (_SIZES - 1))) for step in range(_SIZES)}) if most else []


def _without_fiar(fallback: Fallback, x: Tensor, norm: RmsNorm | None) -> _Candidate:
    engine = fallback if isinstance(fallback, EngineFallback) else EngineFallback(fallback)
    graph_capture = partial(engine.graph_capture, x) if engine.graph_capture else None
    return _Candidate(partial(engine.run, x, norm), graph_capture)


def _blaming(action: Callable[[], Result]) -> Result:
    try:
        return action()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SetupError(f"{FAILED_CALL}: {error}") from error


def _repeat(call: Run, count: int) -> None:
    for _ in range(count):
        call()


def _time_s(align: Run, run: Run, on_gpu: bool) -> float:
    """Of `run`, after a call that brings the ranks into step."""
    if not on_gpu:
        align()
        start_s = perf_counter()
        run()
        return perf_counter() - start_s
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    align()
    start.record()
    run()
    end.record()
    if not any(end.query() for _ in poll(_WAIT_S, longest_pause_s=0.001)):
        raise SetupError(f"{FAILED_CALL}: it is still running after {_WAIT_S:g} s")
    return start.elapsed_time(end) / 1e3


def _slowest(context: BackendContext, times_s: list[float]) -> list[float]:
    return [
        max(ranks)
        for ranks in zip(*context.store_group.all_gather(times_s, "the timing"), strict=True)
    ]
