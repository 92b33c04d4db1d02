"""Seeded calls of any pattern, and a count of the wrong elements in their outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fiar.bench.cases import Case
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import Pattern, example_pattern
from fiar.patterns.plain import Sum
from fiar.patterns.rmsnorm import RmsNorm


@dataclass(frozen=True)
class PatternCase:
    """One rank's call, and what all ranks add up in it."""

    pattern: Pattern
    sums: Case

    @classmethod
    def random(
        cls, name: str, ranks: int, rank: int, shape: Shape, device: torch.device, seed: int
    ) -> "PatternCase":
        def pattern_of(each: int) -> Pattern:
            return example_pattern(name, shape, device, seed * ranks + each)

        pattern = pattern_of(rank)
        parts = torch.stack([pattern_of(each).prologue.reference() for each in range(ranks)])
        norm = pattern.epilogue
        if isinstance(norm, RmsNorm) and norm.residual is not None:
            return cls(pattern, Case(parts, norm.residual, norm.weight))
        return cls(pattern, Case(parts, torch.zeros_like(parts[0]), parts[0, 0]))

    def wrong(self, outputs: Sequence[Any], *, exact: bool) -> int:
        """`exact` holds the sum to the recipe's bits."""
        _, epilogue, quantiser, *_ = self.pattern
        if isinstance(epilogue, Sum):
            return self.sums.wrong_sums(outputs[0], exact=exact)
        if not isinstance(epilogue, RmsNorm):
            expected = epilogue.reference(self.sums.total(), True)
            share = 0 if exact else len(self.sums.inputs) * torch.finfo(expected[0].dtype).eps
            return sum(
                _beyond(output, each, share * each.float().abs().max())
                for output, each in zip(outputs, expected, strict=True)
            )
        normed, added, *quantised = outputs
        if quantiser is None:
            return self.sums.wrong(normed, added, exact=exact)
        # The norm may be missing, so each row may be as far off as quantising it at all must be.
        normed, _ = RmsNorm(epilogue.weight).reference(added, False)
        scale: Any = getattr(quantiser, "scale", None)  # FP8Static makes none
        best = quantiser.dequantise(*[*quantiser.reference(normed), scale][:2])
        bound = (best - normed).abs().amax(-1, keepdim=True) + normed.float().abs() / 32
        wrong_values = _beyond(quantiser.dequantise(*[*quantised, scale][:2]), normed, bound)
        return wrong_values + self.sums.wrong_sums(added, exact=exact, with_residual=True)


def _beyond(actual: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor) -> int:
    return int((~((actual.float() - expected.float()).abs() <= bound)).sum())
