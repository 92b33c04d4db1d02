"""Host buffers for FlashInfer's planner, each safe to overwrite when it is handed out.

The planner fills a buffer and queues its copy in one native call, so an event that says "copied"
can only be recorded afterwards. A thread therefore holds the pinned buffer that it took until it
calls `release_pinned`, takes the next one, or ends.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable

import torch

from fiar.capacity.units import MIB

FLASHINFER_STAGING_BYTES = 8 * MIB
RING_BYTES = 96 * MIB
_MIN_RING_SLOTS = 3


class _Slot:
    """A pinned buffer, and the event that follows its last copy."""

    def __init__(self, ring: "_Ring") -> None:
        self.ring = ring
        self.buffer = torch.empty(ring.slot_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.copied = torch.cuda.Event()
        self.stream: torch.cuda.Stream | None = None


class _Ring:
    """The pinned buffers of one size that all wrappers on one device share."""

    def __init__(self, device_index: int, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self._device_index = device_index
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._lock = threading.Lock()
        # All at once: pinning takes milliseconds, which would stall a host that runs ahead.
        slots = max(_MIN_RING_SLOTS, RING_BYTES // slot_bytes)
        self.released = deque(_Slot(self) for _ in range(slots))

    def take(self) -> _Slot:
        with self._lock:
            if self.released and self.released[0].copied.query():
                slot = self.released.popleft()
            else:
                slot = self._take_when_behind()
        # torch.cuda.current_stream costs several microseconds, a tenth of a small plan.
        handle = torch._C._cuda_getCurrentRawStream(self._device_index)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self._device_index)
        slot.stream = self._streams[handle]
        return slot

    def _take_when_behind(self) -> _Slot:
        waiting = self.released.copy()  # other threads append without the lock
        if not waiting:  # every buffer is held by a thread of its own
            return _Slot(self)
        # Streams advance separately, so the oldest copy need not be the first to finish.
        slot = next((slot for slot in waiting if slot.copied.query()), waiting[0])
        slot.copied.synchronize()
        self.released.remove(slot)
        return slot


class _Hold:
    """The slot that one thread holds."""

    slot: _Slot | None = None

    def release(self) -> None:
        slot, self.slot = self.slot, None
        if slot is not None:
            slot.copied.record(slot.stream)
            slot.ring.released.append(slot)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.hold = _Hold()
        self.pageable: torch.Tensor | None = None


_rings: dict[tuple[int, int], _Ring] = {}
_rings_lock = threading.Lock()
_thread = _PerThread()


def take_pinned(device_index: int, size_bytes: int) -> torch.Tensor:
    """A pinned buffer that no queued copy reads. Waits only if there is none, and for one copy."""
    ring = _rings.get((device_index, size_bytes)) or _find_ring(device_index, size_bytes)
    slot = ring.take()
    hold = _thread.hold
    hold.release()
    hold.slot = slot
    return slot.buffer


def release_pinned() -> None:
    """Says that the copy from this thread's buffer, if it holds one, has been queued."""
    _thread.hold.release()


def take_pageable(size_bytes: int) -> torch.Tensor:
    """The driver has read pageable memory when the copy call returns, so one buffer serves all."""
    buffer = _thread.pageable
    if buffer is None or buffer.nbytes < size_bytes:
        buffer = _thread.pageable = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
    return buffer


def _find_ring(device_index: int, size_bytes: int) -> _Ring:
    # torch rounds pinned allocations up to a power of two in any case.
    slot_bytes = max(FLASHINFER_STAGING_BYTES, 1 << (size_bytes - 1).bit_length())
    with _rings_lock:
        ring = _rings.get((device_index, slot_bytes)) or _Ring(device_index, slot_bytes)
        _rings[device_index, slot_bytes] = _rings[device_index, size_bytes] = ring
    return ring
