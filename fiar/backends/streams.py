"""CUDA streams and graph capture."""

import ctypes
import gc
from collections.abc import Callable
from contextlib import ExitStack

import torch

from fiar.backends import graphs
from fiar.errors import UsageError

_CALLS_TO_SETTLE = 64


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def capture(
    body: Callable[[], object], stream: torch.cuda.Stream | None = None
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream or torch.cuda.Stream()), ExitStack() as on_exit:
        if gc.isenabled():  # freeing another graph would invalidate the capture
            gc.disable()
            on_exit.callback(gc.enable)
        # torch.cuda.graph would also empty the allocator's cache. Other threads may go on.
        graph.capture_begin(capture_error_mode="thread_local")
        on_exit.callback(graph.capture_end)
        body()
    return graph


class StreamOrder:
    """Keeps the launches of one AllReduce in the order of the calls, on any streams.

    A call on another stream waits for an event that follows the last call. In a capture that event
    is free. Outside one it costs host time, and stands between kernels that PDL would overlap, so
    it is left out once calls have settled on a stream. The next switch waits for all its work.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._last = torch.cuda.current_stream(device)
        self._last_handle = ctypes.c_int64(self._last.cuda_stream)
        self.last_handle_address = ctypes.addressof(self._last_handle)  # for native code
        self._event, self._events_left = torch.cuda.Event(), _CALLS_TO_SETTLE
        self._event_capture: int | None = None  # 0 outside a capture; None after a later launch

    def enter(self) -> int:
        """The current stream's handle, once that stream is behind the previous launch."""
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        if handle != self._last_handle.value:
            self._switch(torch.cuda.current_stream(self._index))
        self._event_capture = None
        return handle

    def leave(self, backend: object) -> None:
        """Follows a call. If that was captured, `backend` lives as long as the graph."""
        is_captured = torch._C._cuda_isCurrentStreamCapturing()
        if not (is_captured or self._events_left):
            self._event_capture = None
            return
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        if handle != self._last_handle.value:
            return  # the call launched nothing
        if is_captured:
            graphs.retain(backend, handle)
        else:
            self._events_left -= 1
        self._event.record(self._last)
        self._event_capture = graphs.capture_id(handle) if is_captured else 0

    def _switch(self, stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(self._last):
            last_is_capturing = is_capturing()
        if last_is_capturing and not is_capturing():
            raise UsageError(
                "stream: a call outside a capture, while another stream is capturing this object"
            )
        # A capture cannot wait for work outside it. Whoever replays the graph orders the replay.
        current = graphs.capture_id(stream.cuda_stream) if is_capturing() else 0
        is_first_in_capture = current and self._event_capture is not None
        if self._event_capture == current:
            stream.wait_event(self._event)
        elif last_is_capturing == is_capturing() and not is_first_in_capture:
            stream.wait_stream(self._last)
        self._last, self._last_handle.value = stream, stream.cuda_stream
        self._events_left = _CALLS_TO_SETTLE
