"""Takes torch's all-reduces at the two places that they all pass.

`dist.all_reduce` ends in ProcessGroup.allreduce, and DTensor and the functional collectives in
the operator _c10d_functional::all_reduce. torch.compile traces neither hook.
"""

import functools
import math
from collections import Counter
from contextlib import ExitStack
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.calls.wrappers import PLAIN_TYPES
from fiar.eager.eligibility import name_of, why_not_ours
from fiar.errors import UsageError

_FUNCTIONAL = torch.ops._c10d_functional.all_reduce.default
_TORCHS_KERNEL = torch.DispatchKey.CompositeExplicitAutograd
_MAX_CACHED_SHAPES = 4096
_active: list["Redirection"] = []
_hooks = ExitStack()


class Redirection:
    """While it is on, sums over `ar`'s group run on `ar`. `left` counts the others, by reason."""

    def __init__(self, ar: AllReduce) -> None:
        if not isinstance(ar, AllReduce):
            raise UsageError(f"ar must be a fiar.AllReduce, not {ar!r:.60}")
        if ar.closed:
            raise UsageError("this AllReduce is closed")
        self.ar = ar
        self.left: Counter[str] = Counter()
        self._why_no_kernel = functools.lru_cache(_MAX_CACHED_SHAPES)(self._look_up_route)
        if not _active:
            _hook_process_groups()
            _hook_functional_collectives()
        _active.append(self)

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

    def _why_not(self, tensor: Tensor, operation: str, group: Any) -> str | None:
        if type(tensor) not in PLAIN_TYPES:
            return f"a {type(tensor).__name__}"
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "not dense"
        if self.ar._runner.is_in_call_on_this_thread():
            return "the AllReduce's own fallback"
        why = why_not_ours(self.ar, tensor, operation, group)
        return why or self._why_no_kernel(tensor.shape, tensor.dtype)

    def _look_up_route(self, shape: torch.Size, dtype: torch.dtype) -> str | None:
        """torch runs its collective with fewer copies than `ar`, but not in rank order."""
        route = self.ar.route(math.prod(shape[:-1]), shape[-1], dtype, "sum")
        is_torchs = route.kind == "collective" and not self.ar._settings.batch_invariant
        return route.reason if is_torchs else None


def enable(ar: AllReduce) -> Redirection:
    """Moves this process's sums over `ar`'s group to `ar`, from now on. Every rank must call it."""
    return Redirection(ar)


def _find_taker(tensor: Tensor, operation: str, group: Any, why: str | None = None) -> Any:
    """The AllReduce for this call, or None. Of several for one group, the newest decides."""
    usable = [each for each in _active if not each.ar.closed]
    own = [each for each in usable if each.ar.group.group_name == name_of(group)]
    for redirection in own[-1:] or usable:
        if not (reason := redirection._why_not(tensor, operation, group) or why):
            return redirection.ar
        redirection.left[reason] += 1
    return None


def _hook_process_groups() -> None:
    original = vars(dist.ProcessGroup)["allreduce"]

    @torch.compiler.disable
    def allreduce(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [tensor], dist.AllreduceOptions() as options:
                why = None
                if options.asyncOp:
                    why = "async_op"
                elif tensor.requires_grad and torch.is_grad_enabled():
                    why = "needs gradients"
                operation = "sum" if options.reduceOp == dist.ReduceOp.SUM else "other"
                if ar := _find_taker(tensor, operation, group, why):
                    data = tensor.data  # torch's own does not count as a change for autograd
                    ar.all_reduce(data, out=data)
                    return None  # no Work to wait for, as from NCCL without async_op
        return original.__get__(group)(*args, **kwargs)

    dist.ProcessGroup.allreduce = allreduce  # type: ignore[method-assign]
    _hooks.callback(setattr, dist.ProcessGroup, "allreduce", original)


def _hook_functional_collectives() -> None:
    """Beneath autograd, so gradients stay torch's business."""
    library = torch.library.Library("_c10d_functional", "IMPL")

    @torch.compiler.disable
    def all_reduce(tensor: Tensor, operation: str, group: Any) -> Tensor:
        if ar := _find_taker(tensor, operation, group):
            return ar.all_reduce(tensor.detach())
        # Not by get_kernel(), whose call keeps the GIL. gloo's thread can want that while it holds
        # the lock of its queue.
        return _FUNCTIONAL._op_dk(_TORCHS_KERNEL, tensor, operation, group)

    for device_key in "CPU", "CUDA":
        library.impl(_FUNCTIONAL, all_reduce, device_key)
    _hooks.callback(library._destroy)
