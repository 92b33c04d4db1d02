"""The solo method: one rank whose peers' data is already there. It leaves out the wire."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fiar.bench.baselines.solo import NOT_SOLO, solo_baselines
from fiar.bench.cases import Case
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.results import Candidate, OnProgress, Sweep, interleave, make_row, spread
from fiar.bench.solo_candidates import Graphed, SoloCandidate, auto_strategy, calls_per_graph
from fiar.bench.solo_workspaces import FiarSolo
from fiar.patterns.operand import Shape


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


def run_solo(
    sweep: Sweep, ranks: int, device: torch.device, progress: OnProgress
) -> dict[str, Any]:
    rows, skipped = [], dict(NOT_SOLO)
    for seed, size in enumerate(sweep.shapes):
        shape = Shape(size, getattr(torch, sweep.dtype))
        case = PatternCase.random(sweep.pattern, ranks, 0, shape, device, seed)
        around = Gemms(case) if sweep.gemm else None
        strategy = auto_strategy(ranks, shape)
        count_calls = partial(calls_per_graph, ranks, shape)
        calls = count_calls(strategy)
        own = FiarSolo(case.sums, case.pattern, strategy, calls, sweep.pdl)
        fused = [SoloCandidate(own, case, around)]
        fused += solo_baselines(case, strategy, count_calls, sweep.pdl, around, skipped)
        footprints = {each.name: each.spaces.buffers_bytes for each in fused}
        candidates: list[Candidate] = [*fused]
        if sweep.pattern not in ("sum", "norm"):
            plain = PatternCase.random("norm", ranks, 0, shape, device, seed)
            spaces = FiarSolo(plain.sums, plain.pattern, strategy, calls, sweep.pdl)
            spaces.name = "fiar-cuda-norm-only"
            candidates.append(SoloCandidate(spaces, plain))
        candidates += [] if sweep.gemm else _floors(case.sums, calls)
        for candidate, times in zip(candidates, interleave(candidates, sweep.repeats), strict=True):
            time_us, wrong = statistics.median(times), candidate.wrong()
            row = make_row(candidate, "graph", size, sweep, ranks, time_us, wrong)
            extras = {"spread_us": spread(times), "buffers_bytes": footprints.get(candidate.name)}
            rows.append(row | extras)
        progress(seed + 1, len(sweep.shapes))
    return {"rows": rows, "skipped": skipped}


def _floors(case: Case, calls: int) -> list[Candidate]:
    """What no kernel can beat: doing nothing, and moving the input and the residual once."""
    source = torch.stack([case.inputs[0], case.residual])
    target = torch.empty_like(source)
    return [
        Graphed("floor-empty", calls, lambda _: torch.cuda._sleep(0)),
        Graphed("floor-copy", calls, lambda _: torch.neg(source, out=target)),
    ]
