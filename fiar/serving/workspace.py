"""What an engine holds in place of FlashInfer's workspace."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fiar.allreduce import AllReduce
from fiar.backends.flashinfer import FlashInferBackend
from fiar.capacity import Route
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.errors import PeerError
from fiar.patterns.operand import DTYPES
from fiar.runtime.traffic import watch_graphs
from fiar.serving.supervisor import Supervisor

_MAX_CACHED_ROUTES = 1 << 16


class UnfusedKernels(NamedTuple):
    """The engine's own, for a fused call that no kernel of fiar's takes. Tensors are 2-D."""

    all_reduce: Callable[..., Any]  # (x) -> the sum
    rms_norm: Callable[..., None]  # (out, x, weight, eps)
    quantise: Callable[..., Any]  # (quantiser, x, values, scales) -> those two, or new ones


class WorkspaceProxy:
    """With a FlashInfer backend it passes for FlashInfer's own object, `isinstance` included."""

    # Models read this to learn how the sum is rounded and who picks the strategy, and some refuse
    # any other answer. Every backend of fiar's does as MNNVL does: in fp32, and by itself.
    backend = "mnnvl"

    def __init__(self, allreduce: AllReduce, unfused: UnfusedKernels | None, engine: str) -> None:
        """`engine` stands for the backend in the counts of calls that are left to it."""
        self.allreduce, self.unfused, self.engine = allreduce, unfused, engine
        self.world_size, self.rank = allreduce.world_size, allreduce.rank
        self.route = functools.lru_cache(_MAX_CACHED_ROUTES)(allreduce.route)
        self.is_closed = False
        self.backends = allreduce.implementations
        self._flashinfers = [
            backend for backend in self.backends.values() if isinstance(backend, FlashInferBackend)
        ]
        self.flashinfer = next(iter(self._flashinfers), None)
        # A deployment has one dtype, so even trtllm has a single workspace.
        self.native: Any = self.flashinfer.workspaces[0] if self.flashinfer else None
        self.traffic, self.supervisor = allreduce.traffic, Supervisor(self.backends.values())
        watch_graphs()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return WorkspaceProxy if self.native is None else type(self.native)

    def __getattr__(self, name: str) -> Any:
        if (native := vars(self).get("native")) is None:
            raise AttributeError(
                f"{name} belongs to FlashInfer's workspace, which fiar's backend does not have. "
                "Set FIAR_BACKEND to mnnvl or trtllm"
            )
        return getattr(native, name)

    def takes(self, x: torch.Tensor, pattern: str = "norm") -> bool:
        """Whether a kernel would take `x` as it is. If not, the engine's own path is faster."""
        if x.ndim < 2 or x.dtype not in DTYPES or x.device != self.allreduce.device:
            return False
        if not (x.is_contiguous() and x.numel()) or x.shape[-1] * x.itemsize % VECTOR_BYTES:
            return False
        return bool(self.route_of(x, pattern).launches)

    def route_of(self, x: torch.Tensor, pattern: str) -> Route:
        return self.route(x.shape[:-1].numel(), x.shape[-1], x.dtype, pattern)

    def is_buffer_size_sufficient(self, *args: Any, **kwargs: Any) -> bool:
        """An adapter gives the callers that it knows `takes` in place of this. Any other may go on
        to a pattern that only FlashInfer has, so FlashInfer answers."""
        return self.native is not None and self.native.is_buffer_size_sufficient(*args, **kwargs)

    def checkpoint_prepare(self) -> None:
        for native in self._unmappable():
            native.checkpoint_prepare()

    def checkpoint_restore(self, comm_backend: Any) -> None:
        for native in self._unmappable():
            native.checkpoint_restore(comm_backend)

    def _unmappable(self) -> list[Any]:
        if "cuda" in self.backends:  # FlashInfer's error for a workspace that must stay
            raise NotImplementedError("fiar's backend cuda cannot unmap its workspace")
        return [native for backend in self._flashinfers for native in backend.workspaces]

    def destroy(self) -> None:
        """A failure that shows only now is logged, and the rest of the engine shuts down."""
        self.is_closed, self.native = True, None
        # Waiting takes a thread, and none can be started once the interpreter is exiting.
        can_wait = threading.main_thread().is_alive()
        self.supervisor.stop(wait=can_wait)
        if can_wait:
            with suppress(PeerError):  # which the supervisor has logged
                self.allreduce.close()
