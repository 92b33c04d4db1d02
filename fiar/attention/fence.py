"""For callers that reuse pinned inputs of their own, which no staging guard can protect."""

import threading

import torch

from fiar.errors import UsageError


class Fence:
    """Orders writes to reused pinned tensors after the copies that last read them.

        with fence:
            pinned_indptr[:] = ...
            wrapper.plan(pinned_indptr, ...)

    Entering waits for the copies that the previous block queued on the current stream of `device`,
    and for nothing queued after them. Alternate between two sets of tensors, each with its own
    fence, to let the host run a step further ahead.
    """

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        self._device = device
        self._copied: torch.cuda.Event | None = None
        self._in_use = threading.Lock()

    def __enter__(self) -> "Fence":
        if torch.cuda.is_current_stream_capturing():
            raise UsageError("a Fence cannot be entered during CUDA graph capture")
        if not self._in_use.acquire(blocking=False):
            raise UsageError("this Fence is already entered: its tensors have one writer at a time")
        try:
            if self._copied is not None:
                self._copied.synchronize()
        except BaseException:
            self._in_use.release()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:  # also after an error, since the block may have queued copies before it
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(self._device))
        finally:
            self._in_use.release()
