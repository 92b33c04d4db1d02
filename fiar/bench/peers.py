"""The implementations that real ranks can time: fiar's backends, and what users run without it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fiar.allreduce import AllReduce
from fiar.backends.base import BackendContext
from fiar.bench.baselines import collective, flashinfer, sglang, symmetric_memory
from fiar.bench.bound import Bound, Implementation, new_outputs
from fiar.bench.cases import EPS, is_exact
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.results import Sweep
from fiar.capacity import Demand, auto_order
from fiar.capacity.units import MAX_BYTES
from fiar.distributed.store import StepFailed, StoreGroup
from fiar.distributed.topology import read_topology
from fiar.errors import SetupError

_FLASHINFER_BACKENDS = ("mnnvl", "trtllm")


class Lineup:
    """Sets up every implementation that can run on `group`, and keeps why the others cannot.

    With `each_strategy`, fiar's backends run once with each strategy forced, for a profile, and
    the only rivals are the collectives.
    """

    def __init__(
        self,
        stack: ExitStack,
        group: dist.ProcessGroup,
        device: torch.device,
        sweep: Sweep,
        each_strategy: bool,
    ) -> None:
        self._stack, self._group, self._device, self._sweep = stack, group, device, sweep
        self._store_group = StoreGroup.of(group, sweep.timeout_s)
        self.skipped: dict[str, str] = {}
        self.own: dict[str, AllReduce] = {}
        self._baselines: dict[str, Implementation] = {}
        names = auto_order(device.type == "cuda")
        for name in names if sweep.backend == "auto" else (sweep.backend,):
            try:
                self.own |= self._of_backend(name, each_strategy)
            except SetupError as error:
                if name == sweep.backend:
                    raise
                self.skipped[f"fiar-{name}"] = str(error)
        if each_strategy or not self.own:
            self.own["fiar-collective"] = self._open("collective")
        self._add_collectives()
        if not each_strategy:
            self._add_kernels()

    def bind(self, new_case: Callable[[], PatternCase], mode: str) -> list[Bound]:
        """Those that can take the case. Each gets a new one, as some overwrite its input."""
        bounds = [_fiar(name, ar, new_case()) for name, ar in self.own.items()]
        for name, implementation in self._baselines.items():
            with self._or_skipped(name):
                # No rank may launch a kernel that waits without limit until all have built theirs.
                with self._store_group.propagating_errors(f"the set-up of {name}"):
                    bound = implementation(new_case())
                with self._store_group.propagating_errors(f"the first call of {name}"):
                    bound.call()
                bounds.append(bound)
        if mode == "eager":
            return bounds
        eager_only = [each.name for each in bounds if not each.capturable]
        self.skipped |= {f"{name} in a graph": "gloo cannot be captured" for name in eager_only}
        return [each for each in bounds if each.capturable]

    def _of_backend(self, name: str, each_strategy: bool) -> dict[str, AllReduce]:
        if not each_strategy:
            return {f"fiar-{name}": self._open(name)}
        limits_bytes = {} if name == "collective" else {"oneshot": MAX_BYTES, "twoshot": 0}
        return {
            f"fiar-{name}-{strategy}": self._open(name, oneshot_limit_bytes=limit_bytes)
            for strategy, limit_bytes in limits_bytes.items()
        }

    def _add_collectives(self) -> None:
        on_gpus = self._device.type == "cuda"
        library = "nccl" if on_gpus and collective.has_nccl() else "gloo"
        if library != "nccl":
            self.skipped["nccl"] = "it needs a GPU for each rank"
        self._baselines[library] = partial(collective.bind_sum, library, self._group)
        if self._sweep.pattern == "norm":
            self._baselines[f"{library}+norm"] = partial(
                collective.with_norm, self._baselines[library]
            )
        if reason := collective.why_no_mpi(self._group, self._device, self._sweep.dtype):
            self.skipped["mpi"] = reason
        else:
            self._baselines["mpi"] = collective.bind_mpi

    def _add_kernels(self) -> None:
        self.skipped |= flashinfer.UNTIMED | symmetric_memory.UNTIMED
        if self._device.type != "cuda":
            names = [f"flashinfer-{name}" for name in _FLASHINFER_BACKENDS]
            names += [symmetric_memory.NAME, sglang.NAME]
            self.skipped |= dict.fromkeys(names, "it needs GPUs")
            return
        for name in _FLASHINFER_BACKENDS:
            self._add_flashinfer(name)
        topologies = self._store_group.all_gather(
            read_topology(self._device, self._store_group.timeout_s)
        )
        settings = next(iter(self.own.values()))._settings
        context = BackendContext(
            self._group, self._device, self._store_group, topologies, settings, streams=None
        )
        # SGLang is last: importing it moves the cache of a FlashInfer that is imported after it.
        for baseline in symmetric_memory, sglang:
            with (
                self._or_skipped(baseline.NAME),
                self._store_group.propagating_errors(f"the set-up of {baseline.NAME}"),
            ):
                self._baselines |= baseline.on_ranks(context, self._sweep)

    def _add_flashinfer(self, backend: str) -> None:
        """It runs on a workspace that fiar sized, whichever backend was asked for."""
        name, own_name = f"flashinfer-{backend}", f"fiar-{backend}"
        if own_name in self.skipped:
            self.skipped[name] = self.skipped[own_name]
            return
        try:
            ar = self.own.get(own_name) or self._open(backend)
        except SetupError as error:
            self.skipped[name] = str(error)
        else:
            self._baselines[name] = partial(flashinfer.bind, name, ar, self._sweep.pdl)

    @contextmanager
    def _or_skipped(self, name: str) -> Iterator[None]:
        try:
            yield
        except StepFailed as error:
            self.skipped[name] = str(error)

    def _open(self, backend: str, **options: Any) -> AllReduce:
        sweep = self._sweep
        ar = AllReduce(
            self._group,
            [Demand(hidden, max(sweep.tokens), sweep.dtype) for hidden in sweep.hidden],
            device=self._device,
            backend=backend,
            timeout_s=sweep.timeout_s,
            cutoff_bytes=MAX_BYTES,
            pdl=sweep.pdl,
            release_early=sweep.pdl,
            **options,
        )
        return self._stack.enter_context(ar)


def _fiar(name: str, ar: AllReduce, case: PatternCase) -> Bound:
    x, sums, outputs = case.pattern.prologue.reference(), case.sums, new_outputs(case)
    route = ar.route(x.shape[0], x.shape[1], x.dtype, case.pattern.name)

    def add() -> list[torch.Tensor]:
        return [ar.all_reduce(x, out=outputs[0])]

    def add_and_norm() -> tuple[torch.Tensor, torch.Tensor]:
        return ar.all_reduce_rmsnorm(
            x, sums.weight, sums.residual, EPS, out=outputs[0], residual_out=outputs[1]
        )

    call = add if case.pattern.name == "sum" else add_and_norm
    capturable = bool(route.launches) or collective.has_nccl()
    return Bound(name, case, call, route.kind, is_exact(ar, route), capturable)
