"""reduce_scatter and all_gather, on every route."""

import itertools
import math

import pytest
import torch

import fiar
from fiar import quant
from fiar.patterns.halves import as_bytes
from tests.patterns.inputs import assert_same_bits
from tests.support.ranks import run_ranks, run_threads
from tests.support.reference import DTYPES, EPS, Problem

ANY_DTYPES = (torch.int32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8, torch.complex128)
SIZES = [(5,), (4, 1024), (3, 1, 7), (2, 0), (1, 1)]
OPTIONS = {"cutoff_bytes": "6MiB", "timeout_s": 120}


def shard(rank, size, dtype, device):
    """Random bits, among which the sentinel and its stand-in are common."""
    generator, count = torch.Generator().manual_seed(rank), math.prod(size) * dtype.itemsize
    words = torch.randint(-(2**31), 2**31, (count // 4 + 4,), generator=generator).int()
    words[rank::11], words[3::13], words[20:28] = -1, -2, -1
    return words.view(torch.uint8)[:count].to(device).view(dtype).view(size)


def assert_gathers(ar, size, dtype, dim, arrange=lambda x: x):
    shards = [arrange(shard(rank, size, dtype, ar.device)) for rank in range(ar.world_size)]
    joined = ar.all_gather(shards[ar.rank], dim)
    assert joined.dtype == dtype and joined.is_contiguous()
    assert torch.equal(as_bytes(joined), torch.cat([*map(as_bytes, shards)], dim % len(size)))


def gathers(ar):
    for size, dtype in zip(SIZES * 2, itertools.cycle(ANY_DTYPES[::-1] + ANY_DTYPES)):
        for dim in range(-1, len(size) - 1):
            assert_gathers(ar, size, dtype, dim)
    for arrange in torch.t, torch.conj, lambda x: x[:, 1:]:
        assert_gathers(ar, (3, 9), torch.complex64, 1, arrange)
    assert_gathers(ar, (9,), torch.int32, 0, lambda x: x[1:])  # misaligned
    for width, dim in (20_000, 0), (20_000, 1), (20_001, 1), (120_000, 1):
        assert_gathers(ar, (7, width), torch.int32, dim)


def scatters(ar, exact):
    ranks = ar.world_size
    shapes = [(1, 1024), (3, 101), (0, 1024), (400, 1024), (1600, 1024)]
    for (tokens, hidden), dtype in zip(shapes, itertools.cycle(DTYPES)):
        whole = Problem.make(ranks, ranks * tokens, hidden, dtype)
        rows = slice(ar.rank * tokens, (ar.rank + 1) * tokens)
        share = Problem(whole.inputs[:, rows], whole.residual[rows], whole.weight)
        x, residual, weight = (
            tensor.to(ar.device) for tensor in (whole.inputs[ar.rank], share.residual, share.weight)
        )
        share.assert_sum(ar.reduce_scatter(x), exact and tokens < 1600)
        normed, added = ar.reduce_scatter_rmsnorm(x.T.contiguous().T, weight, residual, EPS)
        share.assert_fused(normed, added, exact and tokens < 1600)
        if tokens and hidden == 1024:
            quantiser = quant.FP8Group(layout="column")
            result = ar.reduce_scatter_rmsnorm_quant(x, weight, quantiser, residual, EPS)
            for actual, expected in zip(
                result[:3], [*quantiser.reference(normed), added], strict=True
            ):
                assert_same_bits(actual, expected)
    x = torch.ones(2 * ranks, 3, 64, device=ar.device)
    assert torch.equal(ar.reduce_scatter(x), x[:2] * ranks)


def layer(ar, x, weight):
    normed, added = ar.reduce_scatter_rmsnorm(x, weight)
    return ar.all_gather(normed), ar.all_gather(added > 0, -1), ar.reduce_scatter(x)


def compiled_and_replayed(ar, **options):
    weight = torch.ones(1024, dtype=torch.bfloat16, device=ar.device)
    compiled = torch.compile(layer, fullgraph=True, **options)
    for tokens in 2, 3:
        x = Problem.make(1, tokens * ar.world_size, 1024, weight.dtype, ar.rank).inputs[0]
        x = x.to(ar.device)
        assert all(map(torch.equal, compiled(ar, x, weight), layer(ar, x, weight)))
    if ar.backend == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = layer(ar, x, weight)
        for _ in range(3):
            x.add_(1)
            graph.replay()
            assert all(map(torch.equal, replayed, layer(ar, x, weight)))


def both_halves(group, device, backend):
    demand = fiar.Demand(1024, 128)
    with fiar.AllReduce(group, demand, device=device, backend=backend, **OPTIONS) as ar:
        gathers(ar)
        scatters(ar, exact=backend != "collective")
        if backend == "cuda":
            compiled_and_replayed(ar, backend="aot_eager")
        assert ar.stats()["collective"] > ar.stats("all_gather")["collective"]
        assert ar.route(7, 120_000, torch.int32, "all_gather").kind == "collective"
        counts = [ar.stats(name) for name in ("all_reduce", "reduce_scatter", "all_gather")]
    if backend != "collective":
        for other in fiar.AllReduce.all_gather, fiar.AllReduce.reduce_scatter:
            with (
                pytest.raises(
                    fiar.PeerError, match=rf"different call \(rank 0: {other.__name__} of"
                ),
                fiar.AllReduce(group, demand, device=device, backend=backend, **OPTIONS) as ar,
            ):
                x = torch.ones(6, 1024, dtype=torch.bfloat16, device=device)
                (other if ar.rank == 0 else fiar.AllReduce.all_reduce)(ar, x)
    return [{kind for kind, count in by_kind.items() if count} for by_kind in counts]


@pytest.mark.parametrize(
    ("device", "backend", "ranks"),
    [
        ("cpu", "host", 2),
        ("cpu", "host", 3),
        ("cpu", "collective", 2),
        pytest.param("cuda", "cuda", 2, marks=pytest.mark.gpu),
        pytest.param("cuda", "collective", 1, marks=pytest.mark.gpu),
    ],
)
def test_both_halves(device, backend, ranks):
    kinds = {"collective"} | ({"oneshot", "chunked", "empty"} if backend != "collective" else set())
    assert run_ranks(ranks, both_halves, device, backend, device=device)[0] == [set(), kinds, kinds]


def with_inductor(group):
    with fiar.AllReduce(group, fiar.Demand(1024, 8), device="cpu") as ar:
        compiled_and_replayed(ar, dynamic=True)


@pytest.mark.extended
def test_both_halves_compile_with_dynamic_shapes():
    run_ranks(2, with_inductor)


def test_bad_arguments_are_named_and_send_nothing():
    def rank(group):
        with fiar.AllReduce(group, fiar.Demand(64, 4), device="cpu") as ar:
            x = torch.ones(4, 64)
            for message, attempt in [
                (r"\[3, 64\].* divide among 2 ranks", lambda: ar.reduce_scatter(x[:3])),
                (r"\[64\]; it must be \[rows", lambda: ar.reduce_scatter(x[0])),
                ("^x has dtype", lambda: ar.reduce_scatter(x.int())),
                (r"^residual .* be \[2, 64\]", lambda: ar.reduce_scatter_rmsnorm(x, x[0], x)),
                ("^dim must be one of the 2", lambda: ar.all_gather(x, 2)),
                ("^dim must be one of the 0", lambda: ar.all_gather(x[0, 0])),
                ("^x must be a dense", lambda: ar.all_gather(x.to_sparse())),
                ("^x must be a dense", lambda: ar.all_gather([1])),
                ("^x is on device meta", lambda: ar.all_gather(x.to("meta"))),
                ("requires grad", lambda: ar.all_gather(x.clone().requires_grad_())),
                ("requires grad", lambda: ar.all_gather(x.double().requires_grad_())),
                ("^collective must be", lambda: ar.stats("broadcast")),
            ]:
                with pytest.raises(fiar.UsageError, match=message):
                    attempt()
            assert not any(ar.stats().values())

    run_threads(2, rank)
