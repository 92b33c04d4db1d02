"""Inputs that strain the steps, and a comparison by bits."""

from dataclasses import replace

import torch

from fiar import quant
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import example_pattern


def quantisers(device="cpu"):
    """Every format and layout. No scale is a power of two, and the given ones saturate."""
    scale, global_scale = (torch.tensor([value], device=device) for value in (0.0037, 1100.0))
    return [
        quant.FP8Static(scale),
        quant.FP8PerToken(),
        *(quant.FP8Group(128, layout=layout) for layout in ("linear", "column", "tma")),
        quant.FP8Group(64, power_of_two=True),
        quant.FP8Group(128, power_of_two=True, layout="packed"),
        *(quant.MXFP8(layout) for layout in ("linear", "swizzled")),
        *(quant.NVFP4(global_scale, layout) for layout in ("linear", "swizzled")),
    ]


def hard_weight(hidden, dtype, with_infinities=False):
    """It makes the norm hold groups of 0.0, of -0.0, of tiny and of huge values."""
    weight = torch.randn(hidden, generator=torch.Generator().manual_seed(hidden))
    weight[:128], weight[64:128] = 0.0, -0.0
    weight[128:256] *= 2e-6
    weight[256:272] *= 3000
    if with_infinities:
        weight[300], weight[400], weight[520] = torch.inf, -torch.inf, torch.nan
    return weight.to(dtype)


def hard_pattern(name, size, dtype, device, rank, quantiser=None, with_infinities=False):
    """One rank's call. A rank's input has a NaN in its last row, and experts are absent."""
    pattern = example_pattern(name, Shape(size, dtype), torch.device(device), rank)
    prologue, epilogue = pattern.prologue, pattern.epilogue
    if name.startswith("moe"):
        prologue.rows[..., 1::3], prologue.rows[..., 0] = -1, prologue.expert_rows
        prologue.weights[..., 1] = torch.nan
    elif rank == 1 and pattern.shape.tokens > 2:
        prologue.x.view(-1)[-1] = torch.nan
    if hasattr(epilogue, "weight"):
        weight = hard_weight(size[-1], dtype, with_infinities).to(device)
        epilogue = replace(epilogue, weight=weight, eps=1e-5)
    return pattern._replace(
        epilogue=epilogue, quantiser=quantiser or pattern.quantiser, keeps_norm=True
    )


def total_of(patterns):
    total = torch.zeros((), device=patterns[0].prologue.reference().device)
    for pattern in patterns:
        total = total + pattern.prologue.reference().float()
    return total.to(patterns[0].shape.dtype)


def assert_same_bits(actual, expected, what=""):
    """One NaN is as good as another."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    same = actual == expected if not actual.is_floating_point() else _same_floats(actual, expected)
    first = (~same).nonzero()[:1].tolist()
    assert not first, f"{what}: {(~same).sum()} differ, first at {first}: " + " for ".join(
        str(tensor[tuple(first[0])].item()) for tensor in (actual, expected)
    )


def _same_floats(actual, expected):
    actual, expected = actual.float(), expected.float()
    return (actual.view(torch.int32) == expected.view(torch.int32)) | (
        actual.isnan() & expected.isnan()
    )


def assert_right(patterns, outputs, what=""):
    """`outputs` of any rank, against the references on the CPU. Only the norm may differ."""
    patterns = [pattern.map_tensors(torch.Tensor.cpu) for pattern in patterns]
    outputs = [output.cpu() for output in outputs]
    _, epilogue, quantiser, *_ = patterns[0]
    expected = list(epilogue.reference(total_of(patterns), True))
    if hasattr(epilogue, "weight"):
        limits = torch.finfo(outputs[0].dtype)
        tolerances = {"rtol": max(2 * limits.eps, 1e-5), "atol": limits.tiny * limits.eps}
        torch.testing.assert_close(outputs[0], expected[0], equal_nan=True, **tolerances)
        expected[0] = outputs[0]
    if quantiser:
        expected += quantiser.reference(outputs[0])
    for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_same_bits(actual, wanted, f"{what} {patterns[0].name} {quantiser} output {index}")
