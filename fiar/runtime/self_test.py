"""The test that a backend must pass before it serves."""

import functools
import math
from collections.abc import Iterator

import torch

from fiar.backends.base import Backend
from fiar.backends.collective import Collective
from fiar.capacity import Launch, Route
from fiar.capacity.buffer import STRATEGIES
from fiar.errors import SetupError
from fiar.patterns.halves import Joined, Shard, Shares
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input, Sum
from fiar.patterns.rmsnorm import RmsNorm
from fiar.runtime.call import PreparedCall
from fiar.runtime.halves import route_half
from fiar.runtime.timing import halves_of

_MANY_TOKENS = 300  # more rows of a wide model than a GPU holds at once, which takes other kernels


def self_test(backend: Backend, collective: Collective) -> None:
    for shape, route in _trials(backend):
        _try(backend, collective, shape, route)
    if halves_of(collective):
        _try_halves(backend, collective)


def _trials(backend: Backend) -> Iterator[tuple[Shape, Route]]:
    """The smallest launch of each strategy at each hidden size, and on a GPU one large one."""
    demands = backend.context.settings.demands
    for hidden, name in sorted({(demand.hidden, demand.dtype) for demand in demands}):
        for strategy in STRATEGIES:
            fitting = backend.capacity(name).tokens(strategy, hidden, name)
            counts = [*fitting[:1]]
            is_widest = (hidden, name) == (demands[-1].hidden, demands[-1].dtype)
            if backend.context.device.type == "cuda" and is_widest and strategy == "twoshot":
                counts += fitting[1:_MANY_TOKENS][-1:]
            for tokens in counts:
                route = Route(backend.name, "self-test", (Launch(slice(0, tokens), strategy),))
                yield Shape((tokens, hidden), getattr(torch, name)), route


def _try(backend: Backend, collective: Collective, shape: Shape, route: Route) -> None:
    """Sums of these small integers are exact in any order, so each rank can work them out alone."""
    store_group, device = backend.context.store_group, backend.context.device
    index = torch.arange(math.prod(shape.size), dtype=torch.int32, device="cpu").view(shape.size)

    def part(rank: int) -> torch.Tensor:
        return (index // (rank + 1) + rank) % 3 - 1

    x, residual = (values.to(device, shape.dtype) for values in (part(store_group.rank), index % 2))
    total, normed, residual_out = (torch.empty_like(x) for _ in range(3))
    norm = RmsNorm(x.new_full((shape.hidden,), 2.0), residual)
    # Another input for the second call, so that stale data shows.
    patterns = Pattern(Input(x), Sum()), Pattern(Input(-x), norm)
    calls = [PreparedCall(pattern, route, backend, collective, False) for pattern in patterns]
    store_group.all_gather(None, "the self-test")  # some kernels wait for their peers without limit
    calls[0].run(patterns[0], [total])
    calls[1].run(patterns[1], [normed, residual_out])
    backend.check(wait=True)
    expected = functools.reduce(torch.add, map(part, range(store_group.size))).float()
    added = index % 2 - expected
    scaled = 2 * added * (added.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    if not (
        torch.equal(total.float().cpu(), expected)
        and torch.equal(residual_out.float().cpu(), added)
        and torch.allclose(normed.float().cpu(), scaled, rtol=0.02, atol=0)
    ):
        raise SetupError(
            f"its self-test gave a wrong result ({route.kind}, {shape.tokens}x{shape.hidden}, "
            f"{shape.dtype})"
        )


def _try_halves(backend: Backend, collective: Collective) -> None:
    """For an engine that would hand them over. This also compiles them before it serves."""
    context, demand = backend.context, backend.context.settings.demands[0]
    rank, ranks = context.store_group.rank, context.store_group.size
    index = torch.arange(2 * ranks * 64, dtype=torch.int32, device="cpu").view(2 * ranks, -1)
    shards = [index - peer - 1 for peer in range(ranks)]  # -1 has the bits of the sentinel
    parts = [(shard % 3 - 1).to(getattr(torch, demand.dtype)) for shard in shards]
    share = torch.stack(parts).sum(0).chunk(ranks)[rank]
    for pattern, expected in (
        (Pattern(Shard(shards[rank].to(context.device)), Joined(ranks)), torch.cat(shards, 1)),
        (Pattern(Shares(parts[rank].to(context.device), ranks), Sum()), share),
    ):
        if not (route := route_half(pattern, [backend], context.settings)).launches:
            continue
        call = PreparedCall(pattern, route, backend, collective, False)
        result = torch.empty_like(expected, device=context.device)
        context.store_group.all_gather(None, "the self-test")
        call.run(pattern, [result])
        backend.check(wait=True)
        if not torch.equal(result.cpu(), expected):
            raise SetupError(f"its self-test gave a wrong result ({pattern.collective})")
