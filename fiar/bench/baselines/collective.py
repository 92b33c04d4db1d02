"""NCCL, gloo and MPI, and any baseline's sum followed by a compiled norm."""

import functools
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fiar.bench.cases import PatternCase
from fiar.bench.harness import Bound, Implementation, Run
from fiar.bench.sweep import HALVES
from fiar.patterns.pattern import STEPS

# Newer releases of torch have renamed both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def has_nccl() -> bool:
    return "nccl" in dist.get_backend_config()


def on_ranks(run: Run) -> dict[str, Implementation]:
    library = "nccl" if run.device.type == "cuda" and has_nccl() else "gloo"
    if library != "nccl":
        run.skipped["nccl"] = "it needs a GPU for each rank"
    baselines: dict[str, Implementation] = {library: partial(_bind, library, run.group)}
    if run.sweep.pattern.endswith("norm"):
        baselines[f"{library}+norm"] = partial(with_norm, baselines[library])
    mpi = sys.modules.get("mpi4py.MPI")
    if run.device.type != "cpu" or run.sweep.dtype != "float32" or run.sweep.pattern in HALVES:
        run.skipped["mpi"] = "MPI is timed for the all-reduce on the CPU in float32 only"
    elif mpi is None or mpi.COMM_WORLD.size != run.ranks:
        run.skipped["mpi"] = "the job was not started by mpirun"
    else:
        baselines["mpi"] = partial(_bind_mpi, mpi)
    return baselines


def _bind(library: str, group: dist.ProcessGroup, case: PatternCase) -> Bound:
    """As vLLM calls it: an all-reduce is in place, and gathered shards are copied into place."""
    case = case.without_epilogue()
    x, [out], ranks = case.pattern.prologue.reference(), case.new_outputs(), group.size()

    def all_reduce() -> list[Tensor]:
        dist.all_reduce(x, group=group)
        return [x]

    def reduce_scatter() -> list[Tensor]:
        _reduce_scatter(out, x, group=group)
        return [out]

    def all_gather() -> tuple[Tensor, ...]:
        _all_gather(out.view(-1), x.view(-1), group=group)
        return case.pattern.epilogue.reference(out.view(ranks, *x.shape), False)

    halves: dict[str, Any] = {"reduce_scatter": reduce_scatter, "all_gather": all_gather}
    call = halves.get(case.pattern.collective, all_reduce)
    return Bound(
        library, case, call, capturable=library == "nccl", overwrites_input=call is all_reduce
    )


def _bind_mpi(mpi: Any, case: PatternCase) -> Bound:
    x = case.pattern.prologue.reference()
    out = torch.empty_like(x)
    add = partial(mpi.COMM_WORLD.Allreduce, [x.numpy(), mpi.FLOAT], [out.numpy(), mpi.FLOAT])

    def call() -> list[Tensor]:
        add()
        return [out]

    return Bound("mpi", case.without_epilogue(), call)


def with_norm(summing: Implementation, case: PatternCase) -> Bound:
    """On a GPU, the residual add and the norm are one compiled kernel."""
    bound, epilogue = summing(case.without_epilogue()), case.pattern.epilogue
    is_cuda = case.sums.inputs.is_cuda
    norm = partial(compiled_reference(epilogue.name), epilogue) if is_cuda else epilogue.reference
    norm(case.sums.total(), False)  # a failure to compile must come before any call
    return bound._replace(
        name=f"{bound.name}+norm", case=case, call=lambda: norm(bound.call()[0], False)
    )


@functools.cache
def compiled_reference(name: str) -> Any:
    """Compiled anew for each size, which gives the fastest kernels."""
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(vars(STEPS[name])["reference"], dynamic=False, fullgraph=True)
