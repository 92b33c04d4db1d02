"""Keeps a workspace for as long as a CUDA graph that has captured calls on it exists.

Each such graph owns a CUDA user object, whose destructor posts a semaphore. Freeing GPU memory
would break a capture that is under way, so it is left to the next `collect`, and to no thread.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from fiar.distributed.fabric import call_driver

_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1  # the driver's flags
_DESTRUCTOR_DELAY_S = 0.02  # the driver runs destructors on a thread of its own
_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype = c_void_p
_SEM_POST = ctypes.cast(_LIBC.sem_post, c_void_p).value
_SEMAPHORE_BYTES = 64  # sem_t takes 32


@dataclass
class _Graphs:
    """Those of one owner."""

    destroyed: c_void_p  # a semaphore, outside Python's heap since it may be posted during exit
    captures: set[int] = field(default_factory=set)
    alive: int = 0
    free: Callable[[], None] = lambda: None


_lock = threading.RLock()
_graphs_of: dict[object, _Graphs] = {}


def capture_id(stream_handle: int) -> int:
    """0 if the stream is not capturing."""
    return _capture(stream_handle)[0]


def retain(owner: object, stream_handle: int) -> None:
    """Keeps `owner` alive while the graph that the stream is capturing is."""
    number, graph = _capture(stream_handle)
    with _lock:
        if owner not in _graphs_of:
            _graphs_of[owner] = _Graphs(c_void_p(_LIBC.malloc(_SEMAPHORE_BYTES)))
            _LIBC.sem_init(_graphs_of[owner].destroyed, 0, 0)
        graphs = _graphs_of[owner]
        if number not in graphs.captures:
            destructor = graphs.destroyed.value, _SEM_POST
            token = call_driver("cuUserObjectCreate", *destructor, 1, _NO_DESTRUCTOR_SYNC)
            call_driver("cuGraphRetainUserObject", graph, token, 1, _MOVE_REFERENCE)
            graphs.captures.add(number)
            graphs.alive += 1


def free_after_graphs(owner: object, free: Callable[[], None]) -> bool:
    """Calls `free` now, or else in the first `collect` that finds no graph, and says if now."""
    with _lock:
        if owner in _graphs_of:
            _graphs_of[owner].free = free
            time.sleep(_DESTRUCTOR_DELAY_S)
        else:
            free()
        collect()
        return owner not in _graphs_of


def collect() -> None:
    """Lets go of the owners whose graphs have all been destroyed."""
    with _lock:
        for owner, graphs in list(_graphs_of.items()):
            while _LIBC.sem_trywait(graphs.destroyed) == 0:
                graphs.alive -= 1
            if graphs.alive == 0:
                del _graphs_of[owner]
                _LIBC.free(graphs.destroyed)
                graphs.free()


def _capture(stream_handle: int) -> tuple[int, Any]:
    status, number, graph, *_ = call_driver("cuStreamGetCaptureInfo", stream_handle)
    return int(number) if status else 0, graph
