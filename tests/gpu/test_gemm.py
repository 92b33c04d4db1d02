"""The GEMM kernel in every tiling, alone and as the sender among ranks that wait for each other."""

import pytest
import torch

import fiar
from fiar.backends.streams import capture
from fiar.bench.workspaces import bind_call
from fiar.gemm import kernel, tuning
from fiar.gemm.operands import read_operands
from fiar.gemm.tiling import tilings
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input, Product
from fiar.patterns.rmsnorm import RmsNorm
from tests.gemm.problems import FORMATS, draw, error, in_fp64, make_weight, quantised, tolerance
from tests.gpu.memcheck import assert_memcheck_passes
from tests.gpu.streams import is_clean, local_ranks, rank_streams

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


def problem(form, tokens, n, k, dtype=BF16, seed=0):
    weight = make_weight(form, n, k, dtype, "cuda", seed + 1)
    x = quantised(draw(tokens, k, seed=seed, device="cuda").to(dtype), weight)
    bias = draw(n, device="cuda").to(dtype) if tokens % 2 else None
    return read_operands(x, weight, bias), in_fp64(x, weight, bias)


def launched(operands, tiling):
    out = operands.x.new_full(operands.result_size, torch.nan, dtype=operands.dtype)
    kernel.launch(operands, tiling, True, out)
    return out


@pytest.mark.parametrize("tokens", [1, 8, 13, 30, 64])
@pytest.mark.parametrize("form", FORMATS)
def test_every_tiling_matches_fp64(form, tokens):
    dtype = torch.float16 if tokens in (13, 64) and form in ("plain", "channel") else BF16
    odd = (2128, 1152) if form == "block" else (2120, 1168)  # a last block and chunk that are short
    for n, k in odd, (7168, 4096), (768, 8192), (7168, 256), (40000, 384):
        operands, exact = problem(form, tokens, n, k, dtype)
        assert kernel.takes(operands) and tuning.candidates(operands)
        for tiling in tuning.candidates(operands):
            assert error(launched(operands, tiling), exact) <= tolerance(form, dtype), (
                n,
                k,
                tiling,
            )


@pytest.mark.parametrize(
    ("form", "tokens"), [("plain", 1), ("plain", 64), ("block", 8), ("block", 30)]
)
def test_thousands_of_replays_give_the_same_bits(form, tokens):
    operands, _ = problem(form, tokens, 7168, 8192)
    differ = torch.zeros((), dtype=torch.bool, device="cuda")
    for tiling in tuning.candidates(operands):
        first, outs = (
            launched(operands, tiling),
            torch.empty(10, tokens, 7168, device="cuda", dtype=BF16),
        )

        def chain(tiling=tiling, first=first, outs=outs):
            for out in outs:
                kernel.launch(operands, tiling, True, out)
            differ.logical_or_((outs != first).any())

        chain()
        graph = capture(chain)
        for _ in range(200):
            graph.replay()
        assert not differ, tiling


def test_a_weight_that_the_previous_kernel_writes_is_not_read_stale(monkeypatch):
    """That kernel is fiar's own GEMM, which lets the next start long before it stores."""
    monkeypatch.setattr(tuning, "_MARGIN_US", -1e9)
    maker, _ = problem("plain", 64, 4096, 8192)
    x, tiling = draw(4, 4096, device="cuda").to(BF16), tuning.candidates(maker)[0]
    weight = launched(maker, tiling)
    exact, errors = in_fp64(x, weight), {}
    for constant in False, True:
        results = [fiar.linear(x, weight, constant=constant)]

        def chain(constant=constant, results=results):
            kernel.launch(maker, tiling, True, weight.zero_())
            results.append(fiar.linear(x, weight, constant=constant))

        graph = capture(chain)
        graph.replay()
        errors[constant] = error(results[-1], exact)
    assert errors[False] <= tolerance("plain", BF16) < errors[True]  # a broken promise shows


def test_a_capture_neither_times_a_new_shape_nor_decides_it():
    operands, exact = problem("plain", 5, 1032, 2048)
    results, timed = [], len(tuning._timings)
    torch.nn.functional.linear(operands.x, operands.weight, operands.bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(fiar.linear(*operands[:3]))
    graph.replay()
    assert len(tuning._timings) == timed
    results.append(fiar.linear(*operands[:3]))
    assert len(tuning._timings) == timed + 1
    assert all(error(result, exact) <= tolerance("plain", BF16) for result in results)


@pytest.mark.parametrize("form", ["plain", "block"])
def test_it_is_timed_and_replayed_under_inductors_graphs(form):
    weight, x = make_weight(form, 1040, 1024, BF16, "cuda"), draw(3, 1024, device="cuda").to(BF16)
    compiled = torch.compile(fiar.linear, mode="reduce-overhead", fullgraph=True)
    timed = sum(timing is not None for timing in tuning._timings.values())
    for _ in range(4):
        given = quantised(x.normal_(), weight)
        y = compiled(given, weight, constant=True)
        assert error(y, in_fp64(given, weight)) <= tolerance(form, BF16)
    assert sum(timing is not None for timing in tuning._timings.values()) == timed + 1


def test_a_kernel_that_disagrees_with_the_vendor_is_not_used(caplog):
    operands, _ = problem("plain", 2, 1024, 1024)
    other = tuning.Chain(vendor=lambda operands: -tuning.vendor_gemm(operands))
    assert tuning.measure(operands, other) is None
    assert "disagrees" in caplog.text


class Sublayers:
    """GEMM, call and GEMM on each rank's stream. The grids are so small that all fit at once."""

    def __init__(self, local, tokens, strategy):
        self.local, ranks = local, range(len(local.launchers))
        self.before = [problem("plain", tokens, 1024, 512, seed=rank)[0] for rank in ranks]
        norm = RmsNorm(*(draw(*size, device="cuda").to(BF16) for size in ((1024,), (tokens, 1024))))
        self.parts, self.normed, self.added = torch.zeros(
            3, len(ranks), tokens, 1024, dtype=BF16, device="cuda"
        )
        weight = make_weight("plain", 256, 1024, BF16, "cuda")
        self.after = [read_operands(x, weight) for x in self.normed]
        self.y = self.normed.new_zeros(len(ranks), tokens, 256)
        self.tilings = [
            list(tilings(tokens, n, 2 * k, False, 4, False))[-1]
            for n, k in ((1024, 512), (256, 1024))
        ]
        self.norm, plain = norm, Pattern(Input(self.parts[0]), norm)
        self.calls = [bind_call(launcher, plain, strategy) for launcher in local.launchers]

    def launch(self, rank, sends):
        before, prologue = self.before[rank], Input(self.parts[rank])
        if sends:
            prologue = Product(self.parts[rank], kernel.sender(before, self.tilings[0], True))
        else:
            kernel.launch(before, self.tilings[0], True, self.parts[rank])
        self.calls[rank](Pattern(prologue, self.norm), [self.normed[rank], self.added[rank]])
        kernel.launch(self.after[rank], self.tilings[1], True, self.y[rank])


def loaded_sublayers(world_size, **options):
    """A kernel's first launch waits for the GPU, so each first runs on ranks that give up."""
    forms = [(1, "oneshot"), (20, "twoshot"), (8, "oneshot"), (64, "twoshot")]
    for timeout_s in 0.01, options.pop("timeout_s", 20):
        local = local_ranks(world_size, 2 << 20, timeout_s, pdl=True, shares_a_rank=4, **options)
        steps = [Sublayers(local, *form) for form in forms]
        if timeout_s == 0.01:
            local.launchers[0].check = lambda: None
            for step in steps:
                step.launch(0, False), step.launch(0, True)
        torch.cuda.synchronize()
    return local, steps


def graph_of(steps, rank, sends):
    return capture(lambda: [step.launch(rank, sends) for step in steps], rank_streams()[rank])


def replay(graphs):
    for graph, stream in zip(graphs, rank_streams(), strict=False):
        with torch.cuda.stream(stream):
            graph.replay()


@pytest.mark.parametrize("senders", [(True,) * 8, (True, False, True)])
def test_ranks_that_send_from_their_gemms_get_the_bits_of_those_that_do_not(senders):
    local, steps = loaded_sublayers(len(senders))
    ranks = range(len(senders))
    plain, mixed = ([graph_of(steps, r, s and senders[r]) for r in ranks] for s in (False, True))
    replay(plain)
    torch.cuda.synchronize()
    expected = [(step.added.clone(), step.y.clone()) for step in steps]
    for step in steps:
        total = sum(in_fp64(*operands[:3]) for operands in step.before) + step.norm.residual
        assert error(step.added[0], total) <= 2 * tolerance("plain", BF16)
        assert error(step.y[0], in_fp64(step.normed[0], step.after[0].weight)) < 0.01
    for turn in range(500):
        for step in steps:
            step.added.zero_(), step.y.zero_(), step.normed.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(rank_streams()[turn % len(senders)]):
            torch.cuda._sleep(turn % 7 * 20_000)  # one rank is late
        replay(mixed), replay(mixed)
        torch.cuda.synchronize()
        for step, (added, y) in zip(steps, expected, strict=True):
            assert (step.added == added[0]).all() and torch.equal(step.y, y)
    for launcher in local.launchers:
        launcher.check()
    assert is_clean(local, 2 << 20)


def test_an_absent_rank_is_named_and_a_failed_gemm_sends_nothing():
    local, steps = loaded_sublayers(3, timeout_s=0.3)
    graphs = [graph_of(steps, rank, True) for rank in range(2)]
    replay(graphs)
    torch.cuda.synchronize()
    assert all(step.y[:2].isnan().all() for step in steps)
    absent_ranks_buffers = local.memory[2, : 4 << 20].fill_(0xFF)
    replay(graphs)
    torch.cuda.synchronize()
    assert (absent_ranks_buffers == 0xFF).all()
    for launcher in local.launchers[:2]:
        with pytest.raises(fiar.PeerError, match="rank 2 did not join"):
            launcher.check()


def launch_odd_shapes():
    for form, tokens, n, k in (
        ("plain", 1, 200, 1168),
        ("block", 30, 400, 1152),
        ("channel", 13, 200, 1168),
    ):
        operands, exact = problem(form, tokens, n, k)
        for tiling in tuning.candidates(operands):
            assert error(launched(operands, tiling), exact) < 0.01


def test_memcheck_finds_nothing():
    assert_memcheck_passes(launch_odd_shapes, "gemm_kernel")
