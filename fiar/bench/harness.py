"""What all methods share: candidates take turns to be timed, and each is then checked."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fiar.backends.streams import capture
from fiar.bench.cases import PatternCase
from fiar.bench.sweep import HALVES, Sweep
from fiar.distributed.store import StoreGroup
from fiar.patterns.operand import Shape

Row = dict[str, Any]
# The GPU idles for this long before a timed replay, so that the host's launches are not timed.
_HEAD_START_CYCLES = 400_000


@dataclass
class Run:
    """One benchmark, as one process sees it."""

    method: str
    sweep: Sweep
    ranks: int  # the group's, or those that one GPU stands for
    group: dist.ProcessGroup
    store_group: StoreGroup
    device: torch.device
    progress: Callable[[int, int], None]  # (sizes done, sizes in all)
    stack: ExitStack  # closes after the last row
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by implementation

    def gather(self, value: Any) -> list[Any]:
        return self.store_group.all_gather(value, "the benchmark")


class Bound(NamedTuple):
    """An implementation at one size, on real ranks."""

    name: str
    case: PatternCase  # what `call` computes
    call: Callable[[], Sequence[Tensor]]  # returns the pattern's outputs
    strategy: str | None = None
    exact: bool = False
    capturable: bool = True
    overwrites_input: bool = False


# Raises where it cannot take the case. It makes no call.
Implementation = Callable[[PatternCase], Bound]


class Candidate:
    """One implementation, ready to be timed at one size."""

    name: str
    strategy: str | None = None
    buffers_bytes: int | None = None

    def time_us(self) -> float:
        """The time of one call, averaged over a batch of them."""
        raise NotImplementedError

    def wrong(self) -> int:
        """The wrong elements in what the last timed call wrote. Every rank must ask."""
        return 0


class Graphed(Candidate):
    """`calls` runs of `step` in one graph."""

    def __init__(self, name: str, calls: int, step: Callable[[int], object]) -> None:
        self.name, self._calls = name, calls
        self._prepare()
        for index in range(min(calls, 2)):
            step(index)  # compiles and loads what a capture cannot
        self._graph = capture(lambda: [step(index) for index in range(calls)])

    def _prepare(self) -> None:
        pass

    def time_us(self) -> float:
        self._prepare()
        return replay_us([self._graph], [torch.cuda.current_stream()]) / self._calls


def measure(
    run: Run,
    candidates_at: Callable[[Shape, int, str], Sequence[Candidate]],
    modes: Sequence[str] = ("graph",),
) -> list[Row]:
    """A row for each size, mode and candidate. `candidates_at` takes (shape, seed, mode)."""
    sweep, rows = run.sweep, list[Row]()
    for seed, size in enumerate(sweep.shapes):
        shape = Shape(size, getattr(torch, sweep.dtype))
        for mode in modes:
            rows += _rows(run, candidates_at(shape, seed, mode), shape, mode)
        run.progress(seed + 1, len(sweep.shapes))
    return rows


def _rows(run: Run, candidates: Sequence[Candidate], shape: Shape, mode: str) -> Iterator[Row]:
    """A time is the slowest rank's. Sizes and bandwidths are defined as in nccl-tests."""
    shares, hops = (run.ranks, 1) if run.sweep.pattern in HALVES else (1, 2)
    size_bytes = shares * shape.tokens * shape.hidden * shape.dtype.itemsize
    for candidate, times in zip(candidates, interleave(candidates, run.sweep.repeats), strict=True):
        own = statistics.median(times), candidate.wrong()
        times_us, wrong_counts = zip(*run.gather(own), strict=True)
        algbw_gb_s = size_bytes / max(times_us) / 1e3
        row = {
            "tokens": shape.tokens,
            "hidden": shape.hidden,
            "dtype": run.sweep.dtype,
            "size_bytes": size_bytes,
            "mode": mode,
            "implementation": candidate.name,
            "strategy": candidate.strategy,
            "time_us": round(max(times_us), 3),
            "algbw_gb_s": round(algbw_gb_s, 3),
            "busbw_gb_s": round(algbw_gb_s * hops * (run.ranks - 1) / run.ranks, 3),
            "wrong": sum(wrong_counts),
            "spread_us": spread(times),
        }
        if run.method == "ranks":
            row["slowest_rank"] = times_us.index(max(times_us))
        if run.method == "solo":
            row["buffers_bytes"] = candidate.buffers_bytes
        yield row


def interleave(candidates: Sequence[Candidate], repeats: int) -> list[list[float]]:
    """Each candidate's times. They take turns, so that drift in the machine hits all alike."""
    for candidate in candidates:
        candidate.time_us()
    rounds = [[candidate.time_us() for candidate in candidates] for _ in range(repeats)]
    return [list(times) for times in zip(*rounds, strict=True)]


def spread(times_us: Sequence[float]) -> float:
    """The range of the middle half."""
    low, _, high = statistics.quantiles(times_us) if len(times_us) > 1 else (0, 0, 0)
    return round(high - low, 3)


def replay_us(
    graphs: Sequence[torch.cuda.CUDAGraph], streams: Sequence[torch.cuda.Stream]
) -> float:
    """From a common start until the last of the graphs ends, each on its stream."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES * len(graphs))
    start.record()
    for graph, stream in zip(graphs, streams, strict=True):
        stream.wait_event(start)
        with torch.cuda.stream(stream):
            graph.replay()
    for stream in streams:
        torch.cuda.current_stream().wait_stream(stream)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
