"""CUDA streams and graph capture."""

import ctypes

import torch

from fiar.errors import UsageError


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class StreamOrder:
    """Keeps the launches on one workspace in the order of the calls, on any streams."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._last = torch.cuda.current_stream(device)
        self._last_handle = ctypes.c_int64(self._last.cuda_stream)
        self.last_handle_address = ctypes.addressof(self._last_handle)  # for native code

    def enter(self) -> int:
        """The current stream's handle, once that stream is behind the previous launch."""
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        if handle != self._last_handle.value:
            self._switch(torch.cuda.current_stream(self._index))
        return handle

    def _switch(self, stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(self._last):
            last_is_capturing = is_capturing()
        if last_is_capturing and not is_capturing():
            raise UsageError("stream: an eager call, while another stream is capturing this object")
        # A capture cannot wait for work outside it. Whoever replays the graph orders the replay.
        if last_is_capturing == is_capturing():
            stream.wait_stream(self._last)
        self._last, self._last_handle.value = stream, stream.cuda_stream
