"""One rank's GEMMs in a stack of layers, whose weights are several times any L2 cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fiar.bench.baselines.gemms import fastest_vendor
from fiar.bench.cases import EPS, Case, PatternCase, count_beyond
from fiar.bench.sweep import LayerShapes
from fiar.errors import UsageError
from fiar.gemm.operands import SCALE_BLOCK, Operands, quantiser_for, read_operands
from fiar.gemm.tuning import Vendor
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import FP8, FP8Group, FP8Weight
from fiar.runtime.gemms import linear_operands

_LAYERS = 8


class Sublayer(NamedTuple):
    before: Operands
    after: Tensor | FP8Weight
    vendors: tuple[Vendor, Vendor]  # the fastest for each of the two


class Layers:
    """`case` is the last sublayer's call. `weights` is "same", "fp8" or "fp8-block"."""

    def __init__(
        self,
        shapes: LayerShapes,
        weights: str,
        tokens: int,
        rank: int,
        ranks: int,
        like: Tensor,
        skipped: dict[str, str],
    ) -> None:
        hidden = shapes.hidden
        self._generator, self._like = torch.Generator(like.device).manual_seed(0), like
        self._weights, self._attention = weights, self._random(4096)
        norm = RmsNorm(self._random(hidden), self._random(tokens, hidden), EPS)
        self.sublayers: list[Sublayer] = []
        self.vendor_names: list[str] = []
        for index, (inputs, outputs) in enumerate(shapes.sublayers * _LAYERS):
            before, after = self._weight(hidden, inputs), self._weight(outputs, hidden)
            parts = [_dense(self._random(tokens, inputs), before) for _ in range(ranks)]
            if index < len(shapes.sublayers):
                pair = parts[rank], _dense(self._random(tokens, hidden), after)
                names, vendors = zip(*(fastest_vendor(gemm, skipped) for gemm in pair), strict=True)
                self.vendor_names += names
            else:
                vendors = self.sublayers[index - len(shapes.sublayers)].vendors
            self.sublayers.append(Sublayer(parts[rank], after, vendors))
        sums = Case(torch.stack([vendors[0](part) for part in parts]), norm.residual, norm.weight)  # type: ignore[arg-type]
        quantiser = quantiser_for("weight", after)
        pattern = Pattern(Input(sums.inputs[rank].clone()), norm, quantiser, quantiser is None)
        self.case = PatternCase(pattern, sums)
        normed, _ = norm.reference(sums.total(), False)
        self._expected = vendors[1](_dense(normed, after)).float()
        self.calls, self.result = len(self.sublayers), self._expected
        self.weight_bytes = sum(hidden * sum(sizes) for sizes in shapes.sublayers) // 2
        self.weight_bytes *= parts[0].weight.itemsize

    def after_operands(self, index: int, outputs: Sequence[Any]) -> Operands:
        quantiser, weight = self.case.pattern.quantiser, self.sublayers[index].after
        return linear_operands(list(outputs), quantiser, weight, None)

    def end_sublayer(self, result: Tensor) -> None:
        """With an ordinary small kernel, where attention or the activation would be."""
        self.result = result
        self._attention.sigmoid_()

    def around(self, index: int, call: Callable[[Tensor], Sequence[Any]]) -> Sequence[Any]:
        """The vendors' GEMMs around `call`, which takes a rank's part and returns its outputs."""
        before, _, (first, second) = self.sublayers[index]
        outputs = call(first(before))
        self.end_sublayer(second(self.after_operands(index, outputs)))
        return outputs

    def wrong(self, result: Tensor) -> int:
        """In the last sublayer's product. An FP8 activation may round the other way."""
        return count_beyond(result, self._expected, self._expected.abs().amax() / 16)

    def _random(self, *size: int) -> Tensor:
        return self._like.new_empty(size).normal_(generator=self._generator)

    def _weight(self, n: int, k: int) -> Tensor | FP8Weight:
        values = self._random(n, k)
        if self._weights == "same":
            return values * k**-0.5
        is_block = self._weights == "fp8-block"
        if is_block and k % SCALE_BLOCK:
            raise UsageError(
                f"--weights fp8-block needs a multiple of {SCALE_BLOCK} for k, not {k}"
            )
        size = (-(-n // SCALE_BLOCK), k // SCALE_BLOCK) if is_block else (n, 1)
        scales = (self._random(*size).float().sigmoid() + 0.5) * k**-0.5
        return FP8Weight(values.to(FP8), scales, FP8Group(layout="column") if is_block else None)


def _dense(x: Tensor, weight: Tensor | FP8Weight) -> Operands:
    """With any scales by column, as the vendors' block GEMMs read them."""
    operands = read_operands(x, weight)
    scales = operands.x_scales
    return operands if scales is None else operands._replace(x_scales=scales.T.contiguous().T)
