"""Counts calls on the host. Replays of CUDA graphs count too, after `watch_graphs`."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import wrapt

from fiar.backends.base import Backend
from fiar.capacity import Route
from fiar.patterns.pattern import Pattern

_OTHER_COLLECTIVES = "all_gather", "reduce_scatter", "gather", "broadcast", "all_to_all"


class CallKind(NamedTuple):
    hidden: int  # 0 where it means nothing
    pattern: str  # an all-reduce's, or the name of another collective
    backend: str
    route: str  # empty for a call that was left to an engine
    fallback: str = ""  # why an all-reduce was not one launch of a kernel

    @classmethod
    def of(cls, pattern: Pattern, route: Route) -> "CallKind":
        shape, name = pattern.shape, pattern.collective
        if name != "all_reduce":
            is_flat = name == "all_gather" and shape.tokens == 1  # its one row is the whole input
            return cls(0 if is_flat else shape.hidden, name, route.backend, route.kind)
        name = pattern.name
        if pattern.quantiser and pattern.keeps_norm:
            first, plus, last = name.rpartition("+")
            name = f"{first}{plus}norm+{last}"
        fallback = route.reason if route.kind in ("chunked", "collective") else ""
        return cls(shape.hidden, name, route.backend, route.kind, fallback)

    @property
    def collective(self) -> str:
        return self.pattern if self.pattern in _OTHER_COLLECTIVES else "all_reduce"


@dataclass
class _Total:
    calls: int = 0
    input_bytes: int = 0


@dataclass
class _Tally:
    """The calls of one graph, or all that are made outside graphs."""

    runs: int = 0
    totals: dict[CallKind, _Total] = field(default_factory=lambda: defaultdict(_Total))


class Traffic:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._direct = _Tally(runs=1)
        self._captured: list[_Tally] = []
        self.added = 0  # which tells a caller whether something beneath it has counted a call

    def add(self, kind: CallKind, input_bytes: int) -> None:
        tally = _capturing[-1][self] if _capturing else self._direct
        if _capturing and not tally.totals:
            self._captured.append(tally)
        total = tally.totals[kind]
        total.calls += 1
        total.input_bytes += input_bytes
        self.added += 1

    def calls_made(self) -> Counter[CallKind]:
        """Those of a graph count once, however often it is replayed."""
        calls: Counter[CallKind] = Counter()
        for tally in self._direct, *self._captured:
            calls.update({kind: total.calls for kind, total in tally.totals.copy().items()})
        return calls

    def totals(self) -> list[dict[str, Any]]:
        """What has run, by backend, pattern and reason for a fallback. Each replay counts."""
        totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        for tally in self._direct, *self._captured:
            for kind, total in tally.totals.items():
                totals[kind.backend, kind.pattern, kind.fallback].update(
                    calls=tally.runs * total.calls,
                    replayed=0 if tally is self._direct else tally.runs * total.calls,
                    bytes=tally.runs * total.input_bytes,
                )
        return [
            {"backend": backend, "pattern": pattern, "fallback": fallback, **counts}
            for (backend, pattern, fallback), counts in sorted(totals.items())
        ]

    def _count_replay(self, tally: _Tally) -> None:
        tally.runs += 1
        for kind, total in tally.totals.items():
            if backend := self._backends.get(kind.backend):
                backend.count_replay(total.calls)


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
    _capturing[:] = [other for other in _capturing if other is not _recordings.get(graph)]
    original(*args, **kwargs)


def _replay(original: Any, graph: Any, args: Any, kwargs: Any) -> None:
    for traffic, tally in _recordings.get(graph, {}).items():
        traffic._count_replay(tally)
    original(*args, **kwargs)
