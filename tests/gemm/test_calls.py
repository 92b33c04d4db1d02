"""fiar.Gemm and all_reduce_rmsnorm_linear on real ranks: on CPUs, and as processes on a GPU."""

import itertools

import pytest
import torch
from torch.nn import functional

import fiar
from fiar.gemm import kernel, tuning
from fiar.gemm.operands import read_operands
from fiar.quant import FP8Weight
from fiar.runtime import gemms
from fiar.runtime.linear_op import NORM_THEN_LINEAR
from tests.gemm.problems import FORMATS, draw, error, in_fp64, make_weight, quantised, tolerance
from tests.support.ranks import run_ranks

HIDDEN, INNER, N = 512, 256, 272


def sublayer(form, dtype, tokens, rank, device):
    """A Gemm, and the other arguments of the fused call."""
    x = draw(tokens, INNER, seed=rank, device=device).to(dtype)
    before = make_weight(form, HIDDEN, INNER, dtype, device, seed=10 + rank)
    gain, residual = (
        draw(*size, seed=5, device=device).to(dtype) for size in ((HIDDEN,), (tokens, HIDDEN))
    )
    return fiar.Gemm(x, before), gain, make_weight(form, N, HIDDEN, dtype, device), residual


def check_formats(ar):
    residuals = []
    for form, tokens in itertools.product(FORMATS, (1, 20, 70)):
        dtype = torch.float16 if form == "channel" else torch.bfloat16
        gemm, gain, after, residual = sublayer(form, dtype, tokens, ar.rank, ar.device)
        bias = draw(N, device=ar.device).to(dtype)
        parts = [sublayer(form, dtype, tokens, r, ar.device)[0] for r in range(ar.world_size)]
        total = sum(in_fp64(quantised(gemm.x, gemm.weight), gemm.weight) for gemm in parts)
        assert error(ar.all_reduce(gemm), total) <= 2 * tolerance(form, dtype)
        for x in gemm, fiar.linear(gemm.x, gemm.weight):
            y, added = ar.all_reduce_rmsnorm_linear(x, gain, after, residual, bias=bias)
            assert error(added, total + residual) <= 2 * tolerance(form, dtype)
            normed, _ = ar.all_reduce_rmsnorm(added * (ar.rank == 0), gain)
            assert error(y, in_fp64(quantised(normed, after), after, bias)) <= tolerance(
                form, dtype
            )
            residuals.append(added.cpu())
    return residuals


def check_near_the_limit_of_fp16(ar):
    gemm, gain, after, residual = sublayer("plain", torch.float16, 8, ar.rank, ar.device)
    residual = residual.sign() * 65000
    y, _ = ar.all_reduce_rmsnorm_linear(gemm, gain, after, residual)
    normed, added = ar.all_reduce_rmsnorm(functional.linear(gemm.x, gemm.weight), gain, residual)
    exact = in_fp64(functional.rms_norm(added.double(), (HIDDEN,), gain.double(), 1e-6), after)
    assert error(y, exact) <= 1.1 * error(functional.linear(normed, after), exact) < 2e-3


def check_refusals_send_nothing(ar):
    gemm, gain, after, _ = sublayer("plain", torch.bfloat16, 2, ar.rank, ar.device)
    fp8 = FP8Weight(after.to(torch.float8_e4m3fn), torch.ones(3, device=ar.device))
    calls = ar.stats()
    for message, arguments in {
        "linear_weight has shape": (gemm, gain, after[:, :8]),
        "linear_weight has dtype": (gemm, gain, after.half()),
        "linear_weight.scales has shape": (gemm, gain, fp8),
        "weight has shape": (gemm._replace(weight=after), gain, after),
        "norm_weight has shape": (gemm, gain[:8], after),
        "norm_weight must be": (gemm.x.new_ones(2, HIDDEN), None, after),
        "residual has shape": (gemm, gain, after, gain),
        "x requires grad": (gemm._replace(x=gemm.x.clone().requires_grad_()), gain, after),
    }.items():
        with pytest.raises(fiar.UsageError, match=message):
            ar.all_reduce_rmsnorm_linear(*arguments)
    assert ar.stats() == calls


def check_moe(ar):
    _, gain, after, residual = sublayer("plain", torch.bfloat16, 3, ar.rank, ar.device)
    rows = torch.arange(6, dtype=torch.int32, device=ar.device).view(3, 2)
    experts = fiar.MoEFinalize(residual.repeat(2, 1), rows, torch.ones_like(rows).float())
    y, added = ar.all_reduce_rmsnorm_linear(experts, gain, after, residual)
    normed, expected = ar.all_reduce_rmsnorm(experts, gain, residual)
    assert torch.equal(added, expected)
    assert error(y, in_fp64(normed, after)) <= tolerance("plain", y.dtype)


def check_hyper_connection(ar):
    gemm, _, _, residual = sublayer("plain", torch.bfloat16, 3, ar.rank, ar.device)
    weights = draw(3, 4, device=ar.device), draw(3, 4, 4, device=ar.device)
    mix = fiar.HyperConnection(torch.stack([residual] * 4, 1), *weights)
    [expected] = ar.all_reduce_fused(fiar.linear(gemm.x, gemm.weight), mix)
    assert error(ar.all_reduce_fused(gemm, mix)[0], expected.double()) < 0.02


def check_compiled(ar, compiler):
    def calls(gemm, gain, after, residual):
        gemm = fiar.Gemm(gemm[0], gemm[1])
        y, added = ar.all_reduce_rmsnorm_linear(gemm, gain, after, residual)
        z, _ = ar.all_reduce_rmsnorm_linear(added, gain, after)
        return y, z, added, ar.all_reduce(gemm), fiar.linear(added, after, constant=True)

    for form in ("plain", "tensor", "block")[: 1 if compiler == "inductor" else None]:
        arguments = sublayer(form, torch.bfloat16, 4, ar.rank, ar.device)
        compiled = torch.compile(calls, backend=compiler, fullgraph=True)(*arguments)
        for actual, expected in zip(compiled, calls(*arguments), strict=True):
            assert error(actual, expected.double()) <= tolerance(form, torch.bfloat16)


def check_traced_graphs(ar):
    def traced(gemm, gain, after, *token_counts):
        graphs = []
        call = torch.compile(
            lambda x: ar.all_reduce_rmsnorm_linear(fiar.Gemm(x, *gemm[1:]), gain, after),
            backend=lambda module, _: graphs.append(module.graph) or module,
            fullgraph=True,
            dynamic=True,
        )
        torch._dynamo.reset()
        for tokens in token_counts:
            call(gemm.x[:tokens].clone())
        return [graph.find_nodes(op="call_function", target=NORM_THEN_LINEAR) for graph in graphs]

    gemm, gain, after, _ = sublayer("block", torch.bfloat16, 7, ar.rank, ar.device)
    assert len(traced(gemm, gain, after, 5, 7)) == 1, "each token count has its own graph"
    gemm, gain, after, _ = sublayer("plain", torch.bfloat16, 7, ar.rank, ar.device)
    for weight, is_constant in (gemm.weight, True), (gemm.weight.T.contiguous().T, False):
        [[call]] = traced(fiar.Gemm(gemm.x, weight, constant=True), gain, after, 7)
        assert call.args[-3] is is_constant


def check_batch_invariance(group, device, backend):
    demands = [fiar.Demand(HIDDEN, 70)]
    with fiar.AllReduce(group, demands, device=device, backend=backend, batch_invariant=True) as ar:
        for form in FORMATS:
            gemm, gain, after, residual = sublayer(form, torch.bfloat16, 70, ar.rank, ar.device)
            whole = ar.all_reduce_rmsnorm_linear(gemm, gain, after, residual)
            for rows in slice(0, 1), slice(3, 20), slice(60, 70):
                part = gemm._replace(x=gemm.x[rows])
                results = ar.all_reduce_rmsnorm_linear(part, gain, after, residual[rows])
                assert all(torch.equal(a, b[rows]) for a, b in zip(results, whole, strict=True))


def check_replays(ar):
    gemm, gain, after, residual = sublayer("plain", torch.bfloat16, 20, ar.rank, ar.device)
    ar.all_reduce_rmsnorm_linear(gemm, gain, after, residual)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = ar.all_reduce_rmsnorm_linear(gemm, gain, after, residual)
    for _ in range(5):
        gemm.x.normal_()
        graph.replay()
        eager = ar.all_reduce_rmsnorm_linear(gemm, gain, after, residual)
        assert all(map(torch.equal, replayed, eager))


def run_checks(group, device, backend):
    sent = []
    if device == "cuda":  # all but the last rank keep to fiar's GEMM, whatever its time
        tuning._MARGIN_US = -1e9 if group.rank() < group.size() - 1 else 1e9
        launch = kernel.launch
        kernel.launch = lambda *a: (sent.append(isinstance(a[-1], kernel.Destination)), launch(*a))
    demands = [fiar.Demand(HIDDEN, 70, dtype) for dtype in ("bfloat16", "float16")]
    with fiar.AllReduce(group, demands, device=device, backend=backend, timeout_s=120) as ar:
        residuals = check_formats(ar)
        check_near_the_limit_of_fp16(ar)
        check_refusals_send_nothing(ar)
        check_moe(ar)
        check_hyper_connection(ar)
        if device == "cuda":
            check_replays(ar)
            assert any(sent) == (ar.rank < ar.world_size - 1)
        if backend != "collective":
            check_compiled(ar, "aot_eager")
            check_traced_graphs(ar)
    check_batch_invariance(group, device, backend)
    return residuals


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "host"), ("cpu", "collective"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)],
)
def test_calls_with_gemms(device, backend):
    first, *others = run_ranks(2, run_checks, device, backend, device=device)
    for theirs in others:
        assert all(map(torch.equal, first, theirs)), "the ranks' residuals differ"


def time_against_each_other(group, first):
    """Stands in for the kernel and its timing. No two ranks find the same GEMM fastest."""
    rank = group.rank()
    timing = tuning.Timing(tiling=rank + 1, gain_us=rank - 0.5)
    tuning.measure, gemms.may_launch = (lambda *_, **__: timing), lambda operands: True
    kernel.launch = lambda operands, tiling, loads_early, out: out.fill_(tiling)
    _, gain, after, residual = sublayer("plain", torch.bfloat16, 4, 0, "cpu")
    with fiar.AllReduce(group, [fiar.Demand(HIDDEN, 8)], device="cpu") as ar:
        if rank == first:
            ar.gemms.choices.choose(read_operands(residual, after), tuning.Chain())
        group.barrier().wait()
        y, _ = ar.all_reduce_rmsnorm_linear(residual, gain, after)
        return y, functional.linear(ar.all_reduce_rmsnorm(residual, gain)[0], after)


@pytest.mark.parametrize("first", [0, 2])
def test_a_replicated_weight_gives_all_ranks_the_same_bits(first):
    for y, from_vendor in run_ranks(3, time_against_each_other, first):
        assert torch.equal(y, torch.full_like(y, first + 1) if first else from_vendor)


def through_inductor(group):
    with fiar.AllReduce(group, [fiar.Demand(HIDDEN, 8)], device="cpu") as ar:
        check_compiled(ar, "inductor")


@pytest.mark.extended
def test_through_inductor():
    run_ranks(1, through_inductor)
