"""fiar's steps against vLLM's own, with no engine. `-rP` prints how many results are equal."""

from dataclasses import replace

import pytest
import torch

from fiar import quant
from fiar.bench.cases import PatternCase
from fiar.bench.workspaces import FiarSolo
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import example_pattern
from tests.gpu.test_patterns import GPU, solo_outputs
from tests.patterns.inputs import hard_weight

HIDDEN = 7168
QUANTISERS = {
    "static": lambda: quant.FP8Static(torch.tensor([0.0037], device=GPU)),
    "token": quant.FP8PerToken,
    "rows": quant.FP8Group,
    "columns": lambda: quant.FP8Group(layout="column"),
    "tma": lambda: quant.FP8Group(layout="tma"),
    "powers": lambda: quant.FP8Group(64, power_of_two=True),
    "packed": lambda: quant.FP8Group(power_of_two=True, layout="packed"),
    "mxfp8": quant.MXFP8,
    "mxfp8-swizzled": lambda: quant.MXFP8("swizzled"),
}


def own_outputs(quantiser, tokens):
    """The norm, the values, and the scales if it makes any. Groups are zero, tiny and huge."""
    case = PatternCase.random(quantiser.name, 8, 0, Shape((tokens, HIDDEN), torch.bfloat16), GPU, 0)
    norm = replace(case.pattern.epilogue, weight=hard_weight(HIDDEN, torch.bfloat16).to(GPU))
    pattern = case.pattern._replace(epilogue=norm, quantiser=quantiser, keeps_norm=True)
    normed, _, *others = solo_outputs(FiarSolo(case.sums, pattern, "twoshot", 1, False), pattern)
    return normed, *others


def vllms_outputs(quantiser, normed):
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import fp8_utils, mxfp8_utils

    match quantiser:
        case quant.FP8Static(scale):
            return _custom_ops.scaled_fp8_quant(normed, scale)[:1]
        case quant.FP8PerToken():
            return _custom_ops.scaled_fp8_quant(normed, use_per_token_if_dynamic=True)
        case quant.FP8Group(size, _, "packed"):
            packed = fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm
            return packed(normed, size, use_ue8m0=True)
        case quant.FP8Group(size, power_of_two, layout):
            return fp8_utils.per_token_group_quant_fp8(
                normed,
                size,
                column_major_scales=layout != "linear",
                tma_aligned_scales=layout == "tma",
                use_ue8m0=power_of_two,
            )
    return mxfp8_utils.mxfp8_e4m3_quantize(normed, quantiser.layout == "swizzled")


def codes(tensor):
    """Whole numbers, which differ by one for neighbouring values."""
    flat = tensor.flatten().contiguous()
    return flat.view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8).long()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("name", QUANTISERS)
def test_vllms_quantiser_agrees_on_fiars_norm(name, tokens):
    quantiser = QUANTISERS[name]()
    normed, *own = own_outputs(quantiser, tokens)
    pairs = [*zip(own, vllms_outputs(quantiser, normed), strict=True)]
    distances = [(codes(ours) - codes(theirs)).abs() for ours, theirs in pairs]
    print(name, *(f"{apart.count_nonzero()} of {len(apart)} differ;" for apart in distances))
    for (ours, theirs), steps in zip(pairs, distances, strict=True):
        assert ours.dtype == theirs.dtype
        assert theirs.ndim == 1 or (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
        # vLLM may multiply by a reciprocal where fiar divides, which moves a scale's last bit.
        assert steps.max() <= 1
        assert ours.dtype == torch.float32 or steps.count_nonzero() < len(steps) / 100


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTISERS)
def test_the_plugin_calls_vllms_kernels_as_vllm_does(name):
    from fiar.vllm.unfused import quantise

    quantiser = QUANTISERS[name]()
    normed = torch.randn(37, HIDDEN, device=GPU).bfloat16()
    expected = vllms_outputs(quantiser, normed)
    operands = quantiser.operands(Shape(normed.shape, normed.dtype))
    values, scales, *_ = *(operand.allocate(GPU) for operand in operands if operand.is_output), None
    for ours, theirs in zip(quantise(quantiser, normed, values, scales), expected, strict=False):
        assert torch.equal(codes(ours), codes(theirs))


@pytest.mark.release
def test_the_hyper_connection_mix_is_vllms():
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch

    shape = Shape((5, 256), torch.float32)
    prologue, mix, *_ = example_pattern("hyper", shape, torch.device("cpu"))
    expected = mhc_post_torch(prologue.x, mix.streams, mix.post[..., None], mix.comb)
    torch.testing.assert_close(mix.reference(prologue.x, False)[0], expected)
