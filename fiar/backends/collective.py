"""The fallback, named `collective`: NCCL, gloo or the engine's own. It needs no workspace."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fiar.backends.base import BackendContext
from fiar.backends.streams import is_capturing
from fiar.distributed.store import RanksMissing
from fiar.errors import PeerError, UsageError, name_ranks
from fiar.patterns.halves import as_bytes

# Sums a tensor over the ranks. It may work in place, and may then return None.
Fallback = Callable[[torch.Tensor], torch.Tensor | None]

_BARRIER_S = 1.5
_WAIT_SLICE = timedelta(seconds=0.2)
# If gloo's thread were the last to hold a work, it would take the GIL to free the tensors, and
# that aborts an interpreter that has begun to exit.
_last_gloo_work: deque[dist.Work] = deque(maxlen=1)


class Collective:
    def __init__(self, context: BackendContext, fallback: Fallback | None) -> None:
        self._context, self.device = context, context.device
        self._in_rank_order = context.settings.batch_invariant
        self.given_fallback = fallback
        self.fallback = None if self._in_rank_order else fallback
        # gloo stages GPU tensors on the host anyway.
        self._on_host = context.device.type == "cpu" or not _has_nccl(context.group)
        self.is_nccl = not self._on_host and not self.fallback
        if self._on_host and not self.fallback and not _library(context.group, "cpu"):
            raise UsageError(f"group has no backend that can reduce tensors on {context.device}")

    @property
    def is_worth_timing(self) -> bool:
        """Whether it might beat a kernel. gloo never does, nor anything on the CPU."""
        return self.device.type == "cuda" and bool(self.fallback or not self._on_host)

    def require_capturable(self, collective: str) -> None:
        is_gloo = self._on_host and not (self.fallback and collective != "all_gather")
        if is_gloo and self._context.store_group.size > 1 and is_capturing():
            raise UsageError(
                "x takes the collective route, and gloo cannot run during graph capture. "
                "Declare this shape in demands, pass fallback= for a sum, or use an NCCL group"
            )

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks. It may be the fallback's own tensor, so it is read-only."""
        if self.fallback:
            own = x.clone(memory_format=torch.contiguous_format)
            total = self.fallback(own)
            if total is not None and getattr(total, "shape", None) != x.shape:
                got = list(total.shape) if isinstance(total, torch.Tensor) else type(total).__name__
                raise UsageError(f"fallback returned {got} for a tensor of shape {list(x.shape)}")
            return own if total is None else total
        if x.numel() == 0 or self._context.store_group.size == 1:
            return x.clone()
        # gloo would round after every addition.
        own = x.to(
            "cpu" if self._on_host else x.device,
            torch.float32 if self._on_host else x.dtype,
            copy=True,
            memory_format=torch.contiguous_format,
        )
        if not self._in_rank_order:
            with self._naming_absent_ranks():
                options = self._with_deadline(dist.AllreduceOptions())
                self._wait(self._context.group.allreduce([own], options))
            return own.to(x.device, x.dtype)
        first, *others = self.all_gather(own)
        total = first.float()
        for part in others:
            total += part
        return total.to(x.device, x.dtype)

    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's share of the rows of the sum of a dense `x`. It is read-only."""
        store_group = self._context.store_group
        if self._on_host or self._in_rank_order:
            return self.sum(x).chunk(store_group.size)[store_group.rank]
        share = torch.empty_like(x[: len(x) // store_group.size])
        with self._naming_absent_ranks():
            options = self._with_deadline(dist.ReduceScatterOptions())
            self._wait(self._context.group._reduce_scatter_base(share, x, options))
        return share

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's dense `x`, stacked. As bytes, since NCCL and gloo lack some dtypes."""
        ranks = self._context.store_group.size
        if ranks == 1:
            return x[None]
        own = as_bytes(x).flatten().to("cpu" if self._on_host else x.device)
        parts = own.new_empty(ranks * len(own))
        with self._naming_absent_ranks():
            options = self._with_deadline(torch._C._distributed_c10d.AllgatherOptions())
            self._wait(self._context.group._allgather_base(parts, own, options))
        return parts.to(x.device).view(x.dtype).view(ranks, *x.shape)

    @contextmanager
    def _naming_absent_ranks(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise name_absent_ranks(self._context, f"the collective failed: {cause}") from error

    def _wait(self, work: dist.Work) -> None:
        """gloo tells only a failed rank's neighbours. The others must hear of the barrier, or
        they would wait on and be taken for absent. Short waits also let Ctrl-C through."""
        if self._on_host:
            _last_gloo_work.append(work)
        has_store = True
        while self._on_host and not work.is_completed():
            with suppress(RuntimeError):  # a real failure is raised again below
                work.wait(_WAIT_SLICE)
                return
            try:
                if (
                    has_store
                    and not work.is_completed()
                    and self._context.store_group.is_barrier_open()
                ):
                    raise RuntimeError("another rank saw it fail")
            except RanksMissing:
                has_store = False  # rank 0 may just have finished first
        work.wait()

    def _with_deadline(self, options: Any) -> Any:
        options.timeout = timedelta(seconds=self._context.store_group.timeout_s)
        return options


def name_absent_ranks(context: BackendContext, problem: str) -> PeerError:
    """For failures that name nobody: ranks that see one too report in, and the rest are named."""
    absent = context.store_group.monitored_barrier(_BARRIER_S)
    if absent is None:
        return PeerError(f"rank 0, or the store that it hosts, is out of reach; {problem}", [0])
    if absent:
        return PeerError(f"{name_ranks(absent)} did not answer; {problem}", absent)
    return PeerError(f"every rank answers, so the link between them may be at fault; {problem}")


def _library(group: dist.ProcessGroup, device_type: str) -> str | None:
    try:
        return group._get_backend(torch.device(device_type)).name()
    except RuntimeError:
        return None


def _has_nccl(group: dist.ProcessGroup) -> bool:
    return _library(group, "cuda") not in (None, "gloo")
