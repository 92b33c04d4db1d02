"""From a scheduled batch to the padded batch that runs, by vLLM's rules.

Padding comes first: attention metadata is built for the padded batch, and the all-reduce sees the
padded token count under FULL and PIECEWISE graphs alike.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fiar.attention import padding_graphs
from fiar.attention.padding_graphs import GRAPH_MODES, ROLES, BatchLimits, Graphs, Sizes, up_to
from fiar.capacity.units import MAX_COUNT, parse_capability, whole_number
from fiar.errors import UsageError

RULES = ("0.35", "0.27-v1", "0.27-v2")
_MAX_CACHED_SHAPES = 1 << 16


class Batch(NamedTuple):
    """What runs. Only FULL graphs pad requests; `uniform` marks a uniform decode graph."""

    tokens: int
    requests: int
    uniform: bool
    mode: str  # "FULL", "PIECEWISE" or "EAGER"


class _ScheduledBatch(NamedTuple):
    requests: int
    tokens: int
    uniform: bool


class Dispatcher:
    """The padding of one forward pass. The arguments are vLLM's settings of the same names.

    `role` names the pass: "target"; a drafter's first pass ("eagle", also for MTP; "standalone";
    "dflash"; "dspark"); or "draft_step", the later passes of one token per request. `query_len` is
    then the rows that a request has in it. Sizes that are not given are vLLM's defaults for the
    GPU's compute `capability`. `capture_sizes` is `cudagraph_capture_sizes`; 0.35 also takes
    `prefill_token_sizes` and `decode_request_sizes` in its place.
    """

    def __init__(
        self,
        max_num_seqs: int,
        num_speculative_tokens: int = 0,
        *,
        rules: str = "0.35",
        role: str = "target",
        max_num_batched_tokens: int = 8192,
        max_model_len: int | None = None,
        capability: str | float | tuple[int, int] = "10.0",
        cudagraph_mode: str = "FULL_AND_PIECEWISE",
        capture_sizes: Iterable[int] | None = None,
        prefill_token_sizes: Iterable[int] | None = None,
        decode_request_sizes: Iterable[int] | None = None,
    ) -> None:
        self.rules = _choice("rules", rules, RULES)
        self.role = _choice("role", role, ROLES)
        graph_mode = _choice("cudagraph_mode", cudagraph_mode, tuple(GRAPH_MODES))
        drafted = _count("num_speculative_tokens", num_speculative_tokens, minimum=0)
        if self.role != "target" and not drafted:
            raise UsageError(f"role {self.role!r} needs num_speculative_tokens of at least 1")
        self.query_len = padding_graphs.role_query_len(self.role, drafted)
        self._limits = BatchLimits(
            _count("max_num_seqs", max_num_seqs),
            _count("max_num_batched_tokens", max_num_batched_tokens),
            drafted + 1,
        )
        longest = MAX_COUNT if max_model_len is None else _count("max_model_len", max_model_len)
        self._graphs = self._capture(
            graph_mode,
            parse_capability(capability)[0],
            longest,
            _sizes("capture_sizes", capture_sizes, self._limits.tokens),
            _sizes("prefill_token_sizes", prefill_token_sizes, self._limits.tokens),
            _sizes("decode_request_sizes", decode_request_sizes, self._limits.requests),
        )
        self._cache: dict[tuple[int, int, int, bool], Batch] = {}

    @property
    def graph_tokens(self) -> Sizes:
        """The token counts of all graphs of this pass, ascending."""
        return tuple(sorted({*self._graphs.decode_tokens, *self._graphs.mixed_tokens}))

    def dispatch(self, requests: int, tokens: int, query_len: int, prefill: bool = False) -> Batch:
        """Pad a batch whose longest request has `query_len` tokens.

        `prefill` says that it holds a piece of a prompt, which 0.35 keeps out of decode graphs
        even when the shape would fit one.
        """
        key = requests, tokens, query_len, prefill
        try:
            return self._cache[key]
        except (KeyError, TypeError):
            pass
        batch = self._pad(self._shape(*key))
        if len(self._cache) >= _MAX_CACHED_SHAPES:
            self._cache.clear()
        self._cache[key] = batch
        return batch

    def agree(self, batches: Iterable[Sequence[int]]) -> list[Batch]:
        """Each data-parallel rank's batch, from each rank's arguments to `dispatch`.

        All pad to the largest, or all run eager. Every rank that has gathered the same list gets
        the same answer. An idle rank is (0, 0, 0).
        """
        shapes = []
        for rank, batch in enumerate(batches):
            if not hasattr(batch, "__len__") or len(batch) not in (3, 4):
                raise UsageError(f"rank {rank} must give (requests, tokens, query_len)")
            shapes.append(self._shape(*batch))
        alone = [self._pad(shape) for shape in shapes]
        if self.rules == "0.27-v1":  # compares padded counts, and keeps them even when eager
            shapes = [s._replace(tokens=b.tokens) for s, b in zip(shapes, alone, strict=True)]
            uniform = all(batch.uniform for batch in alone)
        else:
            uniform = all(shape.uniform for shape in shapes)
        if any(batch.mode == "EAGER" for batch in alone):
            return [Batch(shape.tokens, shape.requests, False, "EAGER") for shape in shapes]
        largest = max((shape.tokens for shape in shapes), default=0)
        return [self._pad(_ScheduledBatch(shape.requests, largest, uniform)) for shape in shapes]

    def _shape(
        self, requests: Any, tokens: Any, query_len: Any, prefill: Any = False
    ) -> _ScheduledBatch:
        requests = _count("requests", requests, minimum=0)
        tokens = _count("tokens", tokens, minimum=0)
        query_len = _count("query_len", query_len, minimum=0)
        if requests > self._limits.requests:
            raise UsageError(f"{requests} requests exceed max_num_seqs, {self._limits.requests}")
        fewest = max(query_len, 1) + requests - 1 if requests else 0
        if not fewest <= tokens <= requests * query_len:
            raise UsageError(
                f"{requests} requests, the longest of {query_len} tokens, "
                f"cannot add up to {tokens} tokens"
            )
        uniform = query_len == self.query_len and tokens == requests * query_len
        return _ScheduledBatch(requests, tokens, uniform and not (prefill and self.rules == "0.35"))

    def _pad(self, shape: _ScheduledBatch) -> Batch:
        decode = _next_size(self._graphs.decode_tokens, shape.tokens)
        mixed = _next_size(self._graphs.mixed_tokens, shape.tokens)
        if self.rules == "0.27-v2" and decode and mixed:
            # It tries only the graphs of the very next size, whichever kind they are.
            decode, mixed = (size if size == min(decode, mixed) else 0 for size in (decode, mixed))
        if decode and shape.uniform:
            return Batch(decode, decode // self.query_len, True, "FULL")
        if mixed and self._graphs.mixed_mode == "FULL":
            return Batch(mixed, min(mixed, self._limits.requests), False, "FULL")
        return Batch(
            mixed or shape.tokens, shape.requests, False, "PIECEWISE" if mixed else "EAGER"
        )

    def _capture(
        self,
        graph_mode: str,
        capability_major: int,
        max_model_len: int,
        shared: Sizes | None,
        prefill: Sizes | None,
        decode: Sizes | None,
    ) -> Graphs:
        limits = self._limits
        if (prefill, decode) != (None, None) and (shared is not None or self.rules != "0.35"):
            raise UsageError(
                "prefill_token_sizes and decode_request_sizes need rules '0.35', "
                "and take the place of capture_sizes"
            )
        if self.rules != "0.35":
            sizes = padding_graphs.shared_sizes_027(limits) if shared is None else shared
            if self.rules == "0.27-v1":
                return padding_graphs.graphs_027_v1(limits, sizes, graph_mode, self.role)
            return padding_graphs.graphs_027_v2(limits, sizes, graph_mode, self.role)
        if shared is None:
            split = padding_graphs.default_sizes_035(limits, capability_major)
        else:
            split = padding_graphs.split_shared_sizes(limits, shared)
        if prefill is not None:
            split = replace(split, prefill_tokens=prefill)
        if decode is not None:
            split = replace(split, decode_requests=decode)
        graphs = padding_graphs.graphs_035(limits, split, graph_mode, self.role, shared is not None)
        reachable = up_to(limits.requests * max_model_len, graphs.mixed_tokens)
        return replace(graphs, mixed_tokens=reachable)


def _next_size(sizes: Sizes, tokens: int) -> int:
    """The smallest size that holds `tokens`, or 0."""
    index = bisect_left(sizes, tokens)
    return sizes[index] if tokens and index < len(sizes) else 0


def _count(name: str, value: Any, minimum: int = 1) -> int:
    count = whole_number(name, value, minimum)
    if count > MAX_COUNT:
        raise UsageError(f"{name} must be at most {MAX_COUNT}")
    return count


def _sizes(name: str, sizes: Iterable[int] | None, limit: int) -> Sizes | None:
    if sizes is None:
        return None
    if isinstance(sizes, str | bytes) or not isinstance(sizes, Iterable):
        raise UsageError(f"{name} must be a list of integers, not {sizes!r:.60}")
    return up_to(limit, (_count(f"each of {name}", size) for size in sizes))


def _choice(name: str, value: object, choices: Sequence[str]) -> str:
    for choice in choices:
        if choice.lower() == str(value).strip().lower():
            return choice
    raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
