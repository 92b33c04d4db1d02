"""Routes: how a call of a given shape is carried out. All ranks choose alike without talking."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from fiar.capacity.buffer import STRATEGIES, Capacity
from fiar.capacity.layouts import Strategy
from fiar.capacity.units import MIB, dtype_name, element_bytes, format_bytes, whole_number

DEFAULT_CUTOFF_BYTES = 128 * MIB
MAX_CHUNKS = 16
COLLECTIVE = "collective"


class Launch(NamedTuple):
    """One kernel launch, over the rows `rows` of the call."""

    rows: slice
    strategy: Strategy


@dataclass(frozen=True)
class Route:
    """Where a call goes and why. The fallback and a call of no tokens have no launches."""

    backend: str
    reason: str
    launches: tuple[Launch, ...] = ()

    @property
    def strategy(self) -> Strategy | None:
        """The strategy of the first launch, which is the largest."""
        return self.launches[0].strategy if self.launches else None

    @property
    def chunks(self) -> int:
        """The number of pieces that the rows are sent in: 1 unless the call is split."""
        return max(len(self.launches), 1)

    @property
    def kind(self) -> str:
        """'oneshot', 'twoshot', 'chunked', 'collective' or 'empty': the keys of `stats()`."""
        if self.chunks > 1:
            return "chunked"
        return self.strategy or (COLLECTIVE if self.backend == COLLECTIVE else "empty")


ROUTE_KINDS = (*STRATEGIES, "chunked", COLLECTIVE, "empty")


@dataclass(frozen=True)
class Router:
    """Chooses routes for one workspace. With no `capacity`, every call takes the fallback.

    `cutoff_bytes` and `max_chunks` may be None for no limit.
    """

    capacity: Capacity | None
    cutoff_bytes: int | None = DEFAULT_CUTOFF_BYTES
    max_chunks: int | None = MAX_CHUNKS

    def route(self, tokens: int, hidden: int, dtype: object) -> Route:
        tokens, hidden = whole_number("tokens", tokens, 0), whole_number("hidden", hidden)
        dtype, capacity = dtype_name(dtype), self.capacity
        if capacity is None:
            return Route(COLLECTIVE, "the backend has no workspace")
        backend = capacity.layout.backend
        if tokens == 0:
            return Route(backend, "there is nothing to send")
        if self.cutoff_bytes is not None and tokens > self._cutoff_tokens(hidden, dtype):
            return Route(COLLECTIVE, f"past the cutoff of {format_bytes(self.cutoff_bytes)}")
        if strategy := capacity.strategy(tokens, hidden, dtype):
            preferred = capacity.preferred(tokens, hidden, dtype)
            reason = "fits" if strategy == preferred else f"{preferred} does not fit"
            return Route(backend, reason, (Launch(slice(0, tokens), strategy),))
        usable = capacity.usable_tokens(hidden, dtype)
        if usable == 0:
            return Route(COLLECTIVE, f"the workspace takes no {dtype} row of hidden size {hidden}")
        chunks = -(-tokens // usable)
        if self.max_chunks is not None and chunks > self.max_chunks:
            return Route(COLLECTIVE, f"more than {self.max_chunks} chunks of {usable} tokens")
        launches = []
        for start, stop in pairwise(-(-tokens * index // chunks) for index in range(chunks + 1)):
            strategy = capacity.strategy(stop - start, hidden, dtype)
            assert strategy, "every count up to usable_tokens fits"
            launches.append(Launch(slice(start, stop), strategy))
        return Route(backend, f"one launch takes at most {usable} tokens", tuple(launches))

    def spans(self, hidden: int, dtype: object, max_tokens: int) -> list[tuple[range, Route]]:
        """1 to `max_tokens`, cut wherever the route's kind or reason changes, with the route of
        each span's last count."""
        cuts = {1, max_tokens + 1}
        if self.capacity is not None:
            fitting = [self.capacity.tokens(strategy, hidden, dtype) for strategy in STRATEGIES]
            cuts |= {edge for span in fitting for edge in (span.start, span.stop)}
            cuts.add(self.capacity.crossover_tokens(hidden, dtype) + 1)
            cuts.add(self.capacity.usable_tokens(hidden, dtype) * (self.max_chunks or 0) + 1)
            cuts.add(self._cutoff_tokens(hidden, dtype) + 1)
        spans: list[tuple[range, Route]] = []
        for start, stop in pairwise(sorted(cut for cut in cuts if 1 <= cut <= max_tokens + 1)):
            route, first = self.route(stop - 1, hidden, dtype), start
            if spans and (spans[-1][1].kind, spans[-1][1].reason) == (route.kind, route.reason):
                first = spans.pop()[0].start
            spans.append((range(first, stop), route))
        return spans

    def _cutoff_tokens(self, hidden: int, dtype: object) -> int:
        return (self.cutoff_bytes or 0) // (hidden * element_bytes(dtype))
