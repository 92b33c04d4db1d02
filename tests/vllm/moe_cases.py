"""One rank's operands for vLLM's MoE finalize and mix, and their results by definition."""

import torch

EPS, TOP_K, STREAMS = 1e-6, 4, 4


def eighths(seed, device, *size):
    """Their products and sums are exact in fp32, in any order."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-8, 9, size, generator=generator) / 8).to(device, torch.bfloat16)


class Finalize:
    def __init__(self, rank, ranks, tokens, hidden, weights_dtype, device="cpu"):
        from vllm.model_executor.layers.fused_moe.moe_output import MoEOutput, UnfinalizedMoEOutput

        # The experts pad their output, and mark routes that they did not run with -1.
        rows = torch.randperm(2 * tokens * TOP_K, generator=torch.Generator().manual_seed(0))
        rows = rows[: tokens * TOP_K].view(tokens, TOP_K).to(device, torch.int32)
        rows[::3, 1] = -1
        weights = eighths(1, device, tokens, TOP_K).to(weights_dtype)
        self.residual, self.weight = eighths(2, device, tokens, hidden), eighths(3, device, hidden)
        parts = []
        for each in range(ranks):
            experts = eighths(10 + each, device, 2 * tokens * TOP_K, hidden)
            shared = eighths(20 + each, device, tokens, hidden)
            gains = weights.float() * (rows >= 0)
            parts.append(((gains[..., None] * experts[rows]).sum(1) + shared).bfloat16())
            if each == rank:
                self.moe_output = MoEOutput(UnfinalizedMoEOutput(experts, weights, rows), shared)
        self.added = (sum(each.float() for each in parts) + self.residual).bfloat16()

    def check(self, activation, added):
        from vllm.model_executor.layers.fusion.quant_activation import as_quantized_activation
        from vllm.model_executor.layers.quantization.utils import mxfp8_utils, quant_utils

        # vLLM's kernel rounds the sum only once the residual is in it.
        torch.testing.assert_close(added, self.added, rtol=2**-7, atol=2**-5)
        gain = self.weight.float() + 1
        normed = torch.nn.functional.rms_norm(added.float(), gain.shape, gain, EPS).bfloat16()
        values, scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(normed, True)
        assert as_quantized_activation(activation, quant_utils.kMxfp8Dynamic) is activation
        assert (activation.orig_dtype, activation.orig_shape) == (normed.dtype, normed.shape)
        for own, theirs in (activation.data, values), (activation.scale, scales):
            assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape)
            is_read = scales != 0 if own is activation.scale else ...  # the rest is padding
            is_equal = own.view(torch.uint8) == theirs.view(torch.uint8)
            assert is_equal[is_read].float().mean() > 0.99  # a norm's last bit can move a code


class Mix:
    def __init__(self, rank, ranks, tokens, hidden, device="cpu"):
        from vllm.model_executor.kernels.mhc.torch import mhc_post_torch

        parts = [eighths(each, device, tokens, hidden) for each in range(ranks)]
        self.x = parts[rank]
        self.operands = (
            eighths(10, device, tokens, STREAMS, hidden),
            eighths(11, device, tokens, STREAMS, 1).float(),
            eighths(12, device, tokens, STREAMS, STREAMS).float(),
        )
        self.mixed = mhc_post_torch(sum(parts), *self.operands)
