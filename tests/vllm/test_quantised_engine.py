"""Whole engines on the FP8 checkpoints of tests/vllm_gpu, compiled and then from the cache."""

from pathlib import Path

import pytest
import torch

from fiar import quant
from tests.vllm.calls import ON
from tests.vllm.device import engine, models
from tests.vllm.test_quant_pass import stand_in_for_vllms_kernels
from tests.vllm_gpu import models as checkpoints

pytestmark = [pytest.mark.release, pytest.mark.since((0, 36)), pytest.mark.timeout(1500)]


def block_gemm(values, weight, scales, weight_scales, block, dtype):
    gains = weight_scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return (quant.FP8Group().dequantise(values, scales) @ (weight.float() * gains).T).to(dtype)


def stand_in_for_fp8_layers():
    """Those that vLLM picks on an H100, on torch, for as long as the result is kept."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization import fp8, input_quant_fp8
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.platforms import PlatformEnum

    library = stand_in_for_vllms_kernels()
    for table, kernel in (
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, linear.TritonFp8BlockLinearKernel),
        (linear._POSSIBLE_FP8_KERNELS, linear.ChannelWiseTorchFp8LinearKernel),
    ):
        table[PlatformEnum.OOT] = [kernel]
        kernel.is_supported = classmethod(lambda *_: (True, None))
    fp8.cutlass_fp8_supported = lambda: True
    fp8_utils.w8a8_triton_block_scaled_mm = block_gemm
    type(fp8_utils.current_platform).is_cuda_alike = lambda _: torch.compiler.is_compiling()
    input_quant_fp8.QuantFP8.forward_oot = input_quant_fp8.QuantFP8.forward_cuda
    return library


def generate_in_fp8(arguments):
    _library = stand_in_for_fp8_layers()
    return engine._generate(arguments, ["fiar_stats"])


@pytest.mark.parametrize(
    ("make", "pattern"),
    [(checkpoints.qwen3_block_fp8, "fp8-group"), (checkpoints.qwen3_token_fp8, "fp8-token")],
    ids=["block", "token"],
)
def test_every_quantiser_after_a_sum_is_fused(host, make, pattern):
    folder = Path(host.folder, pattern)
    make(256).save(folder)
    # One request at a time, or a batch and its last bits would depend on when each arrives.
    arguments = models.engine_arguments(str(folder), 2, max_tokens=128, max_num_seqs=1)
    cold = host.run(generate_in_fp8, arguments, env=ON | {"FIAR_BACKEND": "host"})
    counts = dict.fromkeys(("norm", pattern), 0)
    for call in cold["fiar_stats"][0]["calls"]:
        if call["pattern"] != "all_gather":
            counts[call["pattern"]] += call["count"]
    assert counts[pattern] == 4 * counts["norm"] > 0  # two a layer, and the last norm
    warm = host.run(generate_in_fp8, arguments, env=ON | {"FIAR_BACKEND": "host"})
    assert "Directly load AOT compilation" in host.log
    assert warm["continuations"] == cold["continuations"]
