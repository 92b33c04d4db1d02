"""Counts an engine's calls on the host, those that CUDA graphs replay included."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import wrapt

from fiar.backends.base import Backend


class CallKind(NamedTuple):
    hidden: int
    pattern: str
    backend: str
    route: str  # empty, and `hidden` 0, for a call that was left to the engine
    fallback: str = ""  # why it was not one launch of a kernel


@dataclass
class _Tally:
    """The calls of one graph, or all that are made outside graphs."""

    runs: int = 0
    calls: Counter[CallKind] = field(default_factory=Counter)
    input_bytes: Counter[CallKind] = field(default_factory=Counter)


class Traffic:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._direct = _Tally(runs=1)
        self._captured: list[_Tally] = []
        self.added = 0  # which tells a caller whether something beneath it has counted a call

    def add(self, kind: CallKind, input_bytes: int) -> None:
        """A call that is being captured counts each time that its graph is replayed."""
        tally = _capturing[-1][self] if _capturing else self._direct
        if _capturing and not tally.calls:
            self._captured.append(tally)
        self.added += 1
        tally.calls[kind] += 1
        tally.input_bytes[kind] += input_bytes

    def calls_made(self) -> Counter[CallKind]:
        """Those of a graph count once, however often it is replayed."""
        return sum((tally.calls for tally in self._captured), self._direct.calls.copy())

    def totals(self) -> list[dict[str, Any]]:
        """What has run, by backend, pattern and reason for a fallback."""
        totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        for tally in self._direct, *self._captured:
            for kind, calls in tally.calls.items():
                totals[kind.backend, kind.pattern, kind.fallback].update(
                    calls=tally.runs * calls,
                    replayed=0 if tally is self._direct else tally.runs * calls,
                    bytes=tally.runs * tally.input_bytes[kind],
                )
        return [
            {"backend": backend, "pattern": pattern, "fallback": fallback, **counts}
            for (backend, pattern, fallback), counts in sorted(totals.items())
        ]

    def _count_replay(self, tally: _Tally) -> None:
        tally.runs += 1
        for kind, calls in tally.calls.items():
            if backend := self._backends.get(kind.backend):
                backend.count_replay(calls)


_Recording = dict[Traffic, _Tally]
# Not a thread's own: an engine may make one graph's calls from several.
_capturing: list[_Recording] = []
_recordings: "weakref.WeakKeyDictionary[Any, _Recording]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_graphs(graph_class: type = torch.cuda.CUDAGraph) -> None:
    """Engines capture in many places, and torch before 2.14 has no hooks for it."""
    for name, hook in ("capture_begin", _begin), ("capture_end", _end), ("replay", _replay):
        wrapt.wrap_function_wrapper(graph_class, name, hook)


def _begin(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    _recordings[graph] = defaultdict(_Tally)
    _capturing.append(_recordings[graph])


def _end(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
    _capturing[:] = [each for each in _capturing if each is not _recordings.get(graph)]
    original(*args, **kwargs)


def _replay(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
    for traffic, tally in _recordings.get(graph, {}).items():
        traffic._count_replay(tally)
    original(*args, **kwargs)
