"""Times a backend, or the collective, on the real group at start-up."""

import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import TypeVar

import torch

from fiar.backends.base import Backend, Site
from fiar.backends.collective import Collective
from fiar.backends.streams import capture
from fiar.calls.call import Call
from fiar.capacity import Router, element_bytes
from fiar.capacity.units import MIB
from fiar.cluster.topology import most_ranks_on_a_gpu
from fiar.epilogues.pattern import Pattern
from fiar.epilogues.plain import Input, Sum
from fiar.epilogues.rmsnorm import RmsNorm
from fiar.errors import SetupError
from fiar.selection.table import Times

_SIZES = 6
_LARGEST_BYTES = 32 * MIB  # larger calls are bound by bandwidth as this one is
_REPEATS = 5
_MOST_CALLS, _REPEAT_S = 10, 0.002  # in one repeat
# The GPU idles for about 4 ms while the host queues a repeat, so the host's time does not count.
_HEAD_START_CYCLES = 8_000_000

FAILED_CALL = "a call failed while it was timed"

Run = Callable[[], object]
Result = TypeVar("Result")


def is_meaningful(site: Site) -> bool:
    """Not where ranks take turns on a GPU or a core. All ranks call this together."""
    if most_ranks_on_a_gpu(site.places) > 1:
        return False
    affinities = site.council.gather(os.sched_getaffinity(0))
    machines = [place.machine for place in site.places]
    cores = {(m, core) for m, own in zip(machines, affinities, strict=True) for core in own}
    owners = [machine for machine, _ in cores]
    return all(owners.count(each) >= machines.count(each) for each in set(machines))


def measure(site: Site, backend: Backend | None, collective: Collective) -> Times:
    """The slowest rank's times, at the sizes that `backend` takes. None is the collective.

    What `backend` itself raises starts with FAILED_CALL. Other errors say nothing against it.
    """
    on_gpu = site.device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream(site.device)) if on_gpu else nullcontext():
        calls = dict(_calls(site, backend, collective))
        site.council.gather(None, "the timing")  # some kernels wait for their peers without limit
        rough_s = _slowest(site, [_time_s(call, call, on_gpu) for call in calls.values()])
        times_s = []
        for call, call_s in zip(calls.values(), rough_s, strict=True):
            count = max(min(int(_REPEAT_S / call_s), _MOST_CALLS), 1)
            run: Run = partial(_repeat, call, count)
            # Not the collective: an engine's own may be sound only inside the engine's captures.
            if on_gpu and backend:
                run = capture(run, torch.cuda.current_stream()).replay
            repeats_s = [_time_s(call, run, on_gpu) for _ in range(_REPEATS)]
            times_s.append(statistics.median(repeats_s) / count)
        if backend:
            _blaming(partial(backend.check, wait=True))
    return dict(zip(calls, _slowest(site, times_s), strict=True))


def _calls(
    site: Site, backend: Backend | None, collective: Collective
) -> Iterator[tuple[tuple[str, int], Run]]:
    """From one token of the largest demand to all of it, in equal ratios."""
    demand = max(site.settings.demands, key=lambda each: each.hidden * each.max_tokens)
    hidden, dtype = demand.hidden, getattr(torch, demand.dtype)
    row_bytes, cutoff_bytes = hidden * element_bytes(dtype), site.settings.cutoff_or_default_bytes
    most = min(demand.max_tokens, min(cutoff_bytes, _LARGEST_BYTES) // row_bytes)
    operands = torch.ones(4, max(most, 1), hidden, dtype=dtype, device=site.device)
    weight = operands.new_ones(hidden)
    router = Router(backend.capacity(dtype) if backend else None, cutoff_bytes)
    for tokens in sorted({round(most ** (step / (_SIZES - 1))) for step in range(_SIZES)}):
        route = router.route(tokens, hidden, dtype)
        if not most or (backend and not route.launches):
            continue
        x, residual, *outputs = operands[:, :tokens]
        for epilogue, written in (RmsNorm(weight, residual), outputs), (Sum(), outputs[:1]):
            pattern = Pattern(Input(x), epilogue)
            prepare = partial(Call, pattern, route, backend, collective, False)
            run: Run = partial(_blaming(prepare).run, pattern, written)
            if backend:
                run = partial(_blaming, run)
            elif pattern.name in site.settings.own_patterns:
                run = partial(
                    _as_an_engine, collective, x, residual if pattern.name == "norm" else None
                )
            yield (pattern.name, tokens * row_bytes), run


def _blaming(action: Callable[[], Result]) -> Result:
    try:
        return action()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SetupError(f"{FAILED_CALL}: {error}") from error


def _as_an_engine(collective: Collective, x: torch.Tensor, residual: torch.Tensor | None) -> None:
    """The copy that the collective makes of `x` stands for the pass of the engine's norm kernel."""
    total = collective.sum(x)
    if residual is not None:
        torch.add(total, residual)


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
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _slowest(site: Site, times_s: list[float]) -> list[float]:
    return [max(each) for each in zip(*site.council.gather(times_s, "the timing"), strict=True)]
