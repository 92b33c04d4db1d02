"""FP8 linear layers as engines write them in torch."""

import torch

from fiar.quant import FP8
from tests.fusion import layers


def static(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


def static_by_reciprocal(x, scale):
    return (x * scale.reciprocal()).clamp(min=-448.0, max=448.0).to(FP8), scale


def per_token(x, _):
    scales = (x.abs().amax(-1, keepdim=True).float() / 448).clamp(min=1e-12)
    return (x.float() / scales).clamp(-448, 448).to(FP8), scales


def per_token_in_16_bits(x, _):
    scales = x.abs().amax(dim=1).clamp(min=1e-5) * (1 / 448)
    return (x / scales[:, None]).clamp(-448, 448).to(FP8), scales[:, None].float()


class Linear(torch.nn.Module):
    """In bfloat16, if `quantise` is None."""

    def __init__(self, quantise, k, n):
        super().__init__()
        self.quantise = quantise
        is_static = quantise in (static, static_by_reciprocal)
        weight = torch.randn(n, k).to(FP8) if quantise else torch.randn(n, k).bfloat16() / k**0.5
        self.register_buffer("weight", weight)
        self.register_buffer("scales", (1 + torch.rand(1 if is_static else n, 1)) / k**0.5)
        self.register_buffer("input_scale", torch.full([1, 1], 0.02))
        self.register_buffer("bias", torch.randn(n).bfloat16())

    def forward(self, x):
        if self.quantise is None:
            return torch.nn.functional.linear(x, self.weight, self.bias)
        values, scales = self.quantise(x.view(-1, x.shape[-1]), self.input_scale)
        operands = values, self.weight.t(), scales, self.scales.t(), self.bias
        product = torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)
        return product.view(*x.shape[:-1], -1)


def sublayer(quantise, hidden=64, device="cpu", seed=0):
    """A model of two linear layers around a sum and a norm, with its x and its residual."""
    torch.manual_seed(seed)
    down, up = (
        Linear(quantise, 2 * hidden, hidden).to(device),
        Linear(quantise, hidden, 48).to(device),
    )
    weight = (0.5 + torch.rand(hidden)).to(device, torch.bfloat16)

    def model(x, residual):
        normed, residual = layers.as_gpt_fast(down(x), residual, weight)
        return up(normed), residual

    return model, *(torch.randn(2, 3, k).to(device, torch.bfloat16) for k in (2 * hidden, hidden))


def assert_close(results, expected):
    """FP8 turns a difference of one bf16 rounding into one of its own."""
    for result, right in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        assert (result - right).float().norm() < 0.04 * right.float().norm()
