"""fiar.linear gives torch's answer in every format, and refuses what does not fit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import fiar
from fiar.gemm import linear
from fiar.gemm.tiling import padded_tokens, tilings
from fiar.quant import FP8Group, FP8Static, FP8Weight, Quantised
from tests.gemm.problems import FORMATS, draw, error, in_fp64, make_weight, quantised, tolerance

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("form", FORMATS)
def test_it_matches_fp64(form, dtype, device):
    for leading, n, k in ((2, 3), 272, 512), ((), 200, 256), ((70,), 144, 512), ((5,), 7, 384):
        x, bias = draw(*leading, k, device=device).to(dtype), draw(n, device=device).to(dtype)
        weight = make_weight(form, n, k, dtype, device)
        exact = in_fp64(quantised(x, weight), weight, bias)
        for given in x, quantised(x, weight):
            y = fiar.linear(given, weight, bias, constant=True)
            assert (y.shape, y.dtype) == ((*leading, n), dtype)
            assert error(y, exact) <= tolerance(form, dtype), (leading, n, k)


@pytest.mark.parametrize("form", FORMATS)
def test_no_tokens(form):
    weight = make_weight(form, 16, 256, torch.bfloat16)
    assert fiar.linear(torch.empty(0, 256, dtype=torch.bfloat16), weight).shape == (0, 16)


def test_groups_of_any_size_go_with_any_weight():
    weight = make_weight("channel", 24, 256, torch.float16)._replace(quantiser=FP8Group(32))
    x = draw(3, 256).half()
    assert error(fiar.linear(x, weight), in_fp64(quantised(x, weight), weight)) < 2e-3


def test_the_dtype_of_a_quantised_input_can_be_given():
    weight = make_weight("channel", 24, 256, torch.float16)
    x = quantised(draw(3, 256), weight)._replace(residual=None)
    assert fiar.linear(x, weight).dtype == torch.bfloat16
    assert fiar.linear(x, weight, dtype=torch.float16).dtype == torch.float16


@each_device
def test_gradients_flow_as_through_torch(device):
    x = draw(3, 64, device=device).bfloat16().requires_grad_()
    weight = make_weight("plain", 16, 64, x.dtype, device)
    own, torchs = (
        torch.autograd.grad(f(x, weight).sum(), x) for f in (fiar.linear, functional.linear)
    )
    assert torch.equal(*own, *torchs)


X, WEIGHT = torch.ones(2, 256).bfloat16(), torch.ones(200, 256).bfloat16()
X8, WEIGHT8, ONE = X.to(torch.float8_e4m3fn), WEIGHT.to(torch.float8_e4m3fn), torch.ones(1)


def test_it_runs_while_another_thread_compiles(monkeypatch):
    def backend(module, inputs):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(fiar.linear, X, WEIGHT).result().eq(256).all()
        return module

    monkeypatch.setattr(linear, "_needs_torch", lambda operands: False)  # as on a GPU
    torch.compile(lambda x: x + 1, backend=backend)(X)


def test_a_wrapper_is_left_to_torch_when_compiled():
    is_plain = torch.compile(lambda x: (x + 1, linear._is_plain(x)), backend="eager")
    assert [is_plain(x)[1] for x in (X, TwoTensor(X, X))] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], WEIGHT), "x must be a torch.Tensor"),
        ((X, WEIGHT.T), r"weight has shape \[256, 200\]"),
        ((X, WEIGHT[0]), r"weight has shape \[256\]"),
        ((X, WEIGHT.half()), "weight has dtype"),
        ((X, WEIGHT.to("meta")), "weight is on device meta"),
        ((X, WEIGHT, X[0]), "bias has shape"),
        ((X, WEIGHT, torch.ones(200)), "bias has dtype"),
        ((X, WEIGHT8), "weight is in FP8, so it needs its scales"),
        ((X, FP8Weight(WEIGHT, ONE)), "weight.values has dtype"),
        ((X, FP8Weight(WEIGHT8, ONE.half())), "weight.scales has dtype"),
        ((X, FP8Weight(WEIGHT8, torch.ones(1, 2))), r"weight.scales .* \[2, 2\] for blocks"),
        ((X, FP8Weight(WEIGHT8, ONE, "fp8")), "weight.quantiser must be"),
        ((X, FP8Weight(WEIGHT8, ONE, FP8Group(128, True, "packed"))), "weight.quantiser has"),
        ((X, FP8Weight(WEIGHT8, ONE, FP8Group(96))), "no multiple of the quantiser's group"),
        ((X, FP8Weight(WEIGHT8, ONE, FP8Static(0.5))), "scale must be a tensor of one float32"),
        ((Quantised(X8, ONE), WEIGHT), "weight must be a fiar.quant.FP8Weight"),
        ((Quantised(X8, torch.ones(2, 3)), FP8Weight(WEIGHT8, ONE)), "x.scales has shape"),
        ((Quantised(X8, ONE.int()), FP8Weight(WEIGHT8, ONE)), "x.scales has dtype"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(fiar.UsageError, match=message):
        fiar.linear(*arguments)


@pytest.mark.parametrize("sms", [16, 132, 148])
@pytest.mark.parametrize("tokens", [1, 9, 64])
def test_every_tiling_keeps_to_the_kernels_limits(tokens, sms):
    for n, k_bytes, scales_chunks in (16, 128, True), (7168, 16384, True), (152064, 2064, False):
        found = list(tilings(tokens, n, k_bytes, scales_chunks, sms, has_wgmma=True))
        assert found or n == 16
        for tiling in found:
            threads = 32 * tiling.row_warps * tiling.k_warps
            assert max(tiling.rows, padded_tokens(tokens)) <= threads <= 256
            assert tiling.rows <= n and tiling.rows % (16 if scales_chunks else 8) == 0
            assert 0 < tiling.stages_in_flight <= tiling.stages <= 32
            assert tiling.ring_bytes % 16 == 0 and tiling.shared_bytes <= 220 << 10
