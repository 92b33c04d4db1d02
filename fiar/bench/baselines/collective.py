"""NCCL, gloo and MPI: the bare sum, and any rival's sum followed by a norm."""

import sys
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fiar.bench.bound import Bound, Implementation, bare
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.sequence import compiled_reference


def has_nccl() -> bool:
    return "nccl" in dist.get_backend_config()


def bind_sum(library: str, group: dist.ProcessGroup, case: PatternCase) -> Bound:
    """In place, as a model calls it."""
    x = case.pattern.prologue.reference()

    def call() -> list[Tensor]:
        dist.all_reduce(x, group=group)
        return [x]

    return Bound(library, bare(case), call, capturable=library == "nccl", overwrites_input=True)


def with_norm(summing: Implementation, case: PatternCase) -> Bound:
    """On a GPU, the residual add and the norm are one compiled kernel."""
    bound, epilogue = summing(bare(case)), case.pattern.epilogue
    is_cuda = case.sums.inputs.is_cuda
    norm = partial(compiled_reference(epilogue.name), epilogue) if is_cuda else epilogue.reference
    norm(case.sums.total(), False)  # a failure to compile must come before any call
    return replace(
        bound, name=f"{bound.name}+norm", case=case, call=lambda: norm(bound.call()[0], False)
    )


def why_no_mpi(group: dist.ProcessGroup, device: torch.device, dtype: str) -> str | None:
    if device.type != "cpu" or dtype != "float32":
        return "MPI is timed on the CPU in float32 only"
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or mpi.COMM_WORLD.size != group.size():
        return "the job was not started by mpirun"
    return None


def bind_mpi(case: PatternCase) -> Bound:
    mpi, x = sys.modules["mpi4py.MPI"], case.pattern.prologue.reference()
    out = torch.empty_like(x)
    add = partial(mpi.COMM_WORLD.Allreduce, *([each.numpy(), mpi.FLOAT] for each in (x, out)))

    def call() -> list[Tensor]:
        add()
        return [out]

    return Bound("mpi", bare(case), call)
