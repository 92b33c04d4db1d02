"""The ranks method: real processes, over whatever joins them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.backends.base import BackendContext
from fiar.backends.streams import capture
from fiar.bench.baselines import collective, flashinfer, sglang, symmetric_memory
from fiar.bench.cases import EPS, PatternCase, is_exact
from fiar.bench.harness import Bound, Candidate, Row, Run, measure
from fiar.bench.sweep import HALVES
from fiar.capacity import Demand, auto_order
from fiar.capacity.units import MAX_BYTES
from fiar.distributed.store import StepFailed
from fiar.distributed.topology import read_topology
from fiar.errors import SetupError
from fiar.patterns.operand import Shape
from fiar.runtime.selector import why_not_after
from fiar.runtime.startup import SELF_TEST

_BATCH_S = 0.01  # of calls, timed as one
_MOST_CALLS = 200
_WARM_UP_CALLS = 2  # they also bring the ranks into step
_FLASHINFER_BACKENDS = ("mnnvl", "trtllm")
_KERNELS = ("flashinfer-mnnvl", "flashinfer-trtllm", symmetric_memory.NAME, sglang.NAME)


def run_ranks(run: Run, each_strategy: bool = False) -> list[Row]:
    implementations = Implementations(run, each_strategy)

    def candidates_at(shape: Shape, seed: int, mode: str) -> list[Candidate]:
        ranks, rank = run.ranks, run.store_group.rank
        case = PatternCase.plain(run.sweep.pattern, ranks, rank, shape, run.device, seed)

        def copy() -> PatternCase:
            return replace(case, pattern=case.pattern.map_tensors(torch.clone))

        return [TimedOnRanks(run, bound, mode) for bound in implementations.bind(copy, mode)]

    modes = [mode for mode in run.sweep.modes if mode == "eager" or run.device.type == "cuda"]
    return measure(run, candidates_at, modes)


class TimedOnRanks(Candidate):
    def __init__(self, run: Run, bound: Bound, mode: str) -> None:
        self.name, self.strategy = bound.name, bound.strategy
        self._bound, self._rank = bound, run.store_group.rank
        self._outputs = bound.call()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 1
        slowest_us = max(run.gather(self.time_us()))
        self._calls = max(min(int(_BATCH_S * 1e6 / slowest_us), _MOST_CALLS), 1)
        if mode == "graph":
            self._graph = capture(self._run)
        self._spoil_outputs()

    def _spoil_outputs(self) -> None:
        for output in self._outputs:
            output.fill_(torch.nan)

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
        bound, case, outputs = self._bound, self._bound.case, self._outputs
        if bound.overwrites_input:  # the timed calls summed each other's sums
            case.pattern.prologue.reference().copy_(case.sums.inputs[self._rank])
            outputs = bound.call()
        return case.wrong(outputs, exact=bound.exact)


class Implementations:
    """Sets up all that can run on the ranks, and leaves in `run.skipped` why the others cannot.

    With `each_strategy`, fiar's backends run once with each strategy forced, for a profile, and
    the only baselines are NCCL, gloo and MPI.
    """

    def __init__(self, run: Run, each_strategy: bool = False) -> None:
        self._run, self._sweep, self._is_half = run, run.sweep, run.sweep.pattern in HALVES
        self.own: dict[str, AllReduce] = {}
        self._failed: str | None = None  # the first backend whose calls went wrong
        wanted = run.sweep.backend
        for name in auto_order(run.device.type == "cuda") if wanted == "auto" else (wanted,):
            if self._is_half and name in _FLASHINFER_BACKENDS:
                run.skipped[f"fiar-{name}"] = "it has the all-reduce only"
                continue
            limits_bytes: dict[str, int | None] = {f"fiar-{name}": None}
            if each_strategy and name != "collective":
                limits_bytes = {f"fiar-{name}-oneshot": MAX_BYTES, f"fiar-{name}-twoshot": 0}
            with self._or_skipped(f"fiar-{name}"):
                self.own |= {key: self._open(name, limit) for key, limit in limits_bytes.items()}
        if "fiar-collective" not in self.own and (each_strategy or not self.own):
            self.own["fiar-collective"] = self._open("collective")
        self._baselines = collective.on_ranks(run)
        if not each_strategy:
            self._add_kernels()

    def bind(self, new_case: Callable[[], PatternCase], mode: str) -> list[Bound]:
        """Those that can take the case. Each gets a new one, as some overwrite its input."""
        bounds = [_fiar(name, ar, new_case()) for name, ar in self.own.items()]
        together = self._run.store_group.propagating_errors
        for name, implementation in self._baselines.items():
            with self._or_skipped(name):
                # No rank may launch a kernel that waits without limit until all have built theirs.
                with together(f"the set-up of {name}"):
                    bound = implementation(new_case())
                with together(f"the first call of {name}"):
                    bound.call()
                bounds.append(bound)
        for bound in bounds:
            if mode == "graph" and not bound.capturable:
                self._run.skipped[f"{bound.name} in a graph"] = "gloo cannot be captured"
        return [bound for bound in bounds if bound.capturable or mode == "eager"]

    def _add_kernels(self) -> None:
        run, store_group = self._run, self._run.store_group
        run.skipped |= flashinfer.UNTIMED | symmetric_memory.UNTIMED
        if run.device.type != "cuda" or self._is_half:
            reason = "on real ranks it is set up for the all-reduce only"
            run.skipped |= dict.fromkeys(_KERNELS, reason if self._is_half else "it needs GPUs")
            return
        for backend in _FLASHINFER_BACKENDS:  # on a workspace that fiar sized
            name, own_name = f"flashinfer-{backend}", f"fiar-{backend}"
            if own_name in run.skipped:
                run.skipped[name] = run.skipped[own_name]
                continue
            with self._or_skipped(name):
                ar = self.own.get(own_name) or self._open(backend)
                self._baselines[name] = partial(flashinfer.bind, name, ar, self._sweep.pdl)
        topologies = run.gather(read_topology(run.device, store_group.timeout_s))
        settings = next(iter(self.own.values()))._settings
        context = BackendContext(run.group, run.device, store_group, topologies, settings, None)
        # SGLang is last: importing it moves the cache of a FlashInfer that is imported after it.
        for baseline in symmetric_memory, sglang:
            with (
                self._or_skipped(baseline.NAME),
                store_group.propagating_errors(f"the set-up of {baseline.NAME}"),
            ):
                if why_not := why_not_after(self._failed, "trtllm"):  # they too have no deadline
                    raise SetupError(why_not)
                self._baselines |= baseline.on_ranks(context, self._sweep)

    @contextmanager
    def _or_skipped(self, name: str) -> Iterator[None]:
        try:
            yield
        except StepFailed as error:
            self._run.skipped[name] = str(error)

    def _open(self, backend: str, oneshot_limit_bytes: int | None = None) -> AllReduce:
        """Raises StepFailed if the benchmark can go on without it."""
        run, sweep = self._run, self._sweep
        if reason := why_not_after(self._failed, backend):
            raise StepFailed(reason)
        max_tokens = max(sweep.tokens) * (run.ranks if self._is_half else 1)
        try:
            ar = AllReduce(
                run.group,
                [Demand(hidden, max_tokens, sweep.dtype) for hidden in sweep.hidden],
                device=run.device,
                backend=backend,
                timeout_s=sweep.timeout_s,
                cutoff_bytes=MAX_BYTES,
                oneshot_limit_bytes=oneshot_limit_bytes,
                pdl=sweep.pdl,
                release_early=sweep.pdl,
            )
        except SetupError as error:
            failure = error.__cause__
            if backend == sweep.backend or not isinstance(failure, StepFailed):
                raise
            if failure.purpose.startswith(SELF_TEST):
                self._failed = self._failed or backend
            raise StepFailed(str(error)) from error
        return run.stack.enter_context(ar)


def _fiar(name: str, ar: AllReduce, case: PatternCase) -> Bound:
    pattern, sums, outputs = case.pattern, case.sums, case.new_outputs()
    x, weight, residual = pattern.prologue.reference(), sums.weight, sums.residual
    out, added = outputs[0], outputs[-1]
    calls: dict[str, Callable[[], Sequence[Tensor]]] = {
        "sum": lambda: [ar.all_reduce(x, out=out)],
        "norm": lambda: ar.all_reduce_rmsnorm(
            x, weight, residual, EPS, out=out, residual_out=added
        ),
        "scatter+sum": lambda: [ar.reduce_scatter(x)],
        "scatter+norm": lambda: ar.reduce_scatter_rmsnorm(x, weight, residual, EPS),
        "shard+gather": lambda: [ar.all_gather(x, dim=-1)],
    }
    kind = pattern.name if pattern.collective == "all_reduce" else pattern.collective
    route = ar.route(x.shape[0], x.shape[1], x.dtype, kind)
    capturable = bool(route.launches) or collective.has_nccl()
    return Bound(name, case, calls[pattern.name], route.kind, is_exact(ar, route), capturable)
