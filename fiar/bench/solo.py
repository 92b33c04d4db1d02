"""The solo method: one rank whose peers' data is already there. It leaves out the wire."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fiar.bench.baselines import flashinfer, sglang, symmetric_memory
from fiar.bench.baselines.mnnvl import FlashInferSolo
from fiar.bench.baselines.trtllm import TrtllmSolo
from fiar.bench.cases import PatternCase
from fiar.bench.harness import Candidate, Graphed, Row, Run, interleave, measure
from fiar.bench.sweep import HALVES
from fiar.bench.workspaces import FiarSolo, PatternCall, SoloWorkspaces, buffer_bytes_for
from fiar.capacity import Capacity, CudaLayout, Strategy
from fiar.capacity.units import MIB
from fiar.errors import FiarError
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import Pattern

NOT_SOLO = flashinfer.UNTIMED | dict.fromkeys(
    [symmetric_memory.NAME, "nccl", "nccl+norm"], "it needs real ranks"
)
# The workspaces of one graph stay within the L2 cache, where data from a peer would land.
_RESIDENT_BYTES = 20 * MIB
_FEWEST_CALLS, _MOST_CALLS = 6, 64
_TRIAL_REPEATS = 5

# Runs call number `index` with whatever surrounds it: (index, call, the outputs for it).
Surroundings = Callable[[int, PatternCall, list[Any]], object]


class SoloCandidate(Graphed):
    def __init__(
        self,
        spaces: SoloWorkspaces,
        case: PatternCase,
        surroundings: Surroundings | None = None,
        exact: bool = False,
    ) -> None:
        self._spaces, self._case, self._exact = spaces, case, exact
        self.strategy, self.buffers_bytes = spaces.strategy, spaces.buffers_bytes
        self._outputs = case.new_outputs()  # a baseline may put tensors of its own here
        self._own_outputs = [output for output in self._outputs if output is not None]

        def step(index: int) -> None:
            if surroundings:
                surroundings(index, spaces.launches[index], self._outputs)
            else:
                spaces.launches[index](case.pattern, self._outputs)

        super().__init__(spaces.name, len(spaces.launches), step)

    def _prepare(self) -> None:
        for output in self._own_outputs:
            output.fill_(torch.nan if output.is_floating_point() else 255)
        self._spaces.refill()

    def wrong(self) -> int:
        return self._case.wrong(self._outputs, exact=self._exact)


class Gemms:
    """A row-parallel projection that makes the call's input, and a column-parallel one after it."""

    def __init__(self, case: PatternCase) -> None:
        ranks, tokens, hidden = case.sums.inputs.shape
        shard, self._x = max(hidden // ranks, 1), case.pattern.prologue.reference()
        self._pattern = case.pattern
        self._activations = self._x[:, :shard].clone()
        self._down, self._up = (
            self._x.new_empty(shape).normal_(std=shard**-0.5)
            for shape in ((hidden, shard), (shard, hidden))
        )
        self._projected = self._x.new_empty(tokens, shard)
        case.sums.inputs[0] = torch.mm(self._activations, self._down.T, out=self._x)

    def __call__(self, index: int, call: Callable[..., object], outputs: list[Any]) -> None:
        torch.mm(self._activations, self._down.T, out=self._x)
        call(self._pattern, outputs)
        torch.mm(outputs[0], self._up.T, out=self._projected)


def run_solo(run: Run) -> list[Row]:
    run.skipped |= NOT_SOLO
    return measure(run, partial(_candidates, run))


def _candidates(run: Run, shape: Shape, seed: int, mode: str) -> list[Candidate]:
    sweep, is_half = run.sweep, run.sweep.pattern in HALVES
    make_case = PatternCase.plain if is_half else PatternCase.random
    case = make_case(sweep.pattern, run.ranks, 0, shape, run.device, seed)
    around = Gemms(case) if sweep.gemm else None
    strategy: Strategy = "oneshot" if is_half else auto_strategy(run.ranks, shape)
    count_calls = partial(_calls_per_graph, run.ranks, case.pattern)
    calls = count_calls(strategy)
    own = FiarSolo(case.sums, case.pattern, strategy, calls, sweep.pdl)
    candidates: list[Candidate] = [SoloCandidate(own, case, around, exact=True)]
    candidates += solo_baselines(run, case, strategy, count_calls, around)
    if sweep.pattern not in ("sum", "norm", *HALVES):
        norm = PatternCase.random("norm", run.ranks, 0, shape, run.device, seed)
        own = FiarSolo(norm.sums, norm.pattern, strategy, calls, sweep.pdl)
        own.name = "fiar-cuda-norm-only"
        candidates.append(SoloCandidate(own, norm, exact=True))
    if sweep.gemm:
        return candidates
    # What no kernel can beat: doing nothing, and moving the call's data once.
    source = torch.stack(
        [*case.sums.inputs] if is_half else [case.sums.inputs[0], case.sums.residual]
    )
    target = torch.empty_like(source)
    return [
        *candidates,
        Graphed("floor-empty", calls, lambda _: torch.cuda._sleep(0)),
        Graphed("floor-copy", calls, lambda _: torch.neg(source, out=target)),
    ]


def solo_baselines(
    run: Run,
    case: PatternCase,
    strategy: Strategy,
    count_calls: Callable[[Strategy], int],
    surroundings: Surroundings | None,
) -> Iterator[SoloCandidate]:
    """Each with its fastest settings. One that cannot run leaves its reason in `run.skipped`."""
    sums, pattern, calls, pdl = case.sums, case.pattern, count_calls(strategy), run.sweep.pdl
    # SGLang is last: importing it moves the cache of a FlashInfer that is imported after it.
    settings: dict[str, Callable[[], list[SoloWorkspaces]]] = {
        FlashInferSolo.name: lambda: [FlashInferSolo(sums, pattern, strategy, calls, pdl)],
        TrtllmSolo.name: lambda: [TrtllmSolo(sums, pattern, count_calls("oneshot"), pdl)],
        sglang.NAME: lambda: [
            sglang.SglangSolo(sums, pattern, strategy, calls, tuning)
            for tuning in sglang.tunings(pattern)
        ],
    }
    for name, set_up in settings.items():
        try:
            trials = [SoloCandidate(spaces, case, surroundings) for spaces in set_up()]
        except FiarError as error:
            run.skipped[name] = str(error)
        except Exception as error:  # its import, its compiler or its checks: anything
            run.skipped[name] = f"{type(error).__name__}: {error}"
        else:
            times_us = [statistics.median(times) for times in interleave(trials, _TRIAL_REPEATS)]
            yield trials[times_us.index(min(times_us))]


def _calls_per_graph(ranks: int, pattern: Pattern, strategy: Strategy) -> int:
    resident = _RESIDENT_BYTES // buffer_bytes_for(ranks, pattern, strategy)
    return max(_FEWEST_CALLS, min(_MOST_CALLS, resident))


def auto_strategy(ranks: int, shape: Shape) -> Strategy:
    """The same rule as FlashInfer's AUTO."""
    return Capacity(CudaLayout(ranks), 0).preferred(shape.tokens, shape.hidden, shape.dtype)
