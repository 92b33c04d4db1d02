"""The CUDA graphs that vLLM captures for one forward pass: the target's, or a drafter's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from fiar.capacity.units import round_up
from fiar.errors import UsageError

Sizes = tuple[int, ...]

_SHARED_GRID_MAX_TOKENS = 512
_SM100_MAX_TOKENS = 8192
_SHARED_GRID = (1, 2, 4, *range(8, 256, 8), *range(256, _SHARED_GRID_MAX_TOKENS + 1, 16))
# For each `cudagraph_mode`: the kind of graph that takes any batch, and whether uniform decode
# batches have FULL graphs of their own.
GRAPH_MODES = {
    "FULL_AND_PIECEWISE": ("PIECEWISE", True),
    "FULL_DECODE_ONLY": ("EAGER", True),
    "FULL": ("FULL", False),
    "PIECEWISE": ("PIECEWISE", False),
    "NONE": ("EAGER", False),
}
ROLES = ("target", "eagle", "standalone", "draft_step", "dflash", "dspark")
_DECODE_ONLY_ROLES = ("draft_step", "dflash", "dspark")
_ROLES_WITH_DRAFT_STEPS = ("eagle", "standalone", "draft_step")


@dataclass(frozen=True)
class BatchLimits:
    """The scheduler's limits, and the tokens that each request has in a decode step."""

    requests: int
    tokens: int
    query_len: int

    @property
    def shared_grid_tokens(self) -> int:
        return min(2 * self.requests * self.query_len, _SHARED_GRID_MAX_TOKENS, self.tokens)


@dataclass(frozen=True)
class SplitSizes:
    """vLLM 0.35 counts prefill graphs in tokens and decode graphs in requests."""

    prefill_tokens: Sizes
    decode_requests: Sizes
    decode_budget_tokens: int


def up_to(limit: int, sizes: Iterable[int]) -> Sizes:
    return tuple(sorted({size for size in sizes if size <= limit}))


def shared_sizes_027(limits: BatchLimits) -> Sizes:
    """One list of token counts for all graphs."""
    return up_to(limits.shared_grid_tokens, [*_SHARED_GRID, limits.tokens])


def capped_sizes(max_size: int, batch_tokens: int) -> Sizes:
    """The one list that vLLM makes of `max_cudagraph_capture_size`."""
    last = min(max_size, batch_tokens)
    return up_to(last, [*_SHARED_GRID, *range(_SHARED_GRID_MAX_TOKENS, last + 1, 16), batch_tokens])


def rounded_to_requests(sizes: Sizes, query_len: int) -> Sizes:
    """The V1 runner makes every size a whole number of requests, without raising the largest."""
    if not sizes:
        return ()
    if query_len > sizes[-1]:
        raise UsageError(f"no capture size holds a request of {query_len} tokens")
    return up_to(sizes[-1], (round_up(size, query_len) for size in sizes)) or (query_len,)


def split_shared_sizes(limits: BatchLimits, sizes: Sizes) -> SplitSizes:
    """What 0.35 makes of one list of token counts."""
    whole = up_to(max(sizes, default=0), (round_up(size, limits.query_len) for size in sizes))
    requests = {min(tokens // limits.query_len, limits.requests) for tokens in whole}
    return SplitSizes(sizes, tuple(sorted(requests)), limits.tokens)


def default_sizes_035(limits: BatchLimits, capability_major: int) -> SplitSizes:
    if capability_major == 10:
        budget = min(_SM100_MAX_TOKENS, limits.tokens)
        return SplitSizes(prefill_grid(budget), request_grid(limits.requests), budget)
    requests = [limits.requests]
    if limits.query_len > 1:
        requests += up_to(limits.requests, _SHARED_GRID)
    decode = up_to(limits.shared_grid_tokens, (count * limits.query_len for count in requests))
    return split_shared_sizes(limits, tuple(sorted({*shared_sizes_027(limits), *decode})))


def prefill_grid(max_tokens: int) -> Sizes:
    return _widening_grid(max_tokens, lambda n: min(n, max(8, n / 4), 0.07 * max(n, 4096)))


def request_grid(max_requests: int) -> Sizes:
    return _widening_grid(max_requests, lambda n: 0.65 * n ** (2 / 3))


def decode_graph_tokens(requests: Sizes, query_len: int, max_requests: int, budget: int) -> Sizes:
    """Token counts of 0.35's decode graphs. A size past a limit is captured at the limit."""
    limit = min(max_requests, budget // query_len)
    return tuple(sorted({min(count, limit) * query_len for count in requests} - {0}))


def _widening_grid(last: int, spacing: Callable[[int], float]) -> Sizes:
    """From 1 to `last`, on multiples of `spacing(size)` rounded down to a power of two."""
    sizes = [1]
    while sizes[-1] < last:
        step = 1 << (max(int(spacing(sizes[-1])), 1).bit_length() - 1)
        sizes.append(min(round_up(sizes[-1] + 1, step), last))
    return tuple(sizes)


@dataclass(frozen=True)
class Graphs:
    """Token counts of the graphs for uniform decode batches, and of those for any batch."""

    decode_tokens: Sizes
    mixed_tokens: Sizes
    mixed_mode: str


def role_query_len(role: str, speculative_tokens: int) -> int:
    """Rows that one request has in this pass, before padding."""
    lengths = {"standalone": speculative_tokens + 2, "dspark": speculative_tokens, "draft_step": 1}
    return lengths.get(role, speculative_tokens + 1)


def graphs_027_v1(limits: BatchLimits, sizes: Sizes, graph_mode: str, role: str) -> Graphs:
    if "FULL" in graph_mode:
        sizes = rounded_to_requests(sizes, limits.query_len)
    if role != "target":  # V1's drafters run piecewise or not at all
        graph_mode = "NONE" if GRAPH_MODES[graph_mode][0] == "EAGER" else "PIECEWISE"
    return _select(graph_mode, up_to(limits.requests * limits.query_len, sizes), sizes)


def graphs_027_v2(limits: BatchLimits, sizes: Sizes, graph_mode: str, role: str) -> Graphs:
    query_len = role_query_len(role, limits.query_len - 1)
    largest = min(limits.requests * query_len, max(sizes, default=0))
    decode = up_to(largest, (round_up(size, query_len) for size in sizes))
    return _select(_role_graph_mode(graph_mode, role), decode, sizes)


def graphs_035(
    limits: BatchLimits, sizes: SplitSizes, graph_mode: str, role: str, from_shared_list: bool
) -> Graphs:
    def decode_tokens(requests: Sizes, query_len: int, budget: int) -> Sizes:
        return decode_graph_tokens(requests, query_len, limits.requests, budget)

    step_requests: Sizes = ()
    if role in _ROLES_WITH_DRAFT_STEPS and limits.query_len > 2 and sizes.decode_requests:
        step_requests = request_grid(limits.requests)

    # Attention backends size their buffers by the largest graph in the config, and no pass may
    # capture a larger one.
    budget = sizes.decode_budget_tokens
    recorded = decode_tokens(sizes.decode_requests, limits.query_len, budget)
    recorded += decode_tokens(step_requests, 1, budget)
    if from_shared_list or GRAPH_MODES[graph_mode][0] != "EAGER":
        recorded += sizes.prefill_tokens
    budget = min(budget, max(recorded, default=0))

    if role == "draft_step":
        sizes = replace(sizes, decode_requests=step_requests)
    query_len = role_query_len(role, limits.query_len - 1)
    decode = decode_tokens(sizes.decode_requests, query_len, budget)
    return _select(_role_graph_mode(graph_mode, role), decode, sizes.prefill_tokens)


def _role_graph_mode(graph_mode: str, role: str) -> str:
    if role not in _DECODE_ONLY_ROLES:
        return graph_mode
    return "FULL_DECODE_ONLY" if "FULL" in graph_mode else "NONE"


def _select(graph_mode: str, decode_tokens: Sizes, mixed_tokens: Sizes) -> Graphs:
    mixed_mode, has_decode_graphs = GRAPH_MODES[graph_mode]
    return Graphs(
        decode_tokens if has_decode_graphs else (),
        mixed_tokens if mixed_mode != "EAGER" else (),
        mixed_mode,
    )
