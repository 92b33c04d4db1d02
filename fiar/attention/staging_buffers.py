"""Host buffers for FlashInfer's planner, each safe to overwrite when it is handed out.

The planner fills a buffer and queues its copy in one native call, so an event that says "copied"
can only be recorded afterwards. Querying and recording an event costs a fifth of a small plan. So a
thread borrows a few buffers at a time, for one stream, and returns them behind one event when it
needs more, changes stream or ends.

This relies on each buffer's copy being queued before its thread takes another, as in all wrappers.
"""

import sys
import threading
from collections.abc import Callable

import torch

from fiar.capacity.units import MIB

_FLASHINFER_STAGING_BYTES = 8 * MIB
_POOL_BYTES = 112 * MIB
_FEWEST_BUFFERS = 6
# A loan has no event until it comes back, so a host can run ahead only on the buffers outside it.
_BUFFERS_KEPT_BACK = 9


class _Pool:
    """The pinned buffers of one size that all wrappers on one device share."""

    def __init__(self, buffer_bytes: int) -> None:
        self._buffer_bytes = buffer_bytes
        self._lock = threading.Lock()
        # All at once: pinning takes milliseconds, which would stall a host that runs ahead.
        count = max(_FEWEST_BUFFERS, _POOL_BYTES // buffer_bytes)
        self._free = [self._allocate() for _ in range(count)]
        self._copying: list[tuple[torch.cuda.Event, list[torch.Tensor]]] = []  # oldest first
        self._spare_events: list[torch.cuda.Event] = []
        self._unlent_count = count

    def lend(self, only_one: bool) -> list[torch.Tensor]:
        """Buffers that no queued copy reads. Waits only if there is none, and for one event."""
        with self._lock:
            wanted = 1 if only_one else max(self._unlent_count - _BUFFERS_KEPT_BACK, 1)
            # Streams advance separately, so the oldest need not be the first to finish.
            copying, self._copying = self._copying, []
            for copied, buffers in copying:
                if len(self._free) < wanted and copied.query():
                    self._free += buffers
                    self._spare_events.append(copied)
                else:
                    self._copying.append((copied, buffers))
            if not self._free and self._copying:
                self._copying[0][0].synchronize()
                self._free += self._copying.pop(0)[1]
            # The last ones freed are still in the CPU's cache.
            loan = self._free[-wanted:] or [self._allocate()]  # threads have borrowed them all
            self._unlent_count -= min(wanted, len(self._free))
            del self._free[-wanted:]
        return loan

    def take_back(
        self, unused: list[torch.Tensor], used: list[torch.Tensor], stream: torch.cuda.Stream
    ) -> None:
        with self._lock:
            copied = self._spare_events.pop() if self._spare_events else torch.cuda.Event()
            copied.record(stream)
            self._free += unused
            self._copying.append((copied, used))
            self._unlent_count += len(unused) + len(used)

    def swap(self, used: list[torch.Tensor], stream: torch.cuda.Stream) -> list[torch.Tensor]:
        """A short cut through `take_back` and `lend`, for the usual case. Empty in any other."""
        with self._lock:
            # At any other count, `lend` would change the size of the loan.
            if self._unlent_count == _BUFFERS_KEPT_BACK and self._copying:
                copied, buffers = self._copying[0]
                if len(buffers) == len(used) and copied.query():
                    copied.record(stream)
                    self._copying = [*self._copying[1:], (copied, used)]
                    return buffers
        return []

    def _allocate(self) -> torch.Tensor:
        return torch.empty(self._buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class ThreadBuffers:
    """One thread's access to staging memory."""

    def __init__(self) -> None:
        self._lent_for: tuple[int, int, int] | None = None  # device, size and stream handle
        self._lender: tuple[_Pool, torch.cuda.Stream] | None = None
        self._loan: list[torch.Tensor] = []
        self._unused_count = 0  # the loan is used from its end
        self._pageable: torch.Tensor | None = None

    def take_pinned(self, device_index: int, size_bytes: int) -> torch.Tensor:
        # The raw handle, since torch.cuda.current_stream costs more than all the rest.
        purpose = device_index, size_bytes, torch._C._cuda_getCurrentRawStream(device_index)
        if purpose != self._lent_for or self._lender is None:
            self._borrow_first(purpose)
        elif not self._unused_count:
            pool, stream = self._lender
            self._loan = pool.swap(self._loan, stream) or self._borrow_again(pool)
            self._unused_count = len(self._loan)
        self._unused_count -= 1
        return self._loan[self._unused_count]

    def take_pageable(self, size_bytes: int) -> torch.Tensor:
        """The driver has read pageable memory when the copy call returns, so one buffer serves."""
        if self._pageable is None or self._pageable.nbytes < size_bytes:
            self._pageable = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        return self._pageable

    def _borrow_first(self, purpose: tuple[int, int, int]) -> None:
        device_index, size_bytes, _ = purpose
        self._give_back()
        pool = _find_pool(device_index, size_bytes)
        self._lent_for, self._lender = purpose, (pool, torch.cuda.current_stream(device_index))
        # A thread that plans once, or keeps changing stream, would only hoard more.
        self._loan, self._unused_count = pool.lend(only_one=True), 1

    def _borrow_again(self, pool: _Pool) -> list[torch.Tensor]:
        self._give_back()
        return pool.lend(only_one=False)

    def _give_back(self) -> None:
        if self._lender is not None and self._loan:
            pool, stream = self._lender
            unused, used = self._loan[: self._unused_count], self._loan[self._unused_count :]
            pool.take_back(unused, used, stream)
            self._loan, self._unused_count = [], 0

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._give_back()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.buffers = ThreadBuffers()


this_thread = _PerThread()
_pools: dict[tuple[int, int], _Pool] = {}
_pools_lock = threading.Lock()


def _find_pool(device_index: int, size_bytes: int) -> _Pool:
    # torch rounds pinned allocations up to a power of two in any case.
    key = device_index, max(_FLASHINFER_STAGING_BYTES, 1 << (size_bytes - 1).bit_length())
    with _pools_lock:
        if key not in _pools:
            _pools[key] = _Pool(key[1])
        return _pools[key]
