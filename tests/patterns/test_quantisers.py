"""Each quantiser's reference, against the format's definition worked out another way."""

import math

import pytest
import torch

import fiar
from fiar import quant
from fiar.patterns.operand import Shape
from tests.patterns.inputs import assert_same_bits, hard_weight, quantisers
from tests.support import quantised as oracle

FP8 = torch.float8_e4m3fn


def rows(tokens=131, hidden=640, dtype=torch.bfloat16):
    values = torch.randn(tokens, hidden, generator=torch.Generator().manual_seed(0))
    return (values * hard_weight(hidden, dtype)).to(dtype)


def largest(normed, size):
    return normed.double().abs().unflatten(-1, (-1, size)).amax(-1)


def scaled(normed, scales):
    wide = scales.double().repeat_interleave(normed.shape[-1] // scales.shape[-1], -1)
    return (normed.double() / wide).float().clamp(-448, 448).to(FP8)


def test_per_token_scales_reach_the_largest_value():
    normed = rows()
    normed[3] = 0
    values, scales = quant.FP8PerToken().reference(normed)
    assert_same_bits(scales, (largest(normed, 640) / 448).clamp(min=1 / (448 * 512)).float())
    assert_same_bits(values, scaled(normed, scales))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_group_scales_reach_the_largest_value(power_of_two):
    values, scales = quant.FP8Group(128, power_of_two).reference(normed := rows())
    expected = largest(normed, 128).clamp(min=torch.tensor(1e-10).item()) / 448
    if power_of_two:
        expected = expected.clamp(min=1e-10).log2().ceil().exp2()
    assert_same_bits(scales, expected.float())
    assert_same_bits(values, scaled(normed, scales))


def test_mxfp8_rounds_its_exponents_up():
    normed = rows()
    normed[0, 600:] = 0
    normed[0, 608] = 448 / 4  # exactly fills its group
    values, exponents = quant.MXFP8().reference(normed)
    expected = ((largest(normed, 32) / 448).log2().ceil() + 127).clamp(min=0)
    assert torch.equal(exponents, expected.to(torch.uint8))
    assert exponents[0, -1] == 125
    assert_same_bits(values, scaled(normed, (expected - 127).exp2()))


def test_nvfp4_takes_the_nearest_code_and_the_even_one_at_a_tie():
    normed, global_scale = rows(), torch.tensor([1100.0])
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    values, scales = quant.NVFP4(torch.ones(1), "linear").reference(torch.cat([ties, -ties])[None])
    assert values.tolist() == [[0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]]
    assert scales.float().tolist() == [[1]]

    values, scales = quant.NVFP4(global_scale).reference(normed)
    expected = torch.empty_like(values), torch.zeros_like(scales)
    oracle.write_nvfp4(normed.float(), *expected, global_scale)
    assert_same_bits(values, expected[0])
    assert_same_bits(scales, expected[1])


def test_scales_lie_where_each_gemm_reads_them():
    normed = rows()
    _, linear = quant.FP8Group(128, True).reference(normed)
    shape = Shape(normed.shape, normed.dtype)
    for layout, strides in ("column", (1, 131)), ("tma", (1, 132)), ("packed", (1, 132)):
        assert quant.FP8Group(128, True, layout).operands(shape)[1].strides == strides
    _, packed = quant.FP8Group(128, True, "packed").reference(normed)
    for group in range(8):
        expected = linear[:, group].log2() + 127 if group < 5 else torch.zeros(131)
        assert torch.equal(packed[:, group // 4] >> 8 * (group % 4) & 255, expected.int())
    exponents, swizzled = (
        quant.MXFP8(layout).reference(normed[:, :608])[1] for layout in ("linear", "swizzled")
    )
    assert swizzled.shape == (256, 20)
    assert torch.equal(swizzled.flatten()[oracle.swizzled_offsets(131, 19)], exponents)
    assert swizzled.sum() == exponents.sum()


@pytest.mark.parametrize("index", range(len(quantisers())))
def test_dequantising_gives_the_norm_back(index):
    quantiser = quantisers()[index]
    normed = torch.randn(3, 43, 640, generator=torch.Generator().manual_seed(1)).clamp(-4, 4) * 0.4
    values, scales, *_ = *quantiser.reference(normed), getattr(quantiser, "scale", None)
    restored = quantiser.dequantise(values, scales)
    assert (restored.shape, restored.dtype) == (normed.shape, torch.float32)
    assert (restored - normed).norm() / normed.norm() < (
        0.11 if quantiser.name == "nvfp4" else 0.03
    )


@pytest.mark.parametrize("index", range(len(quantisers())))
def test_a_nan_is_never_hidden_and_stays_in_its_row(index):
    quantiser, normed = quantisers()[index], rows(3)
    normed[1, 333] = math.nan
    values, scales, *_ = *quantiser.reference(normed), getattr(quantiser, "scale", None)
    restored = quantiser.dequantise(values, scales)
    assert restored[1, 333].isnan()
    assert restored[[0, 2]].isfinite().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quant.FP8Group(0), "size must be"),
        (lambda: quant.FP8Group(layout="swizzled"), "layout must be one of"),
        (lambda: quant.FP8Group(layout="packed"), "needs power_of_two"),
        (lambda: quant.NVFP4(torch.ones(1), "column"), "layout must be one of"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(fiar.UsageError, match=message):
        make()


def test_a_row_of_nan_gives_power_of_two_scales_that_deepgemm_can_pack():
    values, scales = quant.FP8Group(128, power_of_two=True).reference(rows() * math.nan)
    assert values.float().isnan().all()
    assert not (scales.view(torch.int32) & ~0x7F800000).any()
