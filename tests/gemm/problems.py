"""Seeded GEMMs in every format, and their values in fp64."""

import torch

from fiar.quant import FP8Group, FP8PerToken, FP8Static, FP8Weight, Quantised

FORMATS = "plain", "tensor", "channel", "block"


def draw(*size, seed=0, device="cpu"):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(device)


def make_weight(form, n, k, dtype, device="cpu", seed=1):
    values = draw(n, k, seed=seed, device=device)
    if form == "plain":
        return (values * k**-0.5).to(dtype)
    size = {"tensor": (), "channel": (n,), "block": (-(-n // 128), -(-k // 128))}[form]
    scales = draw(*size, seed=seed + 1, device=device).exp() * k**-0.5
    static = FP8Static(torch.tensor(0.02, device=device)) if form == "tensor" else None
    return FP8Weight(values.to(torch.float8_e4m3fn), scales, static)


def quantised(x, weight):
    """As the weight's GEMM takes it."""
    if not isinstance(weight, FP8Weight):
        return x
    quantiser = weight.quantiser or (FP8Group() if weight.scales.ndim == 2 else FP8PerToken())
    values, *scales = quantiser.reference(x)
    return Quantised(values, scales[0] if scales else quantiser.scale, x)


def in_fp64(x, weight, bias=None):
    if isinstance(weight, FP8Weight):
        (n, k), scales = weight.values.shape, weight.scales.double()
        if scales.ndim == 2:
            scales = torch.kron(scales, scales.new_ones(128, 128))[:n, :k]
        weight = weight.values.double() * (scales[:, None] if scales.ndim == 1 else scales)
        scales = x.scales.double()
        if scales.ndim:
            scales = scales.repeat_interleave(k // scales.shape[-1], -1)
        x = x.values.double() * scales
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


def error(actual, exact):
    """The largest, over the largest value. NaN if there is one."""
    return ((actual.double() - exact).abs().max() / exact.abs().max()).item()


def tolerance(form, dtype):
    """A rounding or two. Hopper sums FP8 products in fewer bits."""
    return max(torch.finfo(dtype).eps, 1e-5 if form == "plain" else 2e-3)
