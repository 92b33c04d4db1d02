"""Joins a call to the GEMM before it and the GEMM after it."""

from typing import Any

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.gemm import kernel
from fiar.gemm.linear import Gemm, may_launch, multiply
from fiar.gemm.operands import Operands, quantiser_for, read_operands, require_fit
from fiar.gemm.tuning import Chain, GroupChoices, choose
from fiar.gemm.vendor import batch_invariant_gemm, vendor_gemm
from fiar.patterns.operand import require_tensor
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input, Product
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import FP8Static, Quantised
from fiar.runtime.runner import Runner
from fiar.runtime.signature import refuse_gradients
from fiar.runtime.tensors import refuse_dtensor


class Gemms:
    """For one AllReduce. Each rank chooses the GEMM before a call, since all get the same sum
    either way. The one after it follows `choices`."""

    def __init__(
        self, runner: Runner, device: torch.device, batch_invariant: bool, choices: GroupChoices
    ) -> None:
        self._runner, self._device, self._batch_invariant = runner, device, batch_invariant
        self.choices = choices

    def pattern(self, x: Any, *steps: Any) -> Pattern:
        """As `Pattern.of`. A Gemm is multiplied now, unless it can be the call's sender."""
        if not isinstance(x, Gemm):
            return Pattern.of(x, *steps)
        operands = read_operands(x.x, x.weight, x.bias, x.dtype)
        refuse_dtensor("x", operands.x)
        refuse_dtensor("weight", operands.weight)
        refuse_gradients("x", operands.x)
        if operands.x.device != self._device:
            raise UsageError(
                f"x is on device {operands.x.device}; this AllReduce is on {self._device}"
            )
        chain = Chain(bool(x.constant), precedes_call=True)
        with torch.no_grad():
            if self._may_launch(operands) and (tiling := choose(operands, chain)):
                like = torch.empty(operands.result_size, dtype=operands.dtype, device="meta")
                if self._is_one_cuda_kernel(Pattern(Input(like), *steps)):
                    send = kernel.sender(operands, tiling, chain.loads_early)
                    return Pattern(Product(like, send), *steps)
            if self._batch_invariant:
                return Pattern(Input(batch_invariant_gemm(operands)), *steps)
            return Pattern(Input(multiply(operands, chain)), *steps)

    def norm_then_linear(
        self, x: Any, norm: RmsNorm, weight: Any, bias: Any
    ) -> tuple[Tensor, Tensor]:
        """Everything is checked before the call, so a refusal leaves nothing sent."""
        quantiser = quantiser_for("linear_weight", weight)
        pattern = self.pattern(x, norm, quantiser, quantiser is None)
        if require_tensor("norm_weight", norm.weight).shape != (hidden := pattern.shape.size[-1:]):
            shape = list(norm.weight.shape)
            raise UsageError(f"norm_weight has shape {shape}; it must be {list(hidden)}")
        require_fit("linear_weight", weight, bias, *pattern.shape, self._device)
        refuse_dtensor("linear_weight", weight)
        outputs = self._runner.look_up(pattern).signature.complete()
        operands = linear_operands(outputs, quantiser, weight, bias)
        # fiar's kernel lets the GEMM start only once all before that kernel has ended.
        overlaps = self._is_one_cuda_kernel(pattern)
        chain = Chain(overlaps, overlaps)
        with torch.no_grad():
            tiling = self.choices.choose(operands, chain) if self._may_launch(operands) else None
        if tiling:
            self._runner.run(pattern._replace(feeds_gemm=overlaps), outputs)
            return kernel.product(operands, tiling, chain.loads_early), outputs[1]
        self._runner.run(pattern, outputs, prefetch=operands.weight)
        vendor = batch_invariant_gemm if self._batch_invariant else vendor_gemm
        with torch.no_grad():
            return vendor(operands), outputs[1]

    def _may_launch(self, operands: Operands) -> bool:
        return not self._batch_invariant and may_launch(operands)

    def _is_one_cuda_kernel(self, pattern: Pattern) -> bool:
        call = self._runner.look_up(pattern)
        return call.is_one_kernel and call.route.backend == "cuda"


def linear_operands(outputs: list[Any], quantiser: Any, weight: Any, bias: Any) -> Operands:
    """Of the GEMM that reads a call's `outputs`, which need not have been written yet."""
    normed, added, *quantised = outputs
    if quantiser is None:
        return read_operands(normed, weight, bias)
    scales = quantiser.scale if isinstance(quantiser, FP8Static) else quantised[1]
    return read_operands(Quantised(quantised[0], scales, added), weight, bias)
