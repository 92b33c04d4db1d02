"""FP8 linear layers join a call if their quantiser is one that fiar has."""

from unittest import mock

import pytest
import torch

import fiar.fusion
from fiar import quant
from fiar.fusion import Report, linears, operators
from fiar.quant import FP8
from fiar.runtime.routing_table import Band
from tests.fusion import fp8
from tests.fusion.compiling import without_the_cpp_compiler


@pytest.fixture(autouse=True)
def as_on_hopper(monkeypatch):
    monkeypatch.setattr(linears, "has_gemm", lambda x: True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.release)])
@pytest.mark.parametrize(
    ("quantise", "quantiser"),
    [
        (fp8.static, quant.FP8Static),
        (fp8.static_by_reciprocal, quant.FP8Static),
        (fp8.per_token, quant.FP8PerToken),
        (fp8.per_token_in_16_bits, quant.FP8PerToken),
    ],
)
def test_both_layers_and_the_quantiser_join_the_call(ar, monkeypatch, quantise, quantiser, dynamic):
    model, *inputs = fp8.sublayer(quantise)
    expected = model(*inputs)
    with (
        fiar.fusion.enable(ar) as fusion,
        mock.patch.object(
            ar, "all_reduce_rmsnorm_linear", wraps=ar.all_reduce_rmsnorm_linear
        ) as joined,
        mock.patch.object(
            ar, "all_reduce_rmsnorm_quant", wraps=ar.all_reduce_rmsnorm_quant
        ) as fused,
    ):
        compiled = torch.compile(model, backend=without_the_cpp_compiler, dynamic=dynamic)
        for is_capturing in False, False, True:  # timed, on torch's GEMM, and in a graph
            monkeypatch.setattr(operators, "is_capturing", lambda now=is_capturing: now)
            fp8.assert_close(compiled(*inputs), expected)
    assert fusion.reports == [Report(fused=1, linear=1)]
    assert (joined.call_count, fused.call_count) == (2, 1)
    part, _, weight, *_ = joined.call_args.args
    assert (type(part.x), type(weight.quantiser)) == (quant.Quantised, quantiser)
    fp8.assert_close(compiled(*inputs), expected)  # with the sums handed back to torch


def test_a_quantiser_with_a_route_of_its_own_leaves_the_sum_on_the_usual_one(ar, monkeypatch):
    """That is where a rank that is not compiled waits."""
    model, *inputs = fp8.sublayer(fp8.per_token)
    expected = model(*inputs)
    monkeypatch.setattr(ar._runner, "calls", {})
    monkeypatch.setitem(
        ar.routing_table.bands, "fp8-token", [Band(1 << 30, ("collective", "host"))]
    )
    before = ar.stats()["collective"]
    with fiar.fusion.enable(ar):
        fp8.assert_close(torch.compile(model, backend=without_the_cpp_compiler)(*inputs), expected)
    assert ar.stats()["collective"] == before


def with_a_bound(x, _):
    scales = x.abs().amax(-1, keepdim=True).float().clamp(max=1) / 448
    return (x / scales).clamp(-448, 448).to(FP8), scales


def with_a_high_floor(x, _):
    scales = (x.abs().amax(-1, keepdim=True).float() / 448).clamp(min=0.5)
    return (x / scales).to(FP8), scales


def clipped(x, _):
    scales = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scales).clamp(-100, 100).to(FP8), scales


def without_abs(x, _):
    scales = x.amax(-1, keepdim=True).float() / 448
    return (x / scales).clamp(-448, 448).to(FP8), scales


def with_two_scales(x, scale):
    values, scales = fp8.per_token(x, scale)
    return values, scales * 2


def with_a_gain(x, scale):
    return fp8.per_token(x * 2, scale)


@pytest.mark.parametrize(
    "quantise",
    [with_a_bound, with_a_high_floor, clipped, without_abs, with_two_scales, with_a_gain],
)
def test_another_quantiser_stays_in_the_graph(ar, quantise):
    model, *inputs = fp8.sublayer(quantise)
    expected = model(*inputs)
    with fiar.fusion.enable(ar) as fusion:
        fp8.assert_close(torch.compile(model, backend=without_the_cpp_compiler)(*inputs), expected)
    assert fusion.reports == [Report(fused=1)]
