"""Makes one object's calls, one at a time, and stops for good once it may be out of step."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, strided
from torch._C import _increment_version  # its public wrapper takes twice as long
from torch.nn import Parameter

from fiar.backends.streams import StreamOrder
from fiar.errors import FiarError, PeerError, UsageError
from fiar.patterns.pattern import Pattern
from fiar.runtime.call import PreparedCall
from fiar.runtime.tensors import is_wrapper, unwrap
from fiar.runtime.traffic import Traffic

_MAX_CACHED_CALLS = 4096
_REMEDY = "Create a new AllReduce on every rank"
_RUNNERS: "weakref.WeakSet[Runner]" = weakref.WeakSet()


class Runner:
    """`prepare` makes a pattern's PreparedCall, and `release` frees the workspaces. `before_call`
    sees each call before it is sent, and `streams` is told of it afterwards."""

    def __init__(
        self,
        prepare: Callable[[Pattern], PreparedCall],
        release: Callable[[], None],
        traffic: Traffic,
        before_call: Callable[[PreparedCall], None] | None = None,
        streams: StreamOrder | None = None,
    ) -> None:
        self._prepare, self._before_call, self._streams = prepare, before_call, streams
        self._release: Callable[[], None] | None = release
        # Emptied on close, failure and fork, so a hit needs no check for any of them.
        self.calls: dict[Hashable, PreparedCall] = {}
        self.traffic = traffic
        self.closed = False
        self.failure: PeerError | None = None
        self.lock = threading.RLock()  # a signal handler runs on the thread that holds it
        self._is_in_call = self._may_have_sent = self._is_forked = False
        _RUNNERS.add(self)

    def run(
        self, pattern: Pattern, given: Sequence[Any], prefetch: Any = None, key: Hashable = None
    ) -> list[Any]:
        """The outputs: those `given`, and new ones for the rest. `key` names it in `calls`."""
        call = self.look_up(pattern, key)
        prefetch = prefetch if prefetch is None else _read_prefetch(prefetch)
        outputs = call.signature.complete(given)
        inputs = call.signature.inputs_of(pattern)
        written = [output for output in given if output is not None]
        self.attempt(call, (*inputs, *outputs, prefetch), written, pattern)
        return outputs

    def attempt(
        self,
        call: PreparedCall,
        arguments: tuple[Any, ...],
        written: Sequence[Tensor],
        pattern: Pattern | None = None,
    ) -> bool:
        """`arguments` are a kernel's, and `written` those whose version must change.

        Without `pattern`, whose making would double a common call's host time, it is False unless
        the kernel takes them as they are.
        """
        with self.lock:
            if self._is_in_call:
                raise UsageError("this AllReduce is in the middle of a call on this thread")
            try:
                self._is_in_call, self._may_have_sent = True, False
                if self.closed or self.failure:  # since the look-up
                    self.require_usable()
                self._may_have_sent = True
                if not _try_shortcut(call, arguments):
                    self._may_have_sent = False
                    if pattern is not None:
                        outputs = arguments[-1 - len(call.signature.outputs) : -1]
                        begin = partial(self._begin_sending, call)
                        call.run(pattern, outputs, arguments[-1], begin)
                    elif call.shortcut is None and call.signature.check(arguments[:-1]):
                        self._may_have_sent = True
                        call.launch(*arguments)
                    else:
                        return False
                if self._streams:
                    self._streams.leave(call.backend)
            except BaseException as error:
                # A refusal leaves a call whole or unsent, unless it comes between two launches.
                is_refusal = isinstance(error, UsageError) and len(call.route.launches) < 2
                if self._may_have_sent and not is_refusal:
                    self.fail(error)
                raise
            finally:
                self._is_in_call = False
                if self.closed:
                    self.close()
            self.traffic.add(call.counted_as, call.input_bytes)
        _increment_version(written)
        return True

    def is_in_call_on_this_thread(self) -> bool:
        """It never waits for another thread's call."""
        return self._is_in_call and self.lock._is_owned()  # type: ignore[attr-defined]

    def fail(self, error: BaseException) -> None:
        self.failure = (
            error
            if isinstance(error, PeerError)
            else PeerError(f"{error!r:.200} cut it short, so this rank may be out of step")
        )
        self.failure.remedy = self.failure.remedy or _REMEDY
        self.calls.clear()

    def close(self) -> None:
        """From a signal handler, the workspaces are freed once the call beneath it has ended."""
        with self.lock:
            self.closed = True
            self.calls.clear()
            if self._release and not (self._is_in_call or self._is_forked):
                release, self._release = self._release, None
                release()

    def require_usable(self) -> None:
        if self._is_forked:
            raise UsageError(
                "this AllReduce belongs to the process that this one was forked from",
                remedy="Make its calls there",
            )
        if self.closed:
            raise UsageError("this AllReduce is closed")
        if self.failure:
            raise PeerError(
                f"an earlier call failed: {self.failure.args[0]}",
                self.failure.ranks,
                remedy=self.failure.remedy,
            )

    def look_up(self, pattern: Pattern, key: Hashable = None) -> PreparedCall:
        try:
            call = self.calls[pattern.variant]
        except (KeyError, TypeError, RuntimeError):  # the last two are for bad operands
            self.require_usable()
            call = self._prepare(pattern)
            if self._before_call:
                call.shortcut = None
            if len(self.calls) >= _MAX_CACHED_CALLS:
                self.calls.clear()
            with suppress(TypeError, RuntimeError):  # the signature will refuse them
                self.calls[pattern.variant] = call
        if key and call.is_one_kernel and not self._before_call:
            self.calls[key] = call
        return call

    def _begin_sending(self, call: PreparedCall) -> None:
        self._may_have_sent = True
        if self._before_call:
            self._before_call(call)


def _read_prefetch(given: object) -> Tensor | None:
    """A hint that DLPack cannot describe is dropped, or its error would fail the object."""
    if not isinstance(given, Tensor):
        raise UsageError(f"prefetch must be a torch.Tensor, not {type(given).__name__}")
    tensor = unwrap("prefetch", given)
    is_odd = tensor.layout is not strided or tensor.is_meta or tensor.is_nested
    return None if is_odd or tensor.is_quantized else tensor


def _try_shortcut(call: PreparedCall, arguments: tuple[Any, ...]) -> bool:
    if call.shortcut is None:
        return False
    for value in arguments:  # DLPack hides a negation and a wrapper, and takes any array
        if (kind := type(value)) is not Tensor and kind is not Parameter:
            if value is None or kind is float or kind is int:
                continue
            if not isinstance(value, Tensor) or is_wrapper(value):
                return False
        if value.is_neg() or (value.requires_grad and is_grad_enabled()):
            return False
    try:
        return call.shortcut(*arguments)
    except FiarError:
        raise
    except (RuntimeError, BufferError, TypeError):  # a tensor that DLPack cannot describe
        return False


def _disown_all() -> None:
    for runner in _RUNNERS:
        runner._is_forked, runner.lock = True, threading.RLock()
        runner.calls.clear()


os.register_at_fork(after_in_child=_disown_all)
