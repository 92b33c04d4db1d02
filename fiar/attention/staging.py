"""Stops a later `plan()` from overwriting metadata that an earlier one has yet to copy.

FlashInfer's planner writes into one pinned buffer per wrapper and queues its copy to the device.
The guard turns that buffer's attribute into a property which gives each plan a safe buffer. Every
way to plan reads the attribute, `fast_decode_plan` included, and no assignment can undo it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from fiar.attention.staging_buffers import this_thread
from fiar.attention.wrappers import DESTINATIONS, find_wrappers, wrapper_classes
from fiar.errors import UsageError

MODES = ("events", "pageable")
_PLAN_METHODS = ("plan", "begin_forward")
_CAPTURE_REFUSAL = (
    "plan() was called during CUDA graph capture. A graph would replay the copy from a host buffer "
    "that has since been reused: plan before the capture, and again before each replay"
)
_ALL: Any = object()  # not None, which a wrapper that is made lazily may still be
_lock = threading.Lock()


def guard_staging(wrapper: Any = _ALL, *, mode: str = "events") -> dict[str, str]:
    """Guard `wrapper` and the wrappers that it holds or, with no argument, all present and future.

    "events" recycles pinned buffers by CUDA events. "pageable" stages in ordinary memory, whose
    copies can block the host. A mode given for one wrapper outranks the mode given for all.

    Returns, by class name, the mode in force, or "flashinfer" where FlashInfer has its own guard.
    """
    if mode not in MODES:
        raise UsageError(f"mode must be 'events' or 'pageable', not {mode!r:.60}")
    classes = wrapper_classes()
    with _lock:
        if wrapper is _ALL:
            guarded = list(classes)
            for cls in guarded:
                _guard_class(cls, classes[cls], mode)
        else:
            found = list(find_wrappers(wrapper))
            if not found:
                raise UsageError(f"{wrapper!r:.60} is no FlashInfer wrapper, and holds none")
            guarded = [cls for _, cls in found]
            for instance, cls in found:
                _guard_instance(instance, classes[cls], mode)
    return {cls.__name__: mode if classes[cls] else "flashinfer" for cls in guarded}


def _staging_property(destination_name: str) -> property:
    def take(wrapper: Any) -> torch.Tensor:
        # Every plan pays for this, so it skips torch's Python wrapper.
        if torch._C._cuda_isCurrentStreamCapturing():
            raise UsageError(_CAPTURE_REFUSAL)
        # The planner checks its writes against the size of the device buffer alone.
        destination = getattr(wrapper, destination_name)
        if wrapper._fiar_staging_mode == "pageable":
            return this_thread.buffers.take_pageable(destination.nbytes)
        return this_thread.buffers.take_pinned(destination.get_device(), destination.nbytes)

    def drop(wrapper: Any, buffer: torch.Tensor) -> None:
        """The constructor or `reset_workspace_buffer` has just made one that nothing will use."""

    return property(take, drop)


def _guard_class(cls: Any, attributes: tuple[str, ...], mode: str) -> None:
    is_guarded = hasattr(cls, "_fiar_staging_mode")
    cls._fiar_staging_mode = mode
    if is_guarded:
        return
    for name in attributes:
        setattr(cls, name, _staging_property(DESTINATIONS[name]))
    for name in _PLAN_METHODS:
        if hasattr(cls, name):
            setattr(cls, name, _guarded_plan(getattr(cls, name)))


def _guard_instance(wrapper: Any, attributes: tuple[str, ...], mode: str) -> None:
    if not hasattr(wrapper, "_fiar_staging_mode"):
        wrapper.__class__ = _guarded_subclass(wrapper.__class__, attributes)
    wrapper._fiar_staging_mode = mode
    # torch does not know of the planner's copies, and would hand a freed buffer straight out
    # again. So a wrapper that has planned keeps its old one.
    state = vars(wrapper)
    if not any(name.startswith("_plan_info") and state[name] is not None for name in state):
        for name in attributes:
            state.pop(name, None)


@functools.cache
def _guarded_subclass(cls: type, attributes: tuple[str, ...]) -> type:
    subclass = type(cls.__name__, (cls,), {"__doc__": cls.__doc__})
    _guard_class(subclass, attributes, MODES[0])
    return subclass


def _guarded_plan(plan: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plan)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        # Here as well as in the property: by then `plan` has made calls that break the capture.
        if torch.cuda.is_current_stream_capturing():
            raise UsageError(_CAPTURE_REFUSAL)
        return plan(*args, **kwargs)

    return guarded


class Fence:
    """Orders writes to the caller's own pinned tensors after the copies that last read them.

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
