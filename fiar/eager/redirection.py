"""Takes torch's all-reduces at the operator that they all end in, c10d::allreduce_.

Ranks must agree on who makes a sum, or they wait for each other in different libraries. So that
follows from the group, the op, the shape and the dtype, and never from how a rank made the call.
The hook is beneath autograd, torch.func, tensor subclasses and tracing, which all work as before.
"""

import functools
import logging
import math
import threading
from collections import Counter
from contextlib import ExitStack
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.futures import Future

from fiar.allreduce import AllReduce
from fiar.capacity import Route
from fiar.eager.asynchronous import (
    SideStream,
    Work,
    WorkerThread,
    completed,
    failures,
    sum_in_place,
)
from fiar.errors import UsageError
from fiar.patterns.operand import DTYPES

logger = logging.getLogger("fiar")

_ALL_REDUCE = torch.ops.c10d.allreduce_.default
_WAIT = torch.ops._c10d_functional.wait_tensor.default
_BELOW_THE_HOOK = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
_SUM = dist.ReduceOp.SUM.value
_MAX_CACHED_SHAPES = 4096
_active: list["Redirection"] = []
_hooks = ExitStack()
_latest = threading.local()  # .future is that of the thread's latest sum, if fiar took it


class Redirection:
    """While it is on, sums over `ar`'s group run on `ar`. `left` counts the others, by reason."""

    def __init__(self, ar: AllReduce) -> None:
        if not isinstance(ar, AllReduce):
            raise UsageError(f"ar must be a fiar.AllReduce, not {ar!r:.60}")
        if ar.closed:
            raise UsageError("this AllReduce is closed")
        self.ar = ar
        self.left: Counter[str] = Counter()
        self.first_use_warning: str | None = None
        self.timed_shapes: set[tuple[object, ...]] = set()  # of the GEMMs in compiled graphs
        self.route = functools.lru_cache(_MAX_CACHED_SHAPES)(self._look_up_route)
        self._background = SideStream(ar) if ar.device.type == "cuda" else WorkerThread(ar)
        if not _active:
            _install_hooks()
        _active.append(self)

    @property
    def is_on(self) -> bool:
        return self in _active and not self.ar.closed

    def disable(self) -> None:
        """The last one to be switched off leaves torch as it was."""
        if self in _active:
            _active.remove(self)
        if not _active:
            _hooks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def why_left(self, tensor: Tensor) -> str | None:
        """Why a sum of `tensor` over `ar`'s group stays with torch, or None if `ar` makes it."""
        if reason := why_unsupported(self.ar, tensor):
            return reason
        if self.ar._runner.is_in_call_on_this_thread():
            return "the AllReduce's own fallback"
        # torch runs its collective with fewer copies than `ar`, but not in rank order.
        route = self.route(tensor.shape, tensor.dtype)
        is_torchs = route.kind == "collective" and not self.ar._settings.batch_invariant
        return route.reason if is_torchs else None

    def _look_up_route(self, shape: torch.Size, dtype: torch.dtype) -> Route:
        return self.ar.route(math.prod(shape[:-1]), shape[-1], dtype, "sum")

    def _sum_in_place(self, tensor: Tensor, async_op: bool) -> Future:
        if self.first_use_warning:
            logger.warning("fiar: %s", self.first_use_warning)
            self.first_use_warning = None
        # The collective route must keep its place among the group's other collectives.
        if async_op and self.route(tensor.shape, tensor.dtype).launches:
            return self._background.submit(tensor)
        sum_in_place(self.ar, tensor)
        return completed(tensor, orders_streams=async_op)


def enable(ar: AllReduce) -> Redirection:
    """Moves this process's sums over `ar`'s group to `ar`, from now on. Every rank must call it."""
    return Redirection(ar)


def find_redirection(group: dist.ProcessGroup) -> Redirection | None:
    """The newest for this very group. Names repeat, and some groups have none."""
    for redirection in reversed(_active):
        if redirection.ar.group is group and not redirection.ar.closed:
            return redirection
    return None


def why_unsupported(ar: AllReduce, tensor: Tensor) -> str | None:
    """Why `ar` cannot sum such a tensor at any size. It may be a fake one."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "not dense"
    if tensor.device != ar.device:
        return f"on {tensor.device}"
    if tensor.dtype not in DTYPES:
        return f"dtype {tensor.dtype}"
    # A symbolic hidden size is not compared, since that would add a guard.
    if tensor.ndim == 0 or (isinstance(hidden := tensor.shape[-1], int) and hidden == 0):
        return "no rows"
    return None


def _find_taker(tensors: list[Tensor], group: dist.ProcessGroup, op: int) -> Redirection | None:
    """Counts the call in `left` if there is none."""
    if (redirection := find_redirection(group)) is None:
        for other in _active:
            other.left["another group"] += 1
        return None
    if op != _SUM:
        reason: str | None = "not a sum"
    else:
        reason = redirection.why_left(tensors[0]) if len(tensors) == 1 else "several tensors"
    if reason:
        redirection.left[reason] += 1
    return None if reason else redirection


def _all_reduce(
    keys: torch.DispatchKeySet,
    tensors: list[Tensor],
    group: Any,
    op: Any,
    sparse_indices: Tensor | None,
    async_op: bool = True,
    timeout_ms: int = -1,
) -> Any:
    if redirection := _find_taker(tensors, dist.ProcessGroup.unbox(group), op.op()):
        _latest.future = future = redirection._sum_in_place(tensors[0], async_op)
        return tensors, _create_work_from_future(future).boxed()
    # This lets go of the GIL, which gloo's thread can want while it holds the lock of its queue.
    arguments = tensors, group, op, sparse_indices, async_op, timeout_ms
    return _ALL_REDUCE.redispatch(keys & _BELOW_THE_HOOK, *arguments)


def _wait_tensor(tensor: Tensor) -> Tensor:
    """Raises what a worker thread met, which torch's wait for a future does not."""
    result = _WAIT._op_dk(torch.DispatchKey.CompositeExplicitAutograd, tensor)
    if failures and (failure := failures.pop(tensor.untyped_storage(), None)):
        raise failure
    return result


def _install_hooks() -> None:
    library = torch.library.Library("c10d", "IMPL")
    library.impl(
        _ALL_REDUCE, torch.compiler.disable(_all_reduce), "BackendSelect", with_keyset=True
    )
    _hooks.callback(library._destroy)

    functional = torch.library.Library("_c10d_functional", "IMPL")
    functional.impl(_WAIT, torch.compiler.disable(_wait_tensor), "CPU")
    _hooks.callback(functional._destroy)

    original = vars(dist.ProcessGroup)["allreduce"]

    @torch.compiler.disable
    def allreduce(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        """Gives Python a whole Work. One written in Python cannot pass through the dispatcher."""
        _latest.future = None
        work = original.__get__(group)(*args, **kwargs)
        future, _latest.future = _latest.future, None
        return work if future is None else Work(future)

    dist.ProcessGroup.allreduce = allreduce  # type: ignore[method-assign]
    _hooks.callback(setattr, dist.ProcessGroup, "allreduce", original)
