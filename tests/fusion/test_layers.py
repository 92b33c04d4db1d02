"""The layers that people write are fused, in the precision that they ask for."""

from unittest import mock

import pytest
import torch

import fiar.fusion
from fiar.fusion import Report, linears, operators
from tests.fusion import layers
from tests.fusion.compiling import compiled_report, without_the_cpp_compiler
from tests.fusion.models import assert_close, llama, normalise, operands, summed


def batches(dtype=torch.bfloat16):
    x, residual, weight = operands(tokens=6, dtype=dtype)
    return x.view(2, 3, 64).clone(), residual.view(2, 3, 64).clone(), weight


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.release)])
@pytest.mark.parametrize("name", layers.FUSED)
def test_layer(ar, name, dynamic):
    assert compiled_report(ar, getattr(layers, name), *batches(), dynamic=dynamic) == Report(1)


@pytest.mark.parametrize("layer", [layers.fp32_residual, layers.fp32_residual_as_mamba])
def test_a_residual_in_fp32_does_not_widen_the_sum(ar, layer):
    x, residual, weight = batches()
    [reason] = compiled_report(ar, layer, x, residual.float() / 3, weight).unfused
    assert reason.startswith("the sum is torch.bfloat16, and the residual torch.float32")


def test_layers_that_add_in_fp32_still_send_16_bits(ar):
    def model(x, residual, weight):
        for _ in range(3):
            x, residual = layers.as_nano_vllm(x, residual, weight)
        return x

    x, residual, weight = batches()
    assert compiled_report(ar, model, x, residual, weight / 4) == Report(fused=3)


def test_an_add_that_would_overflow_float16_stays_in_fp32(ar):
    x, _, weight = batches(torch.float16)
    x = x.sign() * 60000
    [reason] = compiled_report(ar, layers.as_nano_vllm, x, x.clone(), weight).unfused
    assert "may overflow float16" in reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_adds_keep_their_order(ar, dtype):
    x, _, weight = batches(dtype)
    weight = weight.sign() * 40000  # as the bias, it cancels the sum
    residual = weight.flip(0).expand_as(x) * (1 if dtype == torch.float16 else 1e-4)
    x = -weight.flip(0).expand_as(x).contiguous()
    [reason] = compiled_report(ar, layers.with_a_bias, x, residual.contiguous(), weight).unfused
    assert reason.startswith("two values are added to the sum")


def test_a_rounding_that_shows_in_a_wider_result_is_kept(ar):
    def model(x, residual, weight):
        return llama(summed(x) + residual, weight)

    x, residual, _ = batches()
    assert compiled_report(ar, model, x, residual, torch.full([64], 1 / 3)) == Report(fused=1)


@pytest.mark.parametrize("eps", [0.9, 2.9, -0.25])
def test_epsilon_as_a_tensor_keeps_its_casts_and_its_sign(ar, eps):
    def model(x, eps):
        return normalise(summed(x), eps.int()), normalise(summed(x + 1), eps)

    x, eps = batches(torch.float32)[0], torch.tensor(eps)
    expected = model(x, eps)
    with fiar.fusion.enable(ar) as fusion:
        assert_close(torch.compile(model, backend=without_the_cpp_compiler)(x, eps), expected)
    assert fusion.reports == [Report(fused=2)]


@pytest.mark.parametrize("prefetch", [False, True])
def test_the_next_weight_is_prefetched_on_request(ar, prefetch):
    linear = torch.nn.functional.linear

    def model(x, residual, weight, unrelated, first, second):
        normed, residual = layers.as_gpt_fast(x, residual, weight)
        side = linear(x, unrelated)
        normed, residual = layers.with_a_bias_alone(linear(normed, first, weight), residual, weight)
        normed, residual = layers.as_gpt_fast(normed @ second, residual, weight)
        return linear(normed, first * 2), side  # a weight that is computed is not there to fetch

    unrelated, first, second = (torch.eye(64, dtype=torch.bfloat16) / 2 for _ in range(3))
    x, residual, weight = batches()
    arguments = x, residual, weight / 4, unrelated, first, second
    with (
        fiar.fusion.enable(ar, prefetch=prefetch) as fusion,
        mock.patch.object(ar, "all_reduce_rmsnorm", wraps=ar.all_reduce_rmsnorm) as fused,
    ):
        assert_close(
            torch.compile(model, backend=without_the_cpp_compiler)(*arguments), model(*arguments)
        )
    assert fusion.reports == [Report(fused=3, prefetched=2 * prefetch)]
    hints = [hint for call in fused.call_args_list if (hint := call.kwargs["prefetch"]) is not None]
    assert [hint.data_ptr() for hint in hints] == [first.data_ptr(), second.data_ptr()] * prefetch


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.release)])
def test_the_linear_layers_on_both_sides_join_the_call(ar, monkeypatch, dynamic):
    linear = torch.nn.functional.linear

    def model(x, residual, weight, down, up, bias):
        normed, residual = layers.as_gpt_fast(linear(x, down), residual, weight)
        normed, residual = layers.as_gpt_fast(
            linear(linear(normed, up, bias).relu(), down, weight), residual, weight
        )
        return linear(normed, up), residual

    def joined_calls(tokens):
        x, residual = torch.randn(2, tokens, 32).bfloat16(), torch.randn(2, tokens, 64).bfloat16()
        joined.reset_mock()
        assert_close(compiled(x, residual, *weights), model(x, residual, *weights))
        return [type(call.args[0]) for call in joined.call_args_list]

    down, up = torch.eye(64, 32).bfloat16(), torch.eye(32, 64).bfloat16()
    weights = batches()[2] / 4, down, up, torch.full([32], 0.25).bfloat16()
    monkeypatch.setattr(linears, "has_gemm", lambda x: True)
    monkeypatch.setattr(
        ar, "all_reduce_rmsnorm_linear", joined := mock.Mock(wraps=ar.all_reduce_rmsnorm_linear)
    )
    with fiar.fusion.enable(ar) as fusion:
        compiled = torch.compile(model, backend=without_the_cpp_compiler, dynamic=dynamic)
        assert joined_calls(3) == [fiar.Gemm] * 2
        assert joined_calls(3) == []  # timed by now, and not in a CUDA graph
        monkeypatch.setattr(operators, "is_capturing", lambda: True)
        assert joined_calls(3) == [fiar.Gemm] * 2
        assert fusion.reports == [Report(fused=2, linear=2)]
