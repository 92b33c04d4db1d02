"""Host buffers for FlashInfer's planner, each safe to overwrite when it is handed out.

The planner fills a buffer and queues its copy in one native call, so an event that says "copied"
can only be recorded afterwards. A thread therefore holds the pinned buffer that it took until it
releases it, takes the next one, or ends.

A small plan takes about 100 microseconds, so the common path here makes as few calls as it can.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable

import torch

from fiar.capacity.units import MIB

_FLASHINFER_STAGING_BYTES = 8 * MIB
_POOL_BYTES = 96 * MIB
_MIN_POOL_SLOTS = 3


class _Slot:
    """A pinned buffer, and the event that follows its last copy."""

    __slots__ = ("buffer", "copied", "pool", "stream")

    def __init__(self, pool: "_Pool") -> None:
        self.pool = pool
        self.buffer = torch.empty(pool.slot_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.copied = torch.cuda.Event()
        self.stream: torch.cuda.Stream | None = None


class _Pool:
    """The pinned buffers of one size that all wrappers on one device share."""

    def __init__(self, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self.streams_by_handle: dict[int, torch.cuda.Stream] = {}
        # Whoever takes a slot has the lock. Releasing needs none: it only appends.
        self.lock = threading.Lock()
        # All at once: pinning takes milliseconds, which would stall a host that runs ahead.
        slots = max(_MIN_POOL_SLOTS, _POOL_BYTES // slot_bytes)
        self.released = deque(_Slot(self) for _ in range(slots))

    def take_earliest(self) -> _Slot:
        if self.released[0].copied.query():
            return self.released.popleft()
        # Streams advance separately, so the oldest copy need not be the first to finish.
        waiting = self.released.copy()
        slot = next((slot for slot in waiting if slot.copied.query()), waiting[0])
        slot.copied.synchronize()
        self.released.remove(slot)
        return slot


class ThreadBuffers:
    """One thread's access to staging memory."""

    __slots__ = ("_held", "_pageable")

    def __init__(self) -> None:
        self._held: _Slot | None = None
        self._pageable: torch.Tensor | None = None

    def take_pinned(self, device_index: int, size_bytes: int) -> torch.Tensor:
        """A buffer that no queued copy reads. Waits only if there is none, and for one copy."""
        pool = _pools.get((device_index, size_bytes)) or _find_pool(device_index, size_bytes)
        # torch.cuda.current_stream costs more than all the rest.
        handle = torch._C._cuda_getCurrentRawStream(device_index)
        stream = pool.streams_by_handle.get(handle)
        if stream is None:
            stream = pool.streams_by_handle[handle] = torch.cuda.current_stream(device_index)
        with pool.lock:
            # The newest is still in the CPU's cache. There is none if other threads hold them all.
            slot = pool.released.pop() if pool.released else _Slot(pool)
            if not slot.copied.query():
                pool.released.append(slot)
                slot = pool.take_earliest()
        if self._held is not None:
            self.release_pinned()
        slot.stream, self._held = stream, slot
        return slot.buffer

    def release_pinned(self) -> None:
        """Says that the copy from the buffer held, if there is one, has been queued."""
        slot, self._held = self._held, None
        if slot is not None:
            slot.copied.record(slot.stream)
            slot.pool.released.append(slot)

    def take_pageable(self, size_bytes: int) -> torch.Tensor:
        """The driver has read pageable memory when the copy call returns, so one buffer serves."""
        if self._pageable is None or self._pageable.nbytes < size_bytes:
            self._pageable = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        return self._pageable

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release_pinned()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.buffers = ThreadBuffers()


this_thread = _PerThread()
_pools: dict[tuple[int, int], _Pool] = {}
_pools_lock = threading.Lock()


def _find_pool(device_index: int, size_bytes: int) -> _Pool:
    # torch rounds pinned allocations up to a power of two in any case.
    slot_bytes = max(_FLASHINFER_STAGING_BYTES, 1 << (size_bytes - 1).bit_length())
    with _pools_lock:
        pool = _pools.get((device_index, slot_bytes)) or _Pool(slot_bytes)
        _pools[device_index, slot_bytes] = _pools[device_index, size_bytes] = pool
    return pool
