"""The layer method: times a sublayer, which is a GEMM, the call, a GEMM and a small kernel."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.bench.baselines import gemms
from fiar.bench.cases import EPS
from fiar.bench.harness import Bound, Candidate, Graphed, Row, Run, interleave, spread
from fiar.bench.layers import Layers
from fiar.bench.ranks import Implementations, TimedOnRanks
from fiar.bench.solo import NOT_SOLO, SoloCandidate, Surroundings, auto_strategy, solo_baselines
from fiar.bench.sweep import layer_shapes
from fiar.bench.workspaces import FiarSolo
from fiar.gemm import kernel, tuning
from fiar.gemm.linear import Gemm, multiply
from fiar.gemm.operands import Operands
from fiar.gemm.tuning import Chain
from fiar.patterns.plain import Input, Product

_NOT_ON_ONE_GPU = NOT_SOLO | {
    "the baselines with a wire": "the simulated wire is a pause inside fiar's own kernel"
}


class Entry(NamedTuple):
    candidate: Candidate
    wire_us: float = 0
    result: Tensor | None = None  # the last product, where there is a call to make it right


def run_layer(run: Run) -> list[Row]:
    """One process stands for all ranks. More are real ranks."""
    sweep, rank = run.sweep, run.store_group.rank
    like = torch.empty(0, dtype=getattr(torch, sweep.dtype), device=run.device)
    cells, rows = list(itertools.product(sweep.models, sweep.tokens)), []
    real = Implementations(run) if run.store_group.size > 1 else None
    run.skipped |= ({} if real else _NOT_ON_ONE_GPU) | gemms.UNTIMED
    for done, (model, tokens) in enumerate(cells, 1):
        shapes = layer_shapes(model, run.ranks)
        layers = Layers(shapes, sweep.weights, tokens, rank, run.ranks, like, run.skipped)
        entries = _on_ranks(run, layers, real) if real else _alone(run, layers)
        cell = {"model": model, "tokens": tokens, "hidden": shapes.hidden}
        cell |= {"dtype": sweep.dtype, "weights": sweep.weights, "vendors": layers.vendor_names}
        rows += [cell | row for row in _measure(run, list(entries), layers)]
        run.progress(done, len(cells))
    return rows


def _alone(run: Run, layers: Layers) -> Iterator[Entry]:
    """The vendors' GEMMs with no call are first."""
    case, calls, sweep = layers.case, layers.calls, run.sweep
    strategy = auto_strategy(len(case.sums.inputs), case.pattern.shape)
    outputs = _settled_outputs(layers)
    yield Entry(Graphed("vendor-gemms", calls, partial(layers.around, call=lambda _: outputs)))
    yield Entry(Graphed("fiar-gemms", calls, partial(_own_gemms_alone, layers, outputs)))
    forms = {
        "fiar-cuda": partial(_between_vendors, layers, False),
        "fiar-cuda+prefetch": partial(_between_vendors, layers, True),
        "fiar-cuda+linear": partial(_hidden, layers, False),
        "fiar-cuda+gemm+linear": partial(_hidden, layers, True),
    }
    for wire_us, (name, form) in itertools.product(
        dict.fromkeys([0, sweep.wire_us]), forms.items()
    ):
        wire_ns = round(wire_us * 1000)
        own = FiarSolo(case.sums, case.pattern, strategy, calls, sweep.pdl, True, wire_ns)
        own.name = name
        yield Entry(SoloCandidate(own, case, form), wire_us, layers.result)
    around: Surroundings = partial(_between_vendors, layers, False)
    for baseline in solo_baselines(run, case, strategy, lambda _: calls, around):
        yield Entry(baseline)


def _between_vendors(
    layers: Layers, prefetches: bool, index: int, call: Callable[..., object], outputs: list[Any]
) -> None:
    def on(x: Tensor) -> list[Any]:
        prefetch = [layers.after_operands(index, outputs).weight] if prefetches else []
        call(layers.case.pattern._replace(prologue=Input(x)), outputs, *prefetch)
        return outputs

    layers.around(index, on)


def _hidden(
    layers: Layers, sends: bool, index: int, call: Callable[..., object], outputs: list[Any]
) -> None:
    """As `all_reduce_rmsnorm_linear` chooses, on a tensor or with `sends` on a Gemm."""
    before, _, (first, second) = layers.sublayers[index]
    after, chain = layers.after_operands(index, outputs), Chain(True, True, second)
    if sends and (tiling := tuning.choose(before, Chain(True, False, first, True))):
        like = layers.case.pattern.prologue.reference()
        prologue: Input = Product(like, kernel.sender(before, tiling, True))
    else:
        prologue = Input(first(before))
    is_own = tuning.choose(after, chain) is not None
    pattern = layers.case.pattern._replace(prologue=prologue, feeds_gemm=is_own)
    call(pattern, outputs, None if is_own else after.weight)
    layers.end_sublayer(multiply(after, chain))


def _own_gemms_alone(layers: Layers, outputs: list[Any], index: int) -> None:
    """Whether or not they are the faster."""

    def own(operands: Operands, chain: Chain) -> Tensor:
        if not (timing := tuning.measure(operands, chain)):
            return chain.vendor(operands)
        return kernel.product(operands, timing.tiling, loads_early=True)

    before, _, (first, second) = layers.sublayers[index]
    own(before, Chain(True, False, first, True))
    layers.end_sublayer(own(layers.after_operands(index, outputs), Chain(True, True, second)))


def _settled_outputs(layers: Layers) -> list[Any]:
    """Those of the call, for GEMMs that are timed without it."""
    _, norm, quantiser, *_ = layers.case.pattern
    results = [*norm.reference(layers.case.sums.total(), False)]
    results += quantiser.reference(results[0]) if quantiser else ()
    outputs = zip(layers.case.new_outputs(), results, strict=True)
    return [output if output is None else output.copy_(result) for output, result in outputs]


def _on_ranks(run: Run, layers: Layers, real: Implementations) -> Iterator[Entry]:
    """A baseline is bound to one input, which the GEMM before it writes."""
    case, outputs = layers.case, _settled_outputs(layers)
    x, sums = case.pattern.prologue.reference(), case.sums

    def between(call: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        for index, (before, _, (_, second)) in enumerate(layers.sublayers):
            torch.mm(before.x, before.weight.T, out=x)
            outputs = call()
            layers.end_sublayer(second(layers.after_operands(index, outputs)))
        return outputs

    def hidden(ar: AllReduce) -> Sequence[Tensor]:
        for before, after, _ in layers.sublayers:
            gemm = Gemm(before.x, before.weight, constant=True)
            y, added = ar.all_reduce_rmsnorm_linear(gemm, sums.weight, after, sums.residual, EPS)
            layers.end_sublayer(y)
        return [added]

    bounds = [Bound("vendor-gemms", case, lambda: outputs), *real.bind(lambda: case, "graph")]
    for bound in bounds:
        whole = bound._replace(call=partial(between, bound.call), exact=False)
        yield Entry(TimedOnRanks(run, whole, "graph"))
    if ar := real.own.get("fiar-cuda"):
        with_residual = replace(sums, inputs=torch.cat([sums.inputs, sums.residual[None]]))
        added = replace(case, sums=with_residual).without_epilogue()
        bound = Bound("fiar-cuda+gemm+linear", added, partial(hidden, ar))
        yield Entry(TimedOnRanks(run, bound, "graph"), 0, layers.result)


def _measure(run: Run, entries: list[Entry], layers: Layers) -> Iterator[Row]:
    """Each time is set against the vendors' GEMMs alone in the same round, on the slowest rank."""
    own_times = interleave([entry.candidate for entry in entries], run.sweep.repeats)
    all_times = torch.tensor(run.gather(own_times)).amax(0)
    all_times /= layers.calls if run.store_group.size > 1 else 1
    gpu = torch.cuda.get_device_properties(layers.result.device)
    bytes_per_us = gpu.memory_clock_rate * gpu.memory_bus_width / 4e3  # kHz, bits, double rate
    for (candidate, wire_us, result), times in zip(entries, all_times, strict=True):
        added, time_us = (times - all_times[0]).tolist(), statistics.median(times.tolist())
        wrong = 0 if candidate is entries[0].candidate else candidate.wrong()
        wrong += 0 if result is None else layers.wrong(result)
        yield {
            "implementation": candidate.name,
            "strategy": candidate.strategy,
            "wire_us": wire_us,
            "time_us": round(time_us, 3),
            "gemms_us": round(statistics.median(all_times[0].tolist()), 3),
            "added_us": round(statistics.median(added), 3),
            "spread_us": spread(added),
            "hbm_share": round(layers.weight_bytes / time_us / bytes_per_us, 3),
            "wrong": sum(run.gather(wrong)),
        }
