"""Calls on prepared workspaces, timed in a graph: what the solo and layer methods share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fiar.backends.streams import capture
from fiar.bench.graphs import replay_us
from fiar.bench.launches import PatternCall
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.sequence import run_in_sequence
from fiar.bench.solo_workspaces import FiarSolo, SoloWorkspaces
from fiar.capacity import Capacity, CudaLayout, Strategy
from fiar.capacity.units import MIB
from fiar.patterns.operand import Shape
from fiar.runtime.signature import Signature

# The workspaces of one graph stay within the L2 cache, where data from a peer would land.
_RESIDENT_BYTES = 20 * MIB
_FEWEST_CALLS, _MOST_CALLS = 6, 64

# Runs call number `index` with whatever surrounds it: (index, call, the outputs for it).
Surroundings = Callable[[int, PatternCall, list[Any]], object]


class Graphed:
    """`calls` runs of `step` in one graph."""

    strategy: str | None = None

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

    def wrong(self) -> int:
        return 0


class SoloCandidate(Graphed):
    def __init__(
        self,
        spaces: SoloWorkspaces,
        case: PatternCase,
        surroundings: Surroundings | None = None,
        exact: bool = True,
    ) -> None:
        self.spaces, self._case, self.strategy = spaces, case, spaces.strategy
        self._exact, pattern = exact and isinstance(spaces, FiarSolo), case.pattern
        self._outputs = Signature(pattern, case.sums.inputs.device).complete()
        self._own_outputs = [each for each in self._outputs if each is not None]
        is_fused = spaces.fuses(pattern)

        def step(index: int) -> None:
            launch = spaces.launches[index]
            call = launch if is_fused else partial(run_in_sequence, launch)
            if surroundings:
                surroundings(index, call, self._outputs)
            else:
                call(pattern, self._outputs)

        super().__init__(spaces.name + "+torch" * (not is_fused), len(spaces.launches), step)

    def _prepare(self) -> None:
        for each in self._own_outputs:
            each.fill_(torch.nan if each.is_floating_point() else 255)
        self.spaces.refill()

    def wrong(self) -> int:
        return self._case.wrong(self._outputs, exact=self._exact)


def calls_per_graph(ranks: int, shape: Shape, strategy: Strategy) -> int:
    row_bytes = shape.hidden * shape.dtype.itemsize
    buffer_bytes = CudaLayout(ranks).required_bytes(strategy, shape.tokens, row_bytes)
    return max(_FEWEST_CALLS, min(_MOST_CALLS, _RESIDENT_BYTES // buffer_bytes))


def auto_strategy(ranks: int, shape: Shape) -> Strategy:
    """The same rule as FlashInfer's AUTO."""
    return Capacity(CudaLayout(ranks), 0).preferred(shape.tokens, shape.hidden, shape.dtype)
