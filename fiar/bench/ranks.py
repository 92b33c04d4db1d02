"""The ranks method: real processes over whatever joins them. A time is that of the slowest rank."""

import statistics
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from fiar.backends.streams import capture
from fiar.bench.bound import Bound, bare
from fiar.bench.cases import Case
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.peers import Lineup
from fiar.bench.results import OnProgress, Row, Sweep, interleave, make_row, spread
from fiar.distributed.store import StoreGroup

_BATCH_S = 0.01  # of calls, timed as one
_MOST_CALLS = 200
_WARM_UP_CALLS = 2  # they also bring the ranks into step


class TimedOnRanks:
    def __init__(self, bound: Bound, mode: str, store_group: StoreGroup) -> None:
        self.name, self.strategy = bound.name, bound.strategy
        self._bound, self._rank = bound, store_group.rank
        self._outputs = bound.call()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 1
        slowest_us = max(store_group.all_gather(self.time_us(), "the benchmark"))
        self._calls = max(min(int(_BATCH_S * 1e6 / slowest_us), _MOST_CALLS), 1)
        if mode == "graph":
            self._graph = capture(self._run)
        self._spoil_outputs()

    def _spoil_outputs(self) -> None:
        for each in self._outputs:
            each.fill_(torch.nan)

    def _run(self) -> None:
        call = self._bound.call
        for _ in range(self._calls):
            self._outputs = call()

    def time_us(self) -> float:
        for _ in range(_WARM_UP_CALLS):
            self._bound.call()
        if not self._outputs[0].is_cuda:
            start_s = time.perf_counter()
            self._run()
            return (time.perf_counter() - start_s) * 1e6 / self._calls
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if self._graph:
            self._spoil_outputs()  # what is checked must come from the replay
        start.record()
        self._graph.replay() if self._graph else self._run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self._calls

    def wrong(self) -> int:
        """Every rank must ask."""
        bound, case, outputs = self._bound, self._bound.case, self._outputs
        if bound.overwrites_input:  # the timed calls summed each other's sums
            case.pattern.prologue.reference().copy_(case.sums.inputs[self._rank])
            outputs = bound.call()
        return case.wrong(outputs, exact=bound.exact)


def run_ranks(
    group: dist.ProcessGroup,
    device: torch.device,
    sweep: Sweep,
    progress: OnProgress,
    each_strategy: bool = False,
) -> dict[str, Any]:
    store_group = StoreGroup.of(group, sweep.timeout_s)
    modes = [mode for mode in sweep.modes if mode == "eager" or device.type == "cuda"]
    rows = []
    with ExitStack() as stack:
        lineup = Lineup(stack, group, device, sweep, each_strategy)
        for seed, shape in enumerate(sweep.shapes):
            case = Case.random(store_group.size, *shape, getattr(torch, sweep.dtype), device, seed)
            for mode in modes:
                rows += _measure(lineup, case, mode, sweep, store_group)
            progress(seed + 1, len(sweep.shapes))
    return {"rows": rows, "skipped": lineup.skipped}


def _measure(
    lineup: Lineup, sums: Case, mode: str, sweep: Sweep, store_group: StoreGroup
) -> list[Row]:
    def own_case() -> PatternCase:
        case = PatternCase(sums.norm_pattern(sums.input_of(store_group.rank)), sums)
        return bare(case) if sweep.pattern == "sum" else case

    timed = [TimedOnRanks(bound, mode, store_group) for bound in lineup.bind(own_case, mode)]
    rows = []
    for candidate, times in zip(timed, interleave(timed, sweep.repeats), strict=True):
        ballot = (statistics.median(times), candidate.wrong())
        times_us, counts = zip(*store_group.all_gather(ballot, "the benchmark"), strict=True)
        shape, slowest_us = (sums.inputs.shape[1], sums.inputs.shape[2]), max(times_us)
        row = make_row(candidate, mode, shape, sweep, store_group.size, slowest_us, sum(counts))
        rows.append(row | {"slowest_rank": times_us.index(slowest_us), "spread_us": spread(times)})
    return rows
