"""Patterns through an AllReduce on CPU ranks: eager, compiled, refused, and one that is new."""

from dataclasses import dataclass, replace

import pytest
import torch

import fiar
from fiar import quant
from fiar.bench.cases import PatternCase
from fiar.patterns.operand import Operand, Shape
from fiar.patterns.pattern import pattern_names
from fiar.patterns.step import Epilogue
from fiar.runtime.signature import Signature
from tests.patterns import contract
from tests.patterns.inputs import assert_same_bits, hard_pattern, quantisers
from tests.support.ranks import run_ranks, run_threads

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def ar():
    [alone] = run_threads(1, lambda group: fiar.AllReduce(group, fiar.Demand(640, 8), device=CPU))
    with alone:
        yield alone


@pytest.mark.parametrize(
    ("backend", "sizes", "kinds"),
    [
        ("host", [(3, 640), (0, 640), (1, 133, 640)], {"oneshot", "empty", "chunked"}),
        pytest.param("collective", [(5, 640)], {"collective"}, marks=pytest.mark.extended),
    ],
)
def test_every_pattern_gives_the_same_bits_on_every_rank(backend, sizes, kinds):
    first, second = run_ranks(2, contract.every_pattern, "cpu", backend, sizes)
    assert first == second
    assert {kind for kind, count in first[1].items() if count} == kinds


def test_bad_operands_are_named_and_send_nothing(ar):
    moe, norm, *_ = hard_pattern("moe+norm", (2, 640), torch.bfloat16, "cpu", 0)
    mix, x = hard_pattern("hyper", (2, 640), torch.bfloat16, "cpu", 0).epilogue, norm.residual
    before = ar.stats()

    def quantise(quantiser, hidden=640, **options):
        ar.all_reduce_rmsnorm_quant(x[:, :hidden], norm.weight[:hidden], quantiser, **options)

    for message, attempt in [
        ("size 600 is no multiple .* 128", lambda: quantise(quant.FP8Group(), 600)),
        ("size 24 is no multiple .* 16", lambda: quantise(quant.NVFP4(torch.ones(1)), 24)),
        ("^scale must be", lambda: quantise(quant.FP8Static(0.5))),
        ("^scale must be", lambda: quantise(quant.FP8Static(torch.ones(2)))),
        ("^global_scale must be", lambda: quantise(quant.NVFP4(torch.ones(1).half()))),
        ("^scale is on device", lambda: quantise(quant.FP8Static(torch.ones(1, device="meta")))),
        ("^quantiser must be", lambda: quantise("fp8")),
        ("^out must be", lambda: quantise(quant.MXFP8(), out=x)),
        ("^scales has shape", lambda: quantise(quant.MXFP8(), out=quant.Quantised(None, x, None))),
        ("^prefetch must be", lambda: quantise(quant.MXFP8(), prefetch=[x])),
        ("^rows has dtype", lambda: ar.all_reduce(replace(moe, rows=moe.rows.long()))),
        ("^rows has shape", lambda: ar.all_reduce(replace(moe, rows=moe.rows[0]))),
        ("^weights has shape", lambda: ar.all_reduce(replace(moe, weights=moe.weights[:, :3]))),
        ("^shared has shape", lambda: ar.all_reduce(replace(moe, shared=x[:1]))),
        ("^expert_out has shape", lambda: ar.all_reduce(replace(moe, expert_out=x[0]))),
        ("^streams has shape", lambda: ar.all_reduce_fused(x, replace(mix, streams=x))),
        ("^comb has dtype", lambda: ar.all_reduce_fused(x, replace(mix, comb=mix.comb.half()))),
        ("^epilogue must be", lambda: ar.all_reduce_fused(x, moe)),
        ("^out has 2 tensors", lambda: ar.all_reduce_fused(x, mix, out=(None, None))),
    ]:
        with pytest.raises(fiar.UsageError, match=message):
            attempt()
    assert ar.stats() == before


@dataclass(frozen=True)
class AddBias(Epilogue):
    bias: torch.Tensor

    @classmethod
    def example(cls, shape, draw):
        return cls(draw(shape.hidden).to(shape.dtype))

    def operands(self, shape):
        return Operand("bias", (shape.hidden,), shape.dtype), shape.like_x("out", is_output=True)

    def reference(self, total, invariant):
        return (total + self.bias,)


def test_a_new_epilogue_needs_nothing_but_its_class(ar, monkeypatch):
    monkeypatch.setattr(AddBias, "name", "bias", raising=False)
    x, bias = torch.randn(40, 640), torch.randn(640)
    assert torch.equal(ar.all_reduce_fused(x, AddBias(bias))[0], x + bias)
    with pytest.raises(fiar.UsageError, match="bias has shape"):
        ar.all_reduce_fused(x, AddBias(bias[:5]))


@pytest.mark.parametrize("name", pattern_names())
def test_the_checker_of_bench_and_check_passes_right_outputs_only(ar, name):
    case = PatternCase.random(name, 1, 0, Shape((3, 640), torch.bfloat16), CPU, seed=1)
    outputs = list(contract.call(ar, case.pattern))
    assert len(outputs) == len(Signature(case.pattern, CPU).outputs)
    assert case.wrong(outputs, exact=True) == 0
    for output in filter(torch.is_tensor, outputs):
        kept = output.clone()
        output.view(torch.uint8).view(-1)[:4] ^= 0x28
        assert case.wrong(outputs, exact=True) > 0
        output.copy_(kept)


def compiles_whole(ar, backend, plans, **options):
    for name, quantiser in plans:
        torch._dynamo.reset()
        compiled = torch.compile(contract.call, backend=backend, fullgraph=True, **options)
        for tokens in 3, 5:
            pattern = hard_pattern(name, (tokens, 640), torch.bfloat16, ar.device, 0, quantiser)
            results = compiled(ar, pattern), contract.call(ar, pattern)
            for actual, expected in zip(*results, strict=True):
                assert_same_bits(actual, expected)
                assert actual.stride() == expected.stride()


def test_fp8_scale_is_the_static_quantiser_compiled_or_not(ar):
    x, weight, scale = torch.randn(3, 640), torch.rand(640), torch.tensor([0.01])
    expected = ar.all_reduce_rmsnorm_quant(x, weight, quant.FP8Static(scale), x)
    compiled = torch.compile(ar.all_reduce_rmsnorm, backend="aot_eager", fullgraph=True)
    for call in ar.all_reduce_rmsnorm, compiled:
        out = torch.zeros_like(expected.values)
        _, added = call(x, weight, x, out=out, fp8_scale=scale)
        assert_same_bits(out, expected.values)
        assert_same_bits(added, expected.residual)


def test_patterns_compile_into_one_operator(ar):
    compiles_whole(ar, "aot_eager", [("moe+fp8-group", quantisers()[6]), ("hyper", None)])


@pytest.mark.extended
def test_patterns_compile_with_inductor_and_dynamic_shapes(ar):
    plans = [("moe+sum", None), ("fp8", None), ("nvfp4", None), ("fp8-group", quantisers()[4])]
    compiles_whole(ar, "inductor", plans, dynamic=True)
